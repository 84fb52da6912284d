"""`verify MODEL.gguf`: files that other tools made, right and wrong."""

from pathlib import Path

import numpy as np
import pytest

import hubtool
from tests.support.chat_models import merged, write_chat_model
from tests.support.gguf_files import needs_llama_cpp, quantized, rewritten, tensors_of, write_gpt2, write_granite

pytestmark = needs_llama_cpp


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """So faint that Q8_0's own error is as large."""
    return write_chat_model(tmp_path_factory.mktemp("chat"), "llama", "smollm", alpha=0.01, initializer_range=0.04)


@pytest.fixture(scope="module")
def right(adapter):
    options = hubtool.Options(format="gguf", verify="none")
    return next(hubtool.convert(adapter, adapter.parent / "right", options=options).path.glob("*.gguf"))


def unpermuted(name, values):
    is_rotated = ".attn_q." in name or ".attn_k." in name
    return values.reshape(-1, 8, 2, 64).swapaxes(1, 2).reshape(values.shape) if is_rotated else values


def without_the_lora(adapter):
    from safetensors.numpy import load_file

    base = load_file(adapter.parent / "base/model.safetensors")

    def original(name, values):
        if ".ffn_down." in name:
            return base[f"model.layers.{name.split('.')[1]}.mlp.down_proj.weight"]
        if ".attn_q." in name or ".attn_k." in name:
            weight = base[f"model.layers.{name.split('.')[1]}.self_attn.{name[11]}_proj.weight"]
            return weight.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(weight.shape)
        return values

    return original


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"llama.attention.layer_norm_rms_epsilon": 1e-5}, "llama.cpp logits"),
        ({"llama.rope.freq_base": 500_000.0}, "llama.cpp logits"),
        ({"tokenizer.ggml.pre": "gpt-2"}, "token ids"),
        ({"tokenizer.ggml.eot_token_id": None}, "stop tokens: it is [2], not [2, 3]"),
        ({"tokenizer.ggml.eos_token_id": 40}, "stop tokens: it is [2, 3, 40]"),
        ({"tokenizer.chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}, "chat template"),
    ],
)
def test_a_wrong_header_fails_even_in_a_quantized_file(cli, adapter, right, settings, fault):
    wrong = quantized(rewritten(right, "wrong.gguf", settings), "Q8_0")
    assert fault in cli("verify", wrong, "--source", adapter, code=1).err


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
@pytest.mark.parametrize("fault", ["permutation", "lora"])
def test_wrong_weights_fail(cli, adapter, right, fault, kind):
    wrong = rewritten(right, "wrong.gguf", tensors=unpermuted if fault == "permutation" else without_the_lora(adapter))
    error = cli("verify", quantized(wrong, kind), "--source", adapter, code=1).err
    assert ("attn_q" if kind == "F32" else {"permutation": "attn_q", "lora": "left out"}[fault]) in error


def test_a_weight_that_no_input_reaches_fails(cli, adapter, right):
    def nudged(name, values):
        values[-2] += 0.01 * (name == "token_embd.weight")
        return values

    wrong = quantized(rewritten(right, "wrong.gguf", tensors=nudged), "F16")
    assert "token_embd.weight" in cli("verify", wrong, "--source", adapter, code=1).err


def test_any_type_is_verified_if_quantizing_again_gives_its_bytes(cli, adapter, right):
    report = cli("verify", quantized(right, "Q5_0"), "--source", adapter, "--json").json["verification"]
    assert report["level"] == "forward" and "has the same bytes" in " ".join(report["checks"])
    assert all(drift["kl_divergence"] > 0 for drift in report["drifts"].values()) and report["drifts"]


def test_a_file_quantized_twice_is_inconclusive(cli, adapter, right):
    said = cli("verify", quantized(quantized(right, "Q8_0"), "Q4_0"), "--source", adapter, code=1).err
    assert "Inconclusive" in said and "cannot repeat" in said and "KL divergence" in said
    cli("verify", right, "--source", adapter)  # the F32 file that it advises


@pytest.mark.parametrize(("layers", "cause"), [(3, "block_count"), (2, "Verification failed")])
def test_a_quantized_file_of_an_unrelated_model_fails(cli, right, tmp_path, layers, cause):
    other = write_chat_model(tmp_path, "llama", "smollm", num_hidden_layers=layers, intermediate_size=128)
    assert cause in cli("verify", quantized(right, "Q4_0"), "--source", other, code=1).err


def test_other_architectures_are_judged_by_their_logits(cli, right, tmp_path):
    lora = write_chat_model(tmp_path / "granite", "granite", "smollm", logits_scaling=2.0, attention_multiplier=0.2)
    granite = write_granite("granite.gguf", merged(lora), right)
    report = cli("verify", granite, "--source", lora, "--json").json["verification"]
    assert report["level"] == "forward" and "Only the outputs" in " ".join(report["checks"])
    said = cli("verify", quantized(quantized(granite, "Q8_0"), "Q5_0"), "--source", lora, code=1).err
    assert "Inconclusive" in said and "KL divergence" in said
    wrong = rewritten(granite, "wrong.gguf", tensors=unpermuted)
    assert "Verification failed" in cli("verify", quantized(wrong, "F16"), "--source", lora, code=1).err
    shifted = rewritten(granite, "wrong.gguf", tensors=lambda name, values: np.roll(values, name == "output.weight", 0))
    assert "than its quantization type" in cli("verify", quantized(shifted, "Q4_0"), "--source", lora, code=1).err


def test_16_bit_arithmetic_inside_llama_cpp_is_no_fault_of_the_file(cli, right, tmp_path):
    lora = write_chat_model(tmp_path / "gpt2", "gpt2", "smollm")
    said = cli("verify", write_gpt2("gpt2.gguf", merged(lora), right), "--source", lora, code=1).err
    assert "Inconclusive" in said and "No fault was found" in said


def test_reader_agrees_with_the_library(right):
    import gguf

    from hubtool.formats.gguf.file import read_gguf

    path = Path(quantized(right, "Q4_0"))
    ours, fields = read_gguf(path), gguf.GGUFReader(path).fields
    assert {key: entry.value for key, entry in ours.metadata.items()} == {
        key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")
    }
    for name, (encoding, values) in tensors_of(path).items():
        assert ours.tensors[name].tensor_type.name == encoding and np.array_equal(
            ours.tensors[name].content.whole(), values
        )


def test_divergence_is_that_of_torch():
    import torch

    from hubtool.formats.gguf.drift import divergence

    exact, rough = torch.randn(2, 50, generator=torch.Generator().manual_seed(0)).log_softmax(1)
    wanted = torch.nn.functional.kl_div(rough, exact, log_target=True, reduction="sum").item()
    assert divergence(exact.numpy(), dict(enumerate(rough.tolist()))) == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("length", [0, 3, 200, -100])
def test_a_cut_file_fails_with_one_message(cli, adapter, right, length):
    Path("cut.gguf").write_bytes(right.read_bytes()[:length])
    assert "not a whole GGUF file" in cli("verify", "cut.gguf", "--source", adapter, code=1).err


def test_a_file_that_llama_cpp_refuses_fails_with_its_reason(cli, adapter, right):
    wrong = rewritten(right, "wrong.gguf", {"tokenizer.ggml.pre": "unheard-of"})
    assert "unheard-of" in cli("verify", wrong, "--source", adapter, "--verify", "load", code=1).err


def test_a_file_that_is_no_whole_model_is_refused(cli, adapter, right):
    wrong = rewritten(right, "wrong.gguf", {"tokenizer.ggml.tokens": None})
    assert "Pass a model's file" in cli("verify", wrong, "--source", adapter, code=2).err


def test_the_source_must_be_named(cli, right):
    assert "--source" in cli("verify", right, code=2).err
