"""Adapters that were trained on a quantized base."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hubtool_record import record
from safetensors.torch import load_file

from hubtool.tensors import quantization
from hubtool.tensors.dtypes import FLOAT32
from hubtool.tensors.lazy import from_array
from hubtool.tensors.quantization import ToQuantize, dequantized
from tests.support.qlora import advised, error_from, live_model, record_by_hand

pytest.importorskip("bitsandbytes")


@pytest.mark.parametrize(
    ("kind", "bound"), [("nf4", 1e-5), ("fp4", 1e-5), ("nf4-double", 0.003), ("fp4-double", 0.003), ("int8", 0.05)]
)
def test_a_full_precision_base_is_quantized_as_in_training(kind, bound, cli, tmp_path):
    live = live_model(tmp_path, kind)
    report = cli("convert", "adapter", "--base-quantization", kind, "--out", "out", "--json").json["verification"]
    assert error_from(live, "out") < bound
    assert report["verdict"] == "checkpoint" and bool(report["assumptions"]) == (kind != "nf4")
    cli("convert", "adapter", "--out", "usual", "--verify", "none")
    assert error_from(live, "usual") > (0.05 if kind != "int8" else error_from(live, "out"))


@pytest.mark.parametrize(
    ("kind", "dtype", "options", "bound"),
    [
        ("nf4-double", torch.float32, {"llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp"]}, 1e-5),
        ("fp4", torch.float32, {}, 1e-5),
        ("nf4", torch.bfloat16, {"bnb_4bit_quant_storage": torch.bfloat16}, 0.03),
        ("int8", torch.float32, {}, 0.05),
    ],
)
def test_a_stored_base_is_dequantized(kind, dtype, options, bound, cli, tmp_path):
    live = live_model(tmp_path, kind, stored=True, dtype=dtype, options=options)
    report = cli("convert", "adapter", "--base", "quantized", "--out", "out", "--json").json["verification"]
    assert error_from(live, "out") < bound and bool(report["assumptions"]) == (kind == "int8")
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {dtype}


@pytest.mark.parametrize("shape", [(5, 64), (7, 50), (300, 96)])
def test_any_rows_equal_the_librarys(shape):
    from bitsandbytes import functional

    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    wanted = functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4")).numpy()
    ours = dequantized(ToQuantize(from_array(weight.numpy()), "nf4", False, FLOAT32))
    assert np.array_equal(ours.whole(), wanted) and np.array_equal(ours.read_rows(1, 4), wanted[1:4])


def test_a_wrong_level_is_caught_by_the_library(cli, tmp_path, monkeypatch):
    live_model(tmp_path, "nf4")
    levels = quantization._LEVELS["nf4"].copy()
    levels[3] *= 1.01
    monkeypatch.setitem(quantization._LEVELS, "nf4", levels)
    assert "Verification failed" in cli("convert", "adapter", "--base-quantization", "nf4", code=1).err


def test_notes_give_the_kind_and_the_layers(cli, tmp_path):
    live = live_model(tmp_path, "nf4", options={"llm_int8_skip_modules": ["lm_head", "up_proj"]})
    record(live, "adapter")
    result = cli("convert", "adapter", "--out", "out")
    assert "matches the outputs recorded in training" in result.out and "assuming" not in result.out
    assert error_from(live, "out") < 1e-5
    cli("reproduce", "out", "--source", "adapter")


def test_a_recording_without_notes_names_the_flag(cli, tmp_path):
    live = live_model(tmp_path, "nf4-double")
    record_by_hand(live, "adapter")
    flags = advised(cli("convert", "adapter", "--out", "out", code=1).err, "(?<=match with: )")
    assert flags == ["--base-quantization", "nf4-double"] and not Path("out").exists()
    assert cli("convert", "adapter", *flags, "--json").json["verification"]["verdict"] == "recorded"


@pytest.mark.parametrize("how", ["flag", "name", "notes"])
def test_the_usual_merge_says_that_it_is_another_model(how, cli, tmp_path):
    live, flags = live_model(tmp_path, "nf4"), ["--merge-into", "original"]
    if how == "name":
        live.peft_config["default"].base_model_name_or_path = "unsloth/base-bnb-4bit"
        live.save_pretrained("adapter")
        flags = ["--base", "base"]
    elif how == "notes":
        record(live, "adapter")
    result = cli("convert", "adapter", *flags, "--out", "out", "--json").json
    report = result["verification"]
    assert report["verdict"] == "original" and not result["warnings"]
    assert (
        0.5 < report["distance"]["error"] / error_from(live, "out") < 2
        and report["distance"]["drift"]["kl_divergence"] > 0
    )
    assert "Not the trained model" in Path("out/README.md").read_text()
    assert "not the trained model" in cli("pull", "./out", "--out", "pulled").out


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (
            "README.md",
            "```yaml\nadapter: qlora\nload_in_8bit: false\nload_in_4bit: true\nbnb_4bit_use_double_quant: false\n```",
        ),
        ("README.md", "- load_in_8bit: False\n- load_in_4bit: True\n- bnb_4bit_use_double_quant: False"),
        ("training_args.yaml", "quantization_bit: 4\ndouble_quantization: false"),
    ],
)
def test_a_mention_of_4_bits_is_refused_until_the_user_says_which(file, text, cli, tmp_path):
    live = live_model(tmp_path, "nf4")
    Path("adapter", file).write_text(text)
    flags = advised(cli("convert", "adapter", code=2).err, "--base-quantization")
    cli("convert", "adapter", *flags, "--out", "out")
    assert error_from(live, "out") < 1e-5


@pytest.mark.parametrize("method", ["gptq", "awq", "hqq"])
def test_other_methods_are_refused_by_name(method, cli, tmp_path):
    live_model(tmp_path, None)
    shutil.copytree("base", "packed")
    config = json.loads(Path("base/config.json").read_text()) | {"quantization_config": {"quant_method": method}}
    Path("packed/config.json").write_text(json.dumps(config))
    assert f"quantized with {method}" in cli("convert", "adapter", "--base", "packed", code=2).err
    cli("convert", "adapter", "--base", "base", "--merge-into", "original")


def test_a_plain_lora_states_its_assumption(cli, tmp_path):
    live_model(tmp_path, None)
    assert "assuming  the base was not quantized" in cli("convert", "adapter", "--out", "out").out
    assert "the base was not quantized" in Path("out/README.md").read_text()
    assert json.loads(Path("out/hubtool.json").read_text())["verification"]["assumptions"]
    assert "assuming" not in cli("convert", "adapter", "--base-quantization", "none").out
