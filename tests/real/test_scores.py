"""Each metric on a real model, against the same figure from stock libraries."""

import csv
import itertools
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as T

from tests.support.hubs import public_model
from tests.support.samples import CHATS, PAIRS, as_prompt_and_completion, loss_in_trl, scores_in, write_jsonl

ONNX = ("--format", "safetensors,onnx", "--quantize", "int8", "--out", "out", "--json")
QUANTIZED = "onnx/model_quantized.onnx"
REVIEWS = [
    ("A lovely, warm film.", "POSITIVE"),
    ("Dull and far too long.", "negative"),
    ("I adored every minute.", 0),
    ("NA", 1),
    ("Not bad at all!", "1"),
]
TEXTS = ["The ferry left at dawn.", "Cats sleep all day.", "Interest rates rose again.", "harbour " * 600]


def with_lora(model, targets, alpha):
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, lora_alpha=alpha, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(model, lora)
    model.save_pretrained("adapter")
    return model.merge_and_unload().eval()


def int8_logits(**inputs):
    import onnxruntime

    return onnxruntime.InferenceSession(f"out-ONNX/{QUANTIZED}").run(None, inputs)[0][0]


def test_loss_of_smollm2_in_transformers_and_llama_cpp(cli, without_ollama):
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp is not installed")
    base = public_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, tokenizer = (
        T.AutoModelForCausalLM.from_pretrained(base, dtype="float32"),
        T.AutoTokenizer.from_pretrained(base),
    )
    of_base = loss_in_trl(model, tokenizer, as_prompt_and_completion(CHATS))
    of_trained = loss_in_trl(with_lora(model, ["q_proj"], 1), tokenizer, as_prompt_and_completion(CHATS))
    flags = ("--format", "gguf", "--quantize", "q8_0", "--verify", "none", "--json")
    scores = scores_in(cli("convert", "adapter", "--samples", write_jsonl("chats.jsonl", CHATS), *flags))
    assert (scores.pop("base"), scores.pop("trained")) == pytest.approx((of_base, of_trained), rel=1e-4)
    assert list(scores.values()) == pytest.approx([of_trained], rel=0.02)


def test_loss_of_t5(cli):
    source = public_model("google-t5/t5-small")
    tokenizer = T.AutoTokenizer.from_pretrained(source)
    batch = tokenizer(
        [pair["prompt"] for pair in PAIRS],
        text_target=[pair["completion"] for pair in PAIRS],
        padding=True,
        return_tensors="pt",
    )
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    wanted = T.AutoModelForSeq2SeqLM.from_pretrained(source)(**batch).loss.item()
    result = cli("convert", source, "--samples", write_jsonl("pairs.jsonl", PAIRS), "--verify", "none", "--json")
    assert scores_in(result) == pytest.approx({"trained": wanted, "release": wanted}, rel=1e-4)


def test_accuracy_of_a_text_classifier(cli):
    source = public_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    with Path("reviews.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *REVIEWS])
    result = cli("convert", source, "--samples", "reviews.csv", *ONNX)
    texts, labels = [text for text, _ in REVIEWS], np.array([1, 0, 0, 1, 1])
    guesses = [guess["label"] == "POSITIVE" for guess in T.pipeline("text-classification", str(source))(texts)]
    tokenizer = T.AutoTokenizer.from_pretrained(source)
    rough = [int8_logits(**tokenizer(text, return_tensors="np")).argmax() for text in texts]
    wanted = np.mean(labels == guesses)
    assert 0 < wanted < 1
    assert scores_in(result) == {"trained": wanted, "release": wanted, QUANTIZED: np.mean(labels == rough)}

    write_jsonl("mixed.jsonl", [{"text": text, "label": label} for text, label in REVIEWS])
    assert scores_in(cli("evaluate", "out", "--samples", "mixed.jsonl", "--json")) == {"release": wanted}
    write_jsonl("bad.jsonl", [{"text": "Fine.", "label": "positive"}, {"text": "So-so.", "label": "neutral"}])
    error = cli("evaluate", "out", "--samples", "bad.jsonl", code=2).err
    assert "Row 2 of" in error and "'neutral', which the model lacks. Its labels are NEGATIVE, POSITIVE" in error


def test_accuracy_of_resnet18_on_a_folder_of_pictures(cli):
    import timm
    from PIL import Image

    source = public_model("timm/resnet18.a1_in1k")
    model = timm.create_model(f"local-dir:{source}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for index, coarse in enumerate(np.random.default_rng(0).integers(0, 256, (5, 4, 4, 3), np.uint8)):
        picture = Image.fromarray(coarse).resize((300, 240), Image.Resampling.BICUBIC)
        label = int(model(prepare(picture)[None]).argmax()) + (index >= 3)  # the last two are wrong
        Path(f"pictures/{label}").mkdir(parents=True, exist_ok=True)
        picture.save(f"pictures/{label}/{index}.png")
    result = cli("convert", source, "--samples", "pictures", "--format", "safetensors,onnx", "--out", "out", "--json")
    assert [(score["model"], score["value"]) for score in result.json["scores"]] == [
        ("trained", 0.6),
        ("release", 0.6),
        ("release", 0.6),
    ]
    assert scores_in(cli("evaluate", "out", "--samples", "pictures", "--json")) == {"release": 0.6}


def test_agreement_of_minilm_in_each_runtime(cli):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp is not installed")
    encoder = Transformer(str(public_model("sentence-transformers/all-MiniLM-L6-v2")), max_seq_length=128)
    model = SentenceTransformer(modules=[encoder, Pooling(384, "mean"), Normalize()], device="cpu")
    model.save("base")
    before = model.encode(TEXTS)
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    model.save("trained")
    after = model.encode(TEXTS)
    samples = write_jsonl("texts.jsonl", [{"text": text} for text in TEXTS])
    result = cli(
        "convert", "trained", "--base", "base", "--samples", samples, *ONNX, "--format", "gguf", "--quantize", "q8_0"
    )
    scores, inputs = (
        scores_in(result),
        [model.tokenizer(text, truncation=True, max_length=128, return_tensors="np") for text in TEXTS],
    )
    rough = np.array([int8_logits(**each).mean(axis=0) for each in inputs])
    cosines = (rough * after).sum(axis=1) / np.linalg.norm(rough, axis=1)
    assert scores["base"] == pytest.approx((before * after).sum(axis=1).mean(), abs=1e-5) and scores["base"] < 0.99
    assert scores[QUANTIZED] == pytest.approx(cosines.mean(), abs=1e-4)
    assert scores["release"] == pytest.approx(1, abs=1e-5) and 0.99 < scores["model-Q8_0.gguf"] < 1
    assert result.json["samples"]["cut"] == 1 and not result.json["warnings"]


def test_agreement_of_a_reranker(cli):
    source = public_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    tokenizer, pairs = T.AutoTokenizer.from_pretrained(source), list(itertools.product(TEXTS[:3], TEXTS[:3]))
    batch = tokenizer(*map(list, zip(*pairs, strict=True)), padding=True, return_tensors="pt")
    model = T.AutoModelForSequenceClassification.from_pretrained(source)
    before = model(**batch).logits[:, 0]
    after = with_lora(model, ["query", "value"], 8)(**batch).logits[:, 0]
    same = [(before[i] > before[j]) == (after[i] > after[j]) for i, j in itertools.combinations(range(9), 2)]
    samples = write_jsonl("pairs.jsonl", [{"query": query, "passage": passage} for query, passage in pairs])
    scores = scores_in(cli("convert", "adapter", "--samples", samples, "--json"))
    assert scores == pytest.approx({"base": np.mean(same), "trained": 1, "release": 1}) and scores["base"] < 1
