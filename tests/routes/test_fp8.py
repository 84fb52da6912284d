"""Adapters on bases that are stored in FP8. The oracle is peft on the base as transformers loads it."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import peft
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file

from hubtool.tensors import scaled_floats
from hubtool.tensors.dtypes import FLOAT32
from hubtool.tensors.lazy import from_array
from tests.support.chat_models import write_chat_model
from tests.support.hubs import upload_folder
from tests.support.peft_cases import lora
from tests.support.plain import edit_json, read_json, run_snippets
from tests.support.qlora import IDS, error_from

MERGE = ("convert", "adapter", "--base", "base", "--out", "out")


def store_for_transformers(block, model_type="llama", dtype="float32", **config):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    write_chat_model(Path(), model_type, "gpt-2", dtype=dtype, **config)
    settings = T.FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=["lm_head"])
    quantize, state = Fp8Quantize(FineGrainedFP8HfQuantizer(settings)), load_file("base/model.safetensors")
    for name in [name for name in state if name.endswith("proj.weight")]:
        state |= quantize.convert({name: [state[name]]})
    save_file(state, "base/model.safetensors", {"format": "pt"})
    edit_json("base/config.json", quantization_config=json.loads(settings.to_json_string(use_diff=False)))
    return T.FineGrainedFP8Config(dequantize=True)


def store_compressed(weights, activations=None):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    write_chat_model(Path(), "llama", "gpt-2")
    model = T.AutoModelForCausalLM.from_pretrained("base")
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": 8, "type": "float"} | weights,
        "input_activations": activations,
    }
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        module.weight_scale.data.uniform_(1, 2).mul_(module.weight.abs().max() / 448)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("base")
    compressor.update_config("base")
    return T.CompressedTensorsConfig(dequantize=True)


def train_on(dequantizing):
    base = T.AutoModelForCausalLM.from_pretrained("base", quantization_config=dequantizing, dtype=torch.float32)
    live = peft.get_peft_model(base, lora(task_type="CAUSAL_LM", init_lora_weights=False))
    live.save_pretrained("adapter")
    return live


BASES = {
    "blocks": lambda: store_for_transformers((16, 32)),
    "one scale": lambda: store_for_transformers(None),
    "experts": lambda: store_for_transformers((16, 16), "qwen3_moe", num_experts=8, moe_intermediate_size=32),
    "compressed rows": lambda: store_compressed({"strategy": "channel"}),
    "compressed tensor": lambda: store_compressed({"strategy": "tensor"}),
    "compressed blocks": lambda: store_compressed({"strategy": "block", "block_structure": [16, 32]}),
}


@pytest.mark.parametrize("kind", BASES)
def test_the_merge_is_the_live_model(kind, cli):
    live = train_on(BASES[kind]())
    said = cli(*MERGE).out
    assert error_from(live, "out") < 1e-5 and "assuming" not in said
    assert "not the trained model" not in said + Path("out/README.md").read_text()
    assert "quantization_config" not in read_json("out/config.json")
    assert not any("scale" in name for name in load_file("out/model.safetensors"))


def test_a_16_bit_base_gives_a_16_bit_release_and_float32_is_exact(cli):
    live = train_on(store_for_transformers((16, 16), dtype="bfloat16"))
    cli(*MERGE)
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    assert error_from(live, "out") < 0.02
    cli(*MERGE, "--dtype", "float32")
    assert error_from(live, "out") < 1e-5


@pytest.mark.parametrize("kind", ["blocks", "compressed rows"])
def test_the_adapter_itself_is_published_with_a_snippet_that_dequantizes(kind, cli, repo):
    live = train_on(BASES[kind]())
    upload_folder(repo, "base")
    cli("convert", "adapter", "--base", repo, "--format", "adapter", "--out", "out")
    torch.testing.assert_close(run_snippets("out/README.md", "out")[0]["model"](IDS).logits, live(IDS).logits)


def test_rounded_activations_are_an_assumption_and_integers_are_refused(cli):
    per_token = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
    live = train_on(store_compressed({"strategy": "channel"}, per_token))
    assert "rounding of activations" in cli(*MERGE).out and error_from(live, "out") < 0.25
    Path("base/config.json").write_text(Path("base/config.json").read_text().replace('"float"', '"int"'))
    assert "another type than FP8" in cli(*MERGE, code=2).err


def test_a_wrong_dequantization_is_caught_by_the_library(cli, monkeypatch):
    train_on(BASES["blocks"]())
    monkeypatch.setattr(scaled_floats, "_levels_of", lambda dtype, right=scaled_floats._levels_of: right(dtype) * 1.01)
    assert "Verification failed" in cli(*MERGE, code=1).err


@pytest.mark.parametrize("experts", [(), (3,)])
def test_any_rows_of_blocks_that_are_cut_short(experts):
    generator = np.random.default_rng(0)
    codes = generator.standard_normal((*experts, 40, 50)).astype(ml_dtypes.float8_e4m3fn)
    scales = generator.random((*experts, 3, 2), np.float32)
    wanted = codes.astype(FLOAT32) * scales.repeat(16, -2).repeat(32, -1)[..., :40, :50]
    ours = scaled_floats.StoredFp8(from_array(codes), from_array(scales), (16, 32)).values(FLOAT32)
    start, stop = (1, 3) if experts else (15, 35)
    assert np.array_equal(ours.whole(), wanted)
    assert np.array_equal(ours.read_rows(start, stop), wanted[start:stop].reshape(stop - start, -1))
