"""The families that llama.cpp's converter writes, in the real llama.cpp."""

from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as T

from hubtool.formats.gguf import float_model, vision
from hubtool.formats.gguf.llama_server import serving
from tests.support.families import FAMILIES, write_family
from tests.support.gguf_files import needs_converter, needs_llama_cpp, settings_of
from tests.support.plain import read_json
from tests.support.qlora import advised

pytestmark = [needs_llama_cpp, needs_converter, pytest.mark.usefixtures("without_ollama")]
GGUF = ("--format", "gguf", "--out", "out")
PROMPT = [17, 300, 41, 256, 99, 512, 64, 23]


def check_named(result, runtime, metric):
    checks = result.json["verification"]["results"]
    return next(check for check in checks if (check["runtime"], check["metric"]) == (runtime, metric))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_lora_is_right_in_llama_cpp(name, cli, tmp_path, record_property):
    write_family(tmp_path, name)
    has_vision = FAMILIES[name][3] is not None
    sees = has_vision and name != "gemma4"
    flags = ("--set", "vision=false") if has_vision and not sees else ()
    result = cli("convert", "adapter", *GGUF, *flags, "--json")
    record_property("logits", check_named(result, "llama.cpp", "relative error")["value"])
    if sees:
        record_property("picture", check_named(result, "llama.cpp", "error, over the picture's effect")["value"])
    assert Path("out/mmproj-model-F16.gguf").exists() == sees
    assert read_json("out/hubtool.json")["tools"]["convert_hf_to_gguf.py"].startswith("sha256:")
    for file in Path("out").iterdir():
        assert tmp_path.name.encode() not in file.read_bytes() and b"scratch" not in file.read_bytes()

    auto_class = T.AutoModelForImageTextToText if has_vision else T.AutoModelForCausalLM
    model = peft.PeftModel.from_pretrained(auto_class.from_pretrained("base"), "adapter")
    with serving(Path("out/model-F32.gguf")) as server, torch.no_grad():
        found = server.log_probabilities(PROMPT)
        wanted = model(input_ids=torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).numpy()
        with model.disable_adapter():
            of_base = model(input_ids=torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).numpy()
    assert np.abs(found - wanted).max() < 0.1 * np.abs(of_base - wanted).max()


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "gemma3"])
def test_a_checkpoint_as_transformers_saves_it_is_quantized(name, cli, tmp_path):
    write_family(tmp_path, name)
    result = cli("convert", "base", *GGUF, "--quantize", "q5_k_m", "--set", "vision=false", "--json")
    assert result.json["verification"]["loaders"] == ["llama.cpp"]
    assert settings_of("out/model-Q5_K_M.gguf")["quantize.imatrix.file"] == "imatrix.dat"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("granite4", {"attention_multiplier": 0.25}),
        ("glm4.7-flash", {"scoring_func": "softmax"}),
        ("olmo3", {"sliding_window": 32}),
        ("lfm2", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        ("olmo3", {"rms_norm_eps": 1e-6}),
    ],
)
def test_a_wrong_setting_is_caught(name, changes, cli, tmp_path, monkeypatch, record_property):
    write_family(tmp_path, name)
    honest = float_model._files_for_converter
    wrong = float_model.json_bytes(read_json("base/config.json") | changes)
    monkeypatch.setattr(float_model, "_files_for_converter", lambda files: honest(files) | {"config.json": wrong})
    error = cli("convert", "adapter", *GGUF, "--quantize", "q8_0", code=1).err.splitlines()[-1]
    record_property("error", error)
    assert ("epsilon" if "rms_norm_eps" in changes else "llama.cpp logits") in error and not Path("out").exists()


def test_an_adapter_that_is_left_out_is_caught(cli, tmp_path, monkeypatch, record_property):
    write_family(tmp_path, "lfm2")
    honest = float_model.convert

    def of_the_base(converter, model, tensors, *others, **request):
        return honest(converter, model, {**tensors, **model.before_merge}, *others, **request)

    monkeypatch.setattr(float_model, "convert", of_the_base)
    error = cli("convert", "adapter", *GGUF, code=1).err.splitlines()[-1]
    record_property("error", error)
    assert "llama.cpp logits" in error


def test_a_wrong_projector_is_caught(cli, tmp_path, monkeypatch, record_property):
    write_family(tmp_path, "qwen3-vl")
    honest = vision.convert

    def with_blocks_swapped(converter, model, tensors, *others, **request):
        swapped = {name: tensors[name.replace("blocks.0", "blocks.1")] for name in tensors}
        return honest(converter, model, swapped, *others, **request)

    monkeypatch.setattr(vision, "convert", with_blocks_swapped)
    error = cli("convert", "adapter", *GGUF, code=1).err.splitlines()[-1]
    record_property("error", error)
    assert "does not see a picture as transformers does" in error


def test_a_model_is_published_blind_only_when_asked(cli, tmp_path):
    """Build 9222 normalizes Gemma 4's picture after the projection, and transformers before it."""
    write_family(tmp_path, "gemma4")
    error = cli("convert", "adapter", *GGUF, code=1).err
    assert "does not see a picture" in error and not Path("out").exists()
    cli("convert", "adapter", *GGUF, *advised(error, "--set vision"))
    assert "hold only its text model" in Path("out/README.md").read_text("utf-8")


def test_a_split_release_is_verified_and_reproduced(cli, tmp_path):
    write_family(tmp_path, "lfm2")
    cli("convert", "adapter", *GGUF, "--quantize", "q8_0,q4_0", "--max-shard-size", "250KB")
    assert len(list(Path("out").glob("*Q8_0-0000?-of-*.gguf"))) > 1
    sources = ("--source", "adapter", "--base", "base")
    assert "Passed" in cli("verify", "out", *sources).out
    assert cli("reproduce", "out", *sources, "--json").json["identical"]
