"""Releases of tiny random models, in the real mlx-lm."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.chat_models import make_tokenizer, merged, write_chat_model
from tests.support.exported import assert_no_local_path, error_in, snippet_of
from tests.support.plain import read_json, write_json

mlx_lm = pytest.importorskip("mlx_lm")
MLX = ("--format", "mlx", "--out", "out")
SOURCES = ("--source", "adapter", "--base", "base")
THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}


@pytest.mark.parametrize(
    ("model_type", "style", "config"),
    [
        ("llama", "llama-bpe", THETA),
        ("qwen3", "qwen2", {"head_dim": 16}),
        ("gemma3_text", "gemma", {"head_dim": 16, "num_hidden_layers": 6}),
    ],
)
def test_it_matches_peft(model_type, style, config, cli, tmp_path, record_property):
    import mlx.core as mx

    adapter = write_chat_model(tmp_path, model_type, style, **config)
    Path("base/helper.py").write_text("raise SystemExit")
    record_property("error", error_in(cli("convert", "adapter", *MLX, "--json"), "mlx-lm"))
    assert not list(Path("out").rglob("*.py")) and "library_name: mlx" in Path("out/README.md").read_text("utf-8")
    assert_no_local_path("out")
    ids = [[17, 300, 41, 256, 99, 512, 64, 23]]
    model, _ = mlx_lm.load("out")
    wanted = merged(adapter)(torch.tensor(ids)).logits.detach().numpy()
    assert np.abs(np.array(model(mx.array(ids)).astype(mx.float32)) - wanted).max() < 0.02 * np.abs(wanted).max()


@pytest.mark.parametrize("quant_type", ["4bit", "8bit"])
def test_a_quantized_release_runs_verifies_and_reproduces(quant_type, cli, tmp_path):
    write_chat_model(tmp_path, "llama", "smollm", intermediate_size=128)
    assert "KL divergence" in cli("convert", "adapter", *MLX, "--quantize", quant_type).out
    assert read_json("out/config.json")["quantization"]["bits"] == int(quant_type[0])
    exec(snippet_of("out", "python"), {})
    assert "Passed" in cli("verify", "out", *SOURCES).out
    assert cli("reproduce", "out", *SOURCES, "--json").json["identical"]


@pytest.mark.parametrize("flags", [(), ("--set", "quantize=8bit")])
@pytest.mark.parametrize("fault", ["adapter left out", "wrong setting", "wrong tokenizer"])
def test_planted_faults_are_rejected(fault, flags, cli, tmp_path, record_property):
    write_chat_model(tmp_path, "llama", "smollm", intermediate_size=128, **THETA)
    cli("convert", "base" if fault == "adapter left out" else "adapter", *MLX, *flags, "--verify", "none")
    Path("out/hubtool.json").unlink()
    if fault == "wrong setting":
        write_json(
            Path("out/config.json"), **read_json("out/config.json") | {"rope_theta": 1e4, "rope_parameters": None}
        )
    elif fault == "wrong tokenizer":
        make_tokenizer("qwen2").save_pretrained("out")
    error = cli("verify", "out", *SOURCES, "--set", "format=mlx", *flags, code=1).err.splitlines()
    record_property("error", error[-1])
    assert any("Verification failed" in line for line in error)


def test_what_it_cannot_hold_is_refused_before_any_work(cli, tmp_path):
    write_chat_model(tmp_path, "llama", "smollm")
    assert "one model" in cli("convert", "base", *MLX, "--quantize", "4bit,8bit", code=2).err
    error = cli("convert", "base", *MLX, "--set", "config.architectures=LlamaModel", "--verify", "none", code=2).err
    assert "LlamaModel" in error and "Writing" not in error
