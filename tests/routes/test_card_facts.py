"""Facts that a card takes from elsewhere than the checkpoint's own README and log."""

import shutil
from pathlib import Path

import peft
import pytest
import timm
import torch
import transformers as T
from huggingface_hub import ModelCard

from tests.support.chat_models import make_tokenizer
from tests.support.peft_cases import BASES, lora
from tests.support.plain import UNVERIFIED, flip_last_byte, read_json
from tests.support.trained_runs import trl_run


def card(folder="out"):
    return Path(folder, "README.md").read_text("utf-8")


def test_a_run_takes_the_figures_of_the_checkpoint_that_has_its_weights(cli, tmp_path):
    output = trl_run(tmp_path)
    (output / "trainer_state.json").unlink()  # trl's own scripts do not call save_state()
    last = max(output.glob("checkpoint-*"))
    later = Path(shutil.copytree(last, output / "checkpoint-9000"))
    flip_last_byte(later / "adapter_model.safetensors")
    (later / "trainer_state.json").write_text('{"global_step": 9000}')
    cli("convert", output, "--out", "out")
    assert f"| Steps | {read_json(last / 'trainer_state.json')['global_step']} |" in card()
    assert cli("reproduce", "out", "--source", output, "--base", tmp_path / "base", "--json").json["identical"]


def test_a_timm_source_keeps_its_licence_and_citations(cli):
    timm.models.save_for_hf(timm.create_model("test_resnet"), "source", safe_serialization=True)
    citation = "## Citation\n```bibtex\n@misc{them, title = {Their paper}}\n```\n"
    Path("source/README.md").write_text(
        f"---\nlicense: cc-by-nc-4.0\n---\n# Theirs\n## Model Usage\nTheir code.\n{citation}"
    )
    cli("convert", "source", "--out", "out")
    assert ModelCard.load("out/README.md").data.license == "cc-by-nc-4.0"
    assert citation in card() and "Their code" not in card() and "photo.jpg" in card()


@pytest.mark.parametrize("saw_pictures", [False, True])
def test_only_a_fine_tune_that_saw_pictures_gets_one_in_its_example(saw_pictures, cli):
    model = BASES["llava"]()
    model.save_pretrained("base")
    T.CLIPImageProcessor(size=8, crop_size=8).save_pretrained("base")
    make_tokenizer("gpt-2").save_pretrained("base")
    model = peft.get_peft_model(T.LlavaForConditionalGeneration.from_pretrained("base"), lora())
    ids = torch.tensor([[63] * 4 * saw_pictures + [5, 6, 7]])
    model(input_ids=ids, labels=ids, pixel_values=torch.rand(1, 3, 8, 8) if saw_pictures else None).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained("adapter")
    cli("convert", "adapter", "--base", "base", "--out", "out", *UNVERIFIED)
    assert "image-text-to-text" in card() and ("photo.jpg" in card()) == saw_pictures
