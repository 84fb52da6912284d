"""Adapters on real models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers as T

from tests.real.margins import assert_wide_margin
from tests.support.faint_adapters import kl_from, merge_with_peft, train_lora
from tests.support.hubs import commits, public_model, remote_hashes, upload_folder
from tests.support.peft_cases import adalora, lora, make_case
from tests.support.plain import edit_json, hashes, run_snippets
from tests.support.sounds import write_wav

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")
WHISPER = T.WhisperForConditionalGeneration


@pytest.mark.parametrize("config", [lora(*PROJECTIONS), adalora(*PROJECTIONS)], ids=["lora", "adalora"])
def test_whisper_tiny_from_publish_to_pipeline(config, cli, hub, repo, tmp_path, record_property):
    base = public_model("openai/whisper-tiny")
    case = make_case(tmp_path, base, config, load_as=WHISPER, strength=0.02)
    upload_folder(f"{repo}-base", base)
    edit_json(case.adapter / "adapter_config.json", base_model_name_or_path=f"{repo}-base")
    assert_wide_margin(cli("publish", f"{case.adapter}/", "--json"), record_property)
    published = f"{repo}-base-finetune"
    assert case.error_of(published) < 1e-4

    pipe = T.pipeline("automatic-speech-recognition", model=published)
    sound = np.sin(np.arange(32_000) ** 1.3 / 50).astype(np.float32)
    features = pipe.feature_extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    decoding = {"max_new_tokens": 8, "num_beams": 1, "language": "en"}
    expected = pipe.tokenizer.decode(case.model.generate(features, **decoding)[0], skip_special_tokens=True)
    assert pipe(sound, generate_kwargs=decoding)["text"] == expected

    cli("pull", published, "--out", "pulled")
    assert hashes("pulled") == remote_hashes(hub, published)
    rewritten = ("README.md", "model.safetensors", "config.json")
    carried = {name: sha for name, sha in hashes(base).items() if name not in rewritten}
    before, after = (json.loads(Path(folder, "config.json").read_text()) for folder in (base, "pulled"))
    assert after == {key: value for key, value in before.items() if key != "_name_or_path"}
    assert "normalizer.json" in carried and carried.items() <= hashes("pulled").items()
    assert not cli("publish", case.adapter, "--json").json["built"] and commits(hub, published) == 1
    if config.peft_type == "LORA" and shutil.which("ffmpeg"):  # the snippet reads an audio file
        write_wav("speech.wav", sound)
        edit_json("pulled/generation_config.json", max_length=12)  # a random LoRA never ends its transcript
        Path("pulled/README.md").write_text(Path("pulled/README.md").read_text().replace(f'"{published}"', '"pulled"'))
        assert "pipe" in run_snippets("pulled/README.md")[0]


@pytest.mark.parametrize(
    ("name", "load_as", "config", "half"),
    [
        ("openai/whisper-tiny", WHISPER, lora("conv1", "q_proj", use_dora=True), "float16"),
        ("openai/whisper-small", WHISPER, lora(*PROJECTIONS, r=32), "bfloat16"),
        ("distilbert/distilgpt2", T.GPT2LMHeadModel, lora("c_attn", "c_proj", "lm_head"), "float16"),
        (
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            T.LlamaForCausalLM,
            lora(trainable_token_indices=[7, 49000]),
            "bfloat16",
        ),
        (
            "google-bert/bert-base-uncased",
            T.BertForSequenceClassification,
            lora("query", task_type="SEQ_CLS"),
            "float16",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_verification_accepts_in_float32_and_in_16_bits(name, load_as, config, half, cli, tmp_path, record_property):
    case = make_case(tmp_path, public_model(name), config, load_as=load_as, strength=0.005)
    for dtype in (half, "float32"):
        assert_wide_margin(cli("convert", case.adapter, "--out", "out", "--dtype", dtype, "--json"), record_property)
    if load_as is not WHISPER:
        assert case.error_of("out") < 1e-4
        assert "pipe" in run_snippets("out/README.md", "out")[0]


def test_a_gently_trained_smollm2_is_published_and_pefts_merge_of_it_is_not(cli):
    base = public_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    live = train_lora(base, "adapter", steps=16, learning_rate=2e-5)
    cli("convert", "adapter", "--out", "out")
    assert kl_from(live, "out") < 0.02 * kl_from(live, base)
    assert "hold only" in cli("verify", merge_with_peft(base, "adapter", "merged"), "--source", "adapter", code=1).err
