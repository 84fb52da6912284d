"""A LoRA on each architecture that can be made tiny, through verification and then the ordinary loader.

`make test` takes a sample, and `make test-architectures` takes them all.
"""

import os

import peft
import pytest
import torch

from tests.support.shrunken import ARCHITECTURES, logits_of, shrunken

SAMPLE = [
    *("causal-qwen3_moe", "causal-gpt_oss", "causal-deepseek_v3", "causal-falcon", "causal-rwkv", "causal-gemma2"),
    *("masked-deberta-v2", "masked-modernbert", "masked-ibert", "seq2seq-marian", "image-beit", "ctc-hubert"),
]


def with_lora(model):
    """On every linear layer that the model calls, but its head."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D", "FalconLinear", "QuantLinear")
        and module is not model.get_output_embeddings()
    }
    called = set()
    hooks = [layer.register_forward_hook(lambda *_, name=name: called.add(name)) for name, layer in layers.items()]
    logits_of(model)
    for hook in hooks:
        hook.remove()
    supported = {name for name in called if type(layers[name]).__name__ != "QuantLinear"}
    if model.config.model_type in ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"):
        supported = {name for name in supported if not name.endswith("out_proj")}  # peft will not start on these
    if not supported:
        pytest.skip("peft adapts none of its layers")
    wrapped = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, target_modules=sorted(supported)))
    for name, weight in wrapped.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return wrapped


@pytest.mark.parametrize("architecture", ARCHITECTURES if os.environ.get("EVERY_ARCHITECTURE") else SAMPLE)
def test_merge_is_the_unmerged_model(architecture, cli, tmp_path, record_property):
    if (model := shrunken(architecture)) is None:
        assert architecture not in SAMPLE
        pytest.skip("it does not shrink")
    try:
        model.save_pretrained(tmp_path / "base")
        wrapped = with_lora(type(model).from_pretrained(tmp_path / "base"))
        wrapped.save_pretrained("adapter", save_embedding_layers=False)
        expected = logits_of(wrapped.get_base_model())
    except Exception as error:
        assert architecture not in SAMPLE
        pytest.skip(f"transformers and peft cannot train it: {str(error)[:100]}")

    result = cli("convert", "adapter", "--out", "out")
    record_property("held whole", "loaded whole" in result.err)
    merged, report = type(model).from_pretrained("out", output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert (logits_of(merged) - expected).abs().max() <= 1e-4 * expected.abs().max()
