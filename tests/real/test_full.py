"""Published models go through as full checkpoints, and give the same outputs in their own libraries."""

import numpy as np
import pytest
import timm
import torch
import transformers as T
from sentence_transformers import SentenceTransformer

from tests.routes.test_images import PICTURE
from tests.support.hubs import public_model, use_real_sources


def tags(folder):
    return T.pipeline("token-classification", model=str(folder))("Ada Lovelace lived in London.")


def reply(folder):
    chat = T.pipeline("text-generation", model=str(folder))
    return chat([{"role": "user", "content": "Name a colour."}], max_new_tokens=8, do_sample=False)


def transcript(folder):
    tone = np.sin(np.arange(16_000) / 9, dtype=np.float32)
    features = T.AutoProcessor.from_pretrained(folder)(tone, sampling_rate=16_000, return_tensors="pt")
    model = T.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    result = model.generate(**features, max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    return result["sequences"].tolist(), result["logits"][0].tolist()


def embeddings(folder):
    return SentenceTransformer(str(folder), device="cpu").encode(["A short one.", "word " * 400]).tolist()


def scores(folder):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    return model(timm.data.create_transform(**timm.data.resolve_model_data_config(model))(PICTURE)[None]).tolist()


@pytest.mark.parametrize(
    ("source", "use"),
    [
        ("dslim/bert-base-NER", tags),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", reply),
        ("openai/whisper-tiny", transcript),
        ("sentence-transformers/all-MiniLM-L6-v2", embeddings),
        ("timm/resnet18.a1_in1k", scores),
    ],
)
@torch.no_grad()
def test_same_outputs(source, use, cli, monkeypatch):
    original = public_model(source)
    use_real_sources(monkeypatch)
    assert cli("convert", source, "--out", "out", "--json").json["verification"]["level"] == "forward"
    assert use("out") == use(original)
