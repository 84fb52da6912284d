"""Adapters that mlx-lm trained. The oracle is the model as mlx runs it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as T

from tests.support.chat_models import write_chat_model
from tests.support.plain import UNVERIFIED
from tests.support.qlora import IDS
from tests.support.trained_runs import SENTENCES

pytest.importorskip("mlx_lm")
pytestmark = pytest.mark.slow

_LOGITS = """
import sys, mlx.core as mx, mlx_lm, numpy as np
model, _ = mlx_lm.load(sys.argv[1], adapter_path="adapters")
np.save("logits.npy", np.array(model(mx.array(np.load("ids.npy"))).astype(mx.float32)))
"""


def python(*arguments):
    """mlx runs in a process of its own, as it would on its user's machine."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def train(method="lora", *, is_quantized=False):
    write_chat_model(Path(), "llama", "gpt-2", intermediate_size=128)
    base = str(Path("quantized" if is_quantized else "base").absolute())
    if is_quantized:
        python("-m", "mlx_lm", "convert", "--hf-path", "base", "--mlx-path", base, "-q")
    Path("data").mkdir()
    for split in ("train", "valid"):
        Path(f"data/{split}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in SENTENCES))
    steps = ("--iters", "4", "--save-every", "2", "--batch-size", "2", "--learning-rate", "3e-3", "--num-layers", "1")
    python("-m", "mlx_lm", "lora", "--model", base, "--train", "--data", "data", "--fine-tune-type", method, *steps)
    np.save("ids.npy", IDS.numpy())
    python("-c", _LOGITS, base)
    return torch.from_numpy(np.load("logits.npy"))


@torch.no_grad()
def error_from(logits, folder):
    ours = T.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits
    return float((ours - logits).norm() / logits.norm())


@pytest.mark.parametrize("method", ["lora", "dora"])
def test_the_release_is_the_model_that_mlx_trained(method, cli):
    logits = train(method)
    cli("convert", "adapters", "--out", "out")
    assert error_from(logits, "out") < 1e-5 < 0.01 < error_from(logits, "base")
    assert not any(str(Path.cwd()).encode() in path.read_bytes() for path in Path("out").iterdir())
    cli("convert", "adapters/0000002_adapters.safetensors", "--out", "earlier", *UNVERIFIED)
    assert error_from(logits, "earlier") > 0.001


def test_a_base_that_mlx_quantized_is_refused_with_advice_that_works(cli):
    logits = train(is_quantized=True)
    assert "mlx_lm.fuse --model BASE --adapter-path ADAPTER --dequantize" in cli("convert", "adapters", code=2).err
    python("-m", "mlx_lm", "fuse", "--model", "quantized", "--adapter-path", "adapters", "--dequantize")
    cli("convert", "fused_model", "--out", "out")
    assert error_from(logits, "out") < 1e-4
