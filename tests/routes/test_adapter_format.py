"""`--format adapter`: the card's own snippet must give the model that was trained."""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers as T
from hubtool_record import record

from tests.support.chat_models import write_chat_model
from tests.support.hubs import upload_folder
from tests.support.peft_cases import lora, make_case, outputs
from tests.support.plain import UNVERIFIED, read_json, run_snippets
from tests.support.qlora import IDS, live_model

AS_ADAPTER = ("--format", "adapter", "--out", "out")


def loaded_by_the_card():
    [names] = run_snippets("out/README.md", "out")
    return names["model"].get_base_model()


@pytest.mark.parametrize(
    ("base", "config", "options", "in_vllm"),
    [
        ("llama", lora(r=24, task_type="CAUSAL_LM"), {}, "--max-lora-rank 32"),
        (
            "llama-tied",
            lora(use_dora=True, trainable_token_indices=[65]),
            {"resize": 68, "save": {"save_embedding_layers": True}},
            "uses DoRA and it trains or adds tokens",
        ),
        (
            "bert",
            lora("query", task_type="SEQ_CLS"),
            {"load_as": T.BertForSequenceClassification, "num_labels": 3},
            None,
        ),
        ("whisper", lora(bias="all"), {}, "trains biases"),
        ("t5", peft.IA3Config(), {}, "IA3, not LoRA"),
    ],
)
def test_the_snippet_gives_the_trained_model(base, config, options, in_vllm, cli, repo):
    case = make_case("case", base, config, **options)
    commit = upload_folder(repo, case.base)
    report = cli("convert", case.adapter, "--base", repo, *AS_ADAPTER, "--json").json["verification"]
    assert report["loaders"] == ["peft"] and report["level"] == "forward"
    assert torch.allclose(outputs(loaded_by_the_card(), case.model), outputs(case.model, case.model), atol=1e-5)
    saved, card = read_json("out/adapter_config.json"), Path("out/README.md").read_text("utf-8")
    assert (saved["base_model_name_or_path"], saved["revision"]) == (repo, commit)
    assert "base_model_relation: adapter" in card and (in_vllm in card if in_vllm else "vLLM" not in card), card
    assert not [path for path in Path("out").iterdir() if str(Path.cwd()).encode() in path.read_bytes()]


def test_a_qlora_is_loaded_as_it_was_trained(cli, repo, tmp_path, hub):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
    live = live_model(tmp_path, "nf4", options={"llm_int8_skip_modules": ["lm_head", "up_proj"]}, rope_parameters=rope)
    record(live, "adapter")
    upload_folder(repo, "base")
    published = cli("publish", "adapter", "--base", repo, "--format", "adapter", "--json").json
    assert published["destination"].endswith("-lora") and published["verification"]["verdict"] == "recorded"
    cli("pull", published["destination"], "--out", "out")
    cli("verify", "out", "--source", "adapter")
    card = Path("out/README.md")
    card.write_text(
        re.sub(r"(?s)pipe = .*?```", "```", card.read_text("utf-8")), "utf-8"
    )  # generating may repack the weights
    assert torch.allclose(loaded_by_the_card().train()(input_ids=IDS).logits, live(input_ids=IDS).logits, atol=1e-5)


def test_the_snippet_generates(cli, repo, tmp_path):
    write_chat_model(tmp_path, "llama", "gpt-2")
    upload_folder(repo, "base")
    cli("convert", "adapter", "--base", repo, *AS_ADAPTER)
    assert run_snippets("out/README.md", "out")[0]["pipe"].task == "text-generation"


def test_a_base_on_the_disk_alone_is_refused(adapter, cli, repo):
    assert "--base NAMESPACE/NAME" in cli("convert", adapter, *AS_ADAPTER, code=2).err
    upload_folder(repo, adapter.parent / "base")
    cli("convert", adapter, "--base", repo, *AS_ADAPTER, *UNVERIFIED)
    assert "needs a PEFT adapter" in cli("convert", repo, *AS_ADAPTER, "--force", code=2).err


def test_a_wrong_config_is_caught(cli, repo, monkeypatch):
    case = make_case("case", "llama", lora())
    upload_folder(repo, case.base)
    monkeypatch.setattr("hubtool.routes.adapter.as_adapter.read_json", lambda path: read_json(path) | {"lora_alpha": 5})
    assert "Verification failed" in cli("convert", case.adapter, "--base", repo, *AS_ADAPTER, code=1).err
