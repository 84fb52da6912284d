"""A gently trained adapter survives every way to 16 bits, and `verify` finds a merge that has lost one."""

import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers as T
from safetensors.torch import load_file

from hubtool.formats.gguf import weights
from tests.support.chat_models import write_chat_model
from tests.support.faint_adapters import kl_from, merge_with_peft, train_lora
from tests.support.gguf_files import needs_llama_cpp
from tests.support.peft_cases import lora, make_case
from tests.support.plain import DATA, UNVERIFIED, hashes, read_json
from tests.support.qlora import loading_in

FAINT = {"steps": 30, "learning_rate": 3e-5}
GGUF = ("--format", "gguf")


def write_base(folder, dtype="bfloat16"):
    write_chat_model(folder, "llama", "smollm", dtype=dtype, hidden_size=256, intermediate_size=256)
    shutil.rmtree(folder / "adapter")
    return folder / "base"


@pytest.fixture(scope="module")
def faint(tmp_path_factory):
    """The base, the adapter and the live model."""
    base = write_base(tmp_path_factory.mktemp("faint"))
    return base, base.parent / "adapter", train_lora(base, base.parent / "adapter", **FAINT)


def share_kept(stored, exact, before):
    """The stored change, projected on the exact one. Each argument is a list of matrices."""
    stored, exact, before = (
        np.concatenate([np.asarray(matrix, np.float64).ravel() for matrix in side]) for side in (stored, exact, before)
    )
    return (stored - before) @ (exact - before) / ((exact - before) @ (exact - before))


def share_kept_in(folder, live):
    stored = load_file(Path(folder, "model.safetensors"))
    assert {tensor.dtype.itemsize for tensor in stored.values()} == {2}
    sides = []
    for name, layer in live.get_base_model().named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            identity = torch.eye(layer.in_features)
            with torch.no_grad():  # the layers' own outputs give their weights, whatever the method
                sides.append((stored[f"{name}.weight"].float(), layer(identity).T, layer.base_layer(identity).T))
    return share_kept(*zip(*sides, strict=True))


def test_the_default_release_is_the_trained_model(faint, cli):
    base, adapter, live = faint
    said = cli("convert", adapter, "--out", "out").out
    assert kl_from(live, "out") < 0.02 * kl_from(live, base)
    assert 0.95 < share_kept_in("out", live) < 1.05
    assert 90 <= int(re.search(r"bfloat16 weights in transformers: keeps (\d+)%", said)[1]) <= 110


def test_the_bytes_do_not_depend_on_shards_or_blocks(faint, cli, monkeypatch):
    cli("convert", faint[1], "--out", "whole", *UNVERIFIED)
    monkeypatch.setattr("hubtool.tensors.lazy.BLOCK_ELEMENTS", 3000)
    cli("convert", faint[1], "--out", "sharded", "--max-shard-size", "300KB", *UNVERIFIED)
    shards = [load_file(path) for path in Path("sharded").glob("*.safetensors")]
    whole = load_file("whole/model.safetensors")
    assert len(shards) > 2 and all(torch.equal(whole[name], shard[name]) for shard in shards for name in shard)


@pytest.mark.parametrize(
    ("dtype", "training", "flags"),
    [
        ("float16", {"learning_rate": 5e-6}, ()),
        ("bfloat16", {"learning_rate": 5e-6}, ("--dtype", "float16")),
        ("bfloat16", {"use_dora": True}, ()),
        ("bfloat16", {"modules_to_save": ["lm_head"]}, ()),
    ],
    ids=["float16", "bfloat16 to float16", "DoRA", "a fully trained head"],
)
def test_each_kind_of_merge_keeps_the_change(dtype, training, flags, cli, tmp_path):
    base = write_base(tmp_path, dtype)
    live = train_lora(base, "adapter", **FAINT | training)
    cli("convert", "adapter", "--out", "out", *flags)
    assert 0.95 < share_kept_in("out", live) < 1.05
    assert kl_from(live, "out") < 0.02 * kl_from(live, base)


def test_a_qlora_keeps_the_change(cli, tmp_path):
    import bitsandbytes

    base, quantization = write_base(tmp_path), loading_in("nf4", torch.bfloat16)
    loading = {"dtype": torch.bfloat16, "quantization_config": quantization, "device_map": "cpu"}
    T.AutoModelForCausalLM.from_pretrained(base, **loading).save_pretrained("quantized")
    T.AutoTokenizer.from_pretrained(base).save_pretrained("quantized")
    live = train_lora("quantized", "adapter", loading={"dtype": torch.bfloat16, "device_map": "cpu"}, **FAINT)
    cli("convert", "adapter", "--out", "out")
    stored, sides = load_file("out/model.safetensors"), []
    for name, layer in live.get_base_model().named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            before = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()
            sides.append(
                (stored[f"{name}.weight"].float(), before + layer.get_delta_weight("default").detach(), before)
            )
    assert 0.95 < share_kept(*zip(*sides, strict=True)) < 1.05


def test_a_merge_through_peft_keeps_the_change(cli, tmp_path):
    base = write_base(tmp_path)
    config = peft.LoHaConfig(r=4, alpha=4, target_modules=["q_proj", "up_proj", "down_proj"])
    case = make_case(tmp_path, base, config, load_as=T.LlamaForCausalLM, strength=0.01)
    cli("convert", case.adapter, "--out", "out")
    stored, sides = load_file("out/model.safetensors"), []
    for name, layer in case.model.named_modules():
        if isinstance(layer, peft.tuners.loha.LoHaLayer):
            before = layer.base_layer.weight.detach()
            sides.append(
                (stored[f"{name}.weight"].float(), before + layer.get_delta_weight("default").detach(), before)
            )
    stored, exact, before = zip(*sides, strict=True)
    assert share_kept([weight.bfloat16().float() for weight in exact], exact, before) < 0.9
    assert 0.95 < share_kept(stored, exact, before) < 1.05


def share_kept_in_gguf(path, live):
    """Of the feed-forward matrices, which GGUF stores in transformers' order."""
    stored = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}
    sides = []
    for index, block in enumerate(live.get_base_model().model.layers):
        for part in ("gate", "up", "down"):
            layer = getattr(block.mlp, f"{part}_proj")
            before = layer.base_layer.weight.detach()
            exact = before + layer.get_delta_weight("default").detach()
            sides.append((stored[f"blk.{index}.ffn_{part}.weight"], exact, before))
    return share_kept(*zip(*sides, strict=True))


@needs_llama_cpp
def test_gguf_keeps_the_change_in_each_16_bit_file(faint, cli, monkeypatch, without_ollama):
    _, adapter, live = faint
    quantize = weights.quantize

    def keeping_the_input(source, *others):
        shutil.copyfile(source, "input.gguf")
        return quantize(source, *others)

    monkeypatch.setattr(weights, "quantize", keeping_the_input)
    said = cli("convert", adapter, *GGUF, "--quantize", "f16,bf16,q4_0", "--out", "out").out
    for path in ("out/model-F16.gguf", "out/model-BF16.gguf", "input.gguf"):
        assert 0.95 < share_kept_in_gguf(path, live) < 1.05
    assert "a small float32 copy in llama.cpp" in said and "float32 weights in transformers" in said
    assert re.search(r"model-BF16.gguf in llama.cpp: KL .* Practically the same answers", said)
    assert re.search(r"model-Q4_0.gguf in llama.cpp: KL .* [Aa]nswers", said)


@needs_llama_cpp
def test_a_float32_release_keeps_the_change_when_it_becomes_16_bits(faint, cli, without_ollama):
    cli("convert", faint[1], "--dtype", "float32", "--out", "exact")
    cli("convert", "exact", *GGUF, "--dtype", "bfloat16", "--out", "out")
    assert 0.95 < share_kept_in_gguf("out/model-BF16.gguf", faint[2]) < 1.05


@pytest.fixture
def whisper(tmp_path):
    """A faint LoRA on a float16 Whisper."""
    shutil.copytree(DATA / "whisper/base", "base")
    torch.manual_seed(0)
    wider = T.WhisperConfig.from_pretrained("base", d_model=64, encoder_ffn_dim=256, decoder_ffn_dim=256)
    T.WhisperForConditionalGeneration(wider).half().save_pretrained("base")
    config = lora("q_proj", "v_proj", "fc1", "fc2")
    return make_case(tmp_path, tmp_path / "base", config, load_as=T.WhisperForConditionalGeneration, strength=4e-5)


def test_ctranslate2_keeps_the_change(whisper, cli):
    from hubtool.formats.ctranslate2.model_file import read_model

    said = cli("convert", whisper.adapter, "--format", "ctranslate2", "--out", "out").out
    stored, sides = read_model(Path("out/model.bin")), []
    for side in ("encoder", "decoder"):
        for index, name in enumerate(("fc1", "fc2")):
            layer = getattr(getattr(whisper.model.model, side).layers[0], name)
            before = layer.base_layer.weight.detach()
            exact = before + layer.get_delta_weight("default").detach()
            sides.append((stored[f"{side}/layer_0/ffn/linear_{index}/weight"].whole(), exact, before))
    stored, exact, before = zip(*sides, strict=True)
    assert share_kept([weight.half() for weight in exact], exact, before) < 0.9
    assert 0.95 < share_kept(stored, exact, before) < 1.05 and "float16 weights in faster-whisper: keeps" in said


def test_pefts_merge_of_a_faint_adapter_fails_and_the_advice_passes(faint, cli):
    base, adapter = faint[0], "adapter"
    live = train_lora(base, adapter, steps=16, learning_rate=2e-5)
    merge_with_peft(base, adapter, "merged")
    assert kl_from(live, "merged") > 0.1 * kl_from(live, base)
    error = cli("verify", "merged", "--source", adapter, code=1).err
    held = int(re.search(r"hold only (\d+)%", error)[1])
    assert held == pytest.approx(100 * share_kept_in("merged", live), abs=2)
    cli("convert", adapter, *re.search(r"--dtype \w+", error)[0].split())


def test_pefts_merge_of_a_strong_adapter_passes(faint, cli):
    train_lora(faint[0], "adapter", steps=16, learning_rate=1e-3)
    report = cli("verify", merge_with_peft(faint[0], "adapter", "merged"), "--source", "adapter", "--json").json
    assert report["verification"]["delta_kept"] == pytest.approx(1, abs=0.03)


def test_a_change_that_16_bits_cannot_hold_stops_and_names_the_type_that_can(cli, tmp_path):
    case = make_case(tmp_path, "llama", lora(), strength=1e-4)  # a float32 base, whose own rounding is the noise
    error = cli("convert", case.adapter, "--dtype", "bfloat16", "--out", "out", code=1).err
    assert "too small for bfloat16" in error and not Path("out").exists()
    cli("convert", case.adapter, *re.search(r"--dtype \w+", error)[0].split())


OLD = DATA / "made-by-0.3.0/faint"


@pytest.mark.parametrize(
    ("release", "source"),
    [("safetensors", "chat"), pytest.param("gguf", "chat", marks=needs_llama_cpp), ("ctranslate2", "whisper")],
)
def test_an_earlier_release_that_lost_its_adapter_pulls_and_is_told_to_publish_again(release, source, cli):
    assert "before rounding" in cli("pull", OLD / release, "--out", "pulled").out
    assert hashes("pulled") == hashes(OLD / release)
    sources = (OLD / f"{source}-adapter", "--base", OLD / f"{source}-base")
    cli("verify", "pulled", "--source", *sources, *UNVERIFIED)
    assert "Publish it again" in cli("verify", "pulled", "--source", *sources, code=1).err
    cli("convert", *sources, "--format", release, "--out", "pulled")
    cli("verify", "pulled", "--source", *sources)


def test_a_build_from_such_a_release_says_that_it_may_lack_the_adapter(cli):
    cli("convert", OLD / "safetensors", "--format", "safetensors", "--out", "out")
    assert "an earlier hubtool did not check" in Path("out/README.md").read_text("utf-8")


def test_doubts_travel_with_a_release_that_is_a_source(faint, cli):
    def rebuilt(source, out, *flags):
        cli("convert", source, "--format", "safetensors", "--out", out, *flags)
        return read_json(f"{out}/hubtool.json")["verification"], Path(out, "README.md").read_text("utf-8")

    cli("convert", faint[1], "--out", "assuming")
    record, card = rebuilt("assuming", "second")
    assert "the base was not quantized in training" in card and "--base-quantization" not in card
    assert rebuilt("second", "third")[0]["assumptions"] == record["assumptions"]

    cli("convert", faint[1], "--merge-into", "original", "--out", "original", *UNVERIFIED)
    record, card = rebuilt("original", "of-original")
    assert record["verdict"] == "original" and "Not the trained model" in card and "unverified release" in card
    cli("reproduce", "of-original", "--source", "original")

    T.AutoModelForCausalLM.from_pretrained(faint[0]).save_pretrained("original")  # as further training would
    assert rebuilt("original", "trained-again")[0]["verdict"] == "checkpoint"


def test_the_base_itself_is_said_to_lack_the_adapter(cli):
    chat = DATA / "chat"
    error = cli("verify", chat / "base", "--source", chat / "adapter", "--base", chat / "base", code=1).err
    assert "The adapter was not merged into these weights" in error
