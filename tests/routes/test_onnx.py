"""Releases of tiny random models, in the real onnxruntime."""

from pathlib import Path

import numpy as np
import onnxruntime
import peft
import pytest
import torch
import torchvision
import transformers as T

from hubtool.formats.onnx.exporter import OnnxExporter
from tests.support.chat_models import make_tokenizer, write_chat_model
from tests.support.exported import assert_no_local_path, plant_files, snippet_of
from tests.support.plain import read_json

ONNX = ("--format", "onnx", "--out", "out")
SOURCES = ("--source", "adapter", "--base", "base")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


def write_bert(model_class):
    torch.manual_seed(0)
    model = model_class(T.BertConfig(vocab_size=640, initializer_range=0.2, **SIZES))
    model.save_pretrained("base")
    tokenizer = make_tokenizer("gpt-2", None)
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.save_pretrained("base")
    model.name_or_path = str(Path("base").resolve())
    lora = peft.LoraConfig(r=2, lora_alpha=0.05, target_modules=["value"], init_lora_weights=False)
    model = peft.get_peft_model(model, lora).eval()
    model.save_pretrained("adapter")
    return model, tokenizer


def test_a_lora_matches_peft_with_padding_and_is_reproduced(cli):
    model, tokenizer = write_bert(T.BertForQuestionAnswering)
    cli("convert", "adapter", *ONNX, "--quantize", "int8")
    batch = tokenizer(["One", "Two texts of other lengths", "A third"], padding=True, return_tensors="pt")
    found = onnxruntime.InferenceSession("out/onnx/model.onnx").run(
        ["end_logits"], {k: v.numpy() for k, v in batch.items()}
    )
    assert np.abs(found[0] - model(**batch).end_logits.detach().numpy())[batch.attention_mask == 1].max() < 1e-5
    exec(snippet_of("out", "python"), {})
    assert_no_local_path("out")
    assert "Passed" in cli("verify", "out", *SOURCES).out
    assert cli("reproduce", "out", *SOURCES, "--json").json["identical"]


def test_a_large_model_gets_external_data(cli, monkeypatch):
    monkeypatch.setattr("hubtool.formats.onnx.exporter._LARGEST_IN_ONE_FILE", 1000)
    write_bert(T.BertModel)
    cli("convert", "base", *ONNX, "--quantize", "int8")
    names = ["model.onnx", "model.onnx_data", "model_quantized.onnx", "model_quantized.onnx_data"]
    assert sorted(path.name for path in Path("out/onnx").iterdir()) == names
    assert read_json("out/config.json")["transformers.js_config"]["use_external_data_format"]["model.onnx"] == 1
    assert_no_local_path("out")


def test_image_classifiers_of_transformers_and_torchvision(cli):
    torch.manual_seed(0)
    T.ViTForImageClassification(T.ViTConfig(image_size=32, patch_size=8, **SIZES)).save_pretrained("vit")
    T.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
    torch.save(torchvision.models.squeezenet1_1(num_classes=3).state_dict(), "net.pth")
    for source in (("vit",), ("net.pth", "--set", "arch=squeezenet1_1")):
        assert "onnxruntime" in cli("convert", *source, "--format", "onnx", "--json").json["verification"]["loaders"]


@pytest.mark.parametrize("fault", ["adapter left out", "wrong setting", "wrong tokenizer"])
def test_planted_faults_are_rejected(fault, cli, monkeypatch, record_property):
    write_bert(T.BertForSequenceClassification)
    flags = ("--set", "config.hidden_act=relu") if fault == "wrong setting" else ()
    cli("convert", "base" if fault == "adapter left out" else "adapter", *ONNX, *flags, "--verify", "none")
    if fault == "wrong tokenizer":
        make_tokenizer("qwen2").save_pretrained("out")
    plant_files(monkeypatch, OnnxExporter, "out")
    error = cli("convert", "adapter", "--format", "onnx", code=1).err.splitlines()[-1]
    record_property("error", error)
    assert ("tokenizer.json" if fault == "wrong tokenizer" else "onnxruntime logits") in error


def test_text_generation_is_sent_elsewhere(cli, tmp_path):
    write_chat_model(tmp_path, "llama", "smollm")
    error = cli("convert", "base", *ONNX, code=2).err
    assert "LlamaForCausalLM" in error and "--format gguf or mlx" in error and "Exporting" not in error
