"""Real models in onnxruntime, transformers.js, mlx-lm and whisper.cpp."""

import json
import subprocess
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as T

from hubtool.formats.whisper_cpp.exporter import WhisperCppExporter
from tests.support.exported import assert_no_local_path, error_in, plant_files, published_figures, snippet_of
from tests.support.hubs import public_model

NODE_MODULES = Path(__file__).parents[2] / ".tools" / "node" / "node_modules"
ONNX = ("--format", "onnx", "--quantize", "int8", "--out", "out", "--json")
WHISPER_CPP = ("--format", "whisper.cpp", "--out", "out")
SOURCES = ("--source", "adapter", "--base", "base")


def in_node(code):
    if not NODE_MODULES.is_dir():
        pytest.skip("transformers.js is not installed")
    Path("node_modules").symlink_to(NODE_MODULES)
    Path("snippet.mjs").write_text(code)
    done = subprocess.run(["node", "snippet.mjs"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-1000:]
    return np.array(json.loads(done.stdout))


@pytest.mark.parametrize("repo", ["dslim/bert-base-NER", "timm/resnet18.a1_in1k"])
def test_a_classifier_matches_in_onnxruntime(repo, cli, record_property):
    result = cli("convert", public_model(repo), *ONNX)
    record_property("figures", (error_in(result, "onnxruntime"), published_figures(result)))
    assert error_in(result, "onnxruntime") < 1e-4
    assert Path("out/onnx/model_quantized.onnx").stat().st_size < 0.3 * Path("out/onnx/model.onnx").stat().st_size
    assert_no_local_path("out")


def test_minilm_gives_its_vectors_in_transformers_js(cli, record_property):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    encoder = Transformer(str(public_model("sentence-transformers/all-MiniLM-L6-v2")))
    model = SentenceTransformer(modules=[encoder, Pooling(384, "mean"), Normalize()], device="cpu")
    model.save("model")
    result = cli("convert", "model", *ONNX)
    record_property("figures", (error_in(result, "onnxruntime"), published_figures(result)))
    assert_no_local_path("out")
    assert np.abs(in_node(snippet_of("out", "js")) - model.encode(["The ferry left at dawn."])).max() < 1e-4


def test_the_reranker_gives_its_score_in_transformers_js(cli, record_property):
    source = public_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    result = cli("convert", source, *ONNX)
    record_property("figures", (error_in(result, "onnxruntime"), published_figures(result)))
    pair = T.AutoTokenizer.from_pretrained(source)(
        "When did the ferry leave?", "The ferry left at dawn.", return_tensors="pt"
    )
    wanted = T.AutoModelForSequenceClassification.from_pretrained(source)(**pair).logits.item()
    assert in_node(snippet_of("out", "js")).item() == pytest.approx(wanted, rel=1e-4)


def faint_lora(model, targets, scale):
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, lora_alpha=scale, target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained("adapter")


def test_a_faint_lora_on_smollm2_survives_in_mlx(cli, record_property):
    pytest.importorskip("mlx_lm")
    base = public_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    faint_lora(T.AutoModelForCausalLM.from_pretrained(base), ["q_proj", "v_proj", "down_proj"], 0.2)
    result = cli("convert", "adapter", "--format", "mlx", "--out", "out", "--json")
    record_property("figures", (error_in(result, "mlx-lm"), published_figures(result)))
    assert result.json["verification"]["delta_kept"] == pytest.approx(1, abs=0.25)
    assert_no_local_path("out")


def small_whisper(**config):
    """With the real vocabulary, since whisper.cpp takes no other."""
    processor = T.WhisperProcessor.from_pretrained(public_model("openai/whisper-tiny"))
    processor.feature_extractor = T.WhisperFeatureExtractor(feature_size=config.get("num_mel_bins", 80))
    processor.save_pretrained("base")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 256}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    torch.manual_seed(0)
    model = T.WhisperForConditionalGeneration(T.WhisperConfig(d_model=64, init_std=0.1, **sizes | config))
    model.save_pretrained("base")
    model.name_or_path = str(Path("base").resolve())
    faint_lora(model, ["q_proj", "fc1"], 1)


def test_whisper_tiny_in_whisper_cpp(cli, with_whisper_cpp, record_property):
    base = public_model("openai/whisper-tiny")
    faint_lora(T.WhisperForConditionalGeneration.from_pretrained(base), ["q_proj", "v_proj"], 0.02)
    flags = ("--quantize", "q8_0,q5_0,q5_1", "--set", "generation.language=de", "--json")
    result = cli("convert", "adapter", *WHISPER_CPP, *flags)
    record_property("figures", (error_in(result, "whisper.cpp"), published_figures(result)))
    assert result.json["commands"] == ["whisper-cli -m out/ggml-model.bin -l de -f audio.wav"]
    assert_no_local_path("out")
    assert "--format whisper.cpp" in cli("convert", "adapter", "--format", "gguf", "--verify", "none", code=2).err


def test_128_mel_bins_and_a_short_decoder_verify_and_reproduce(cli, with_whisper_cpp):
    small_whisper(num_mel_bins=128, encoder_layers=4, decoder_layers=1)
    cli("convert", "adapter", *WHISPER_CPP, "--quantize", "q8_0")
    assert "Passed" in cli("verify", "out", *SOURCES).out
    assert cli("reproduce", "out", *SOURCES, "--json").json["identical"]


@pytest.mark.parametrize("fault", ["adapter left out", "wrong setting", "wrong tokenizer"])
def test_planted_faults_are_rejected_in_whisper_cpp(fault, cli, with_whisper_cpp, monkeypatch, record_property):
    small_whisper()
    cli("convert", "base" if fault == "adapter left out" else "adapter", *WHISPER_CPP, "--verify", "none")
    content = bytearray(Path("out/ggml-model.bin").read_bytes())
    if fault == "wrong setting":
        content[16] = 4  # the encoder's heads
    elif fault == "wrong tokenizer":
        content = content.replace(b" harbour", b" HARBOUR").replace(b" ferry", b" FERRY")
    Path("out/ggml-model.bin").write_bytes(content)
    plant_files(monkeypatch, WhisperCppExporter, "out")
    error = cli("convert", "adapter", "--format", "whisper.cpp", code=1).err.splitlines()[-1]
    record_property("error", error)
    assert ("vocabulary" if fault == "wrong tokenizer" else "whisper.cpp logits") in error


def test_a_whisper_that_it_cannot_hold_is_refused_before_any_work(cli, with_whisper_cpp):
    small_whisper(encoder_ffn_dim=96)
    error = cli("convert", "base", *WHISPER_CPP, code=2).err
    assert "four times its width" in error and "Writing" not in error
    cli("convert", "base", "--format", "ctranslate2", "--verify", "none")
