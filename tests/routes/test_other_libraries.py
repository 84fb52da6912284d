"""A model of a library that hubtool has no route for is called what it is."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.routes.test_full import made
from tests.support.tokenizers import word_tokenizer


class Net(torch.nn.Module, PyTorchModelHubMixin):
    def __init__(self, width=2):
        super().__init__()
        self.layer = torch.nn.Linear(width, width)


def static():
    return modules.StaticEmbedding(word_tokenizer().backend_tokenizer, embedding_dim=4)


def keras_3():
    import keras

    Path("model").mkdir()
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]).save("model/model.keras")


def marked_by(name, values):
    """diffusers and SetFit are not installed, so only the file that marks their folders is written."""
    made("llama", "model")
    Path("model", name).write_text(json.dumps(values))


SAVES = {
    "PyTorchModelHubMixin": lambda: Net().save_pretrained("model"),
    "static sentence-transformers": lambda: SentenceTransformer(modules=[static()]).save("model"),
    "routed sentence-transformers": lambda: SentenceTransformer(
        modules=[modules.Router.for_query_document([static()], [static()])]
    ).save("model"),
    "Keras 3": keras_3,
    "diffusers": lambda: marked_by("config.json", {"_class_name": "UNet2DModel", "_diffusers_version": "0.30.0"}),
    "SetFit": lambda: marked_by("config_setfit.json", {"labels": None}),
}


@pytest.mark.parametrize("kind", SAVES)
def test_the_refusal_names_the_library(kind, cli):
    SAVES[kind]()
    message = cli("convert", "model", code=2).err
    assert f"is a {kind} model" in message and "Publish it with" in message
