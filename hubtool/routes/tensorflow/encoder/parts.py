"""The parts that an encoder is made of, and what each library usually calls them. `{}` stands for a layer's number."""

from typing import Literal, NamedTuple

NARROW, HIDDEN, WIDE = "embedding_size", "hidden_size", "intermediate_size"


class Part(NamedTuple):
    kind: Literal["table", "dense", "norm", "output", "bias"]
    """Which variables the part has. `family.py` lists them."""
    shape: tuple[str, ...]
    """The shape as TensorFlow stores it, by the names of the sizes."""


EMBEDDINGS = {
    "words": Part("table", ("vocab_size", NARROW)),
    "positions": Part("table", ("max_position_embeddings", NARROW)),
    "segments": Part("table", ("type_vocab_size", NARROW)),
    "embedding_norm": Part("norm", (NARROW,)),
    "projection": Part("dense", (NARROW, HIDDEN)),
}
LAYER = {
    **dict.fromkeys(("query", "key", "value", "attention_output"), Part("dense", (HIDDEN, HIDDEN))),
    "attention_norm": Part("norm", (HIDDEN,)),
    "intermediate": Part("dense", (HIDDEN, WIDE)),
    "output": Part("dense", (WIDE, HIDDEN)),
    "output_norm": Part("norm", (HIDDEN,)),
}


class Head(NamedTuple):
    """Something on top of the last layer, which a checkpoint may have or lack."""

    output: str
    """The name of the head's output in the reference and verification."""
    parts: dict[str, Part]
    reads_pooler: bool = False


POOLER = Head("pooler_output", {"pooler": Part("dense", (HIDDEN, HIDDEN))})
MASKED_LM = Head(
    "mlm_logits",
    {
        "mlm_dense": Part("dense", (HIDDEN, NARROW)),
        "mlm_norm": Part("norm", (NARROW,)),
        "mlm_bias": Part("bias", ("vocab_size",)),
    },
)
BARE_MASKED_LM = Head("mlm_logits", {"mlm_decoder": EMBEDDINGS["words"]})
NEXT_SENTENCE = Head("nsp_logits", {"next_sentence": Part("output", ("two", HIDDEN))}, reads_pooler=True)
DISCRIMINATOR = Head(
    "discriminator_logits",
    {"discriminator_dense": Part("dense", (HIDDEN, HIDDEN)), "discriminator_output": Part("dense", (HIDDEN, "one"))},
)
CLASSIFIER = Head("class_logits", {"classifier": Part("output", ("num_labels", HIDDEN))}, reads_pooler=True)
ANSWER_SPAN = Head("span_logits", {"answer_span": Part("output", ("two", HIDDEN))})

# Within a layer, transformers kept Google's names.
_IN_A_LAYER = {
    "query": "attention/self/query",
    "key": "attention/self/key",
    "value": "attention/self/value",
    "attention_output": "attention/output/dense",
    "attention_norm": "attention/output/LayerNorm",
    "intermediate": "intermediate/dense",
    "output": "output/dense",
    "output_norm": "output/LayerNorm",
}


def within(prefix: str, **names: str) -> dict[str, str]:
    return {part: prefix + name for part, name in names.items()}


def google_variables(scope: str) -> dict[str, str]:
    """Returns each part's scope in a checkpoint of Google's BERT."""
    return {
        "words": f"{scope}/embeddings/word_embeddings",
        "positions": f"{scope}/embeddings/position_embeddings",
        "segments": f"{scope}/embeddings/token_type_embeddings",
        "embedding_norm": f"{scope}/embeddings/LayerNorm",
        "projection": f"{scope}/encoder/embedding_hidden_mapping_in",
        **within(scope + "/encoder/layer_{}/", **_IN_A_LAYER),
        "pooler": f"{scope}/pooler/dense",
        "mlm_dense": "cls/predictions/transform/dense",
        "mlm_norm": "cls/predictions/transform/LayerNorm",
        "mlm_bias": "cls/predictions/output_bias",
        "next_sentence": "cls/seq_relationship/output",
        "classifier": "output",
        "answer_span": "cls/squad/output",
    }


def transformers_modules(prefix: str) -> dict[str, str]:
    """Returns each part's module in transformers' BERT. That has no projection, so a family with one adds it."""
    return {
        "words": f"{prefix}.embeddings.word_embeddings",
        "positions": f"{prefix}.embeddings.position_embeddings",
        "segments": f"{prefix}.embeddings.token_type_embeddings",
        "embedding_norm": f"{prefix}.embeddings.LayerNorm",
        **{part: f"{prefix}.encoder.layer.{{}}.{name.replace('/', '.')}" for part, name in _IN_A_LAYER.items()},
        "pooler": f"{prefix}.pooler.dense",
        "mlm_dense": "cls.predictions.transform.dense",
        "mlm_norm": "cls.predictions.transform.LayerNorm",
        "mlm_bias": "cls.predictions",
        "mlm_decoder": "cls.predictions.decoder",
        "next_sentence": "cls.seq_relationship",
        "classifier": "classifier",
        "answer_span": "qa_outputs",
    }


BERT4TORCH_MODULES = {
    **within(
        "embeddings.",
        words="word_embeddings",
        positions="position_embeddings",
        segments="segment_embeddings",
        embedding_norm="layerNorm",
        projection="embedding_hidden_mapping_in",
    ),
    **within("encoderLayer.{}.multiHeadAttention.", query="q", key="k", value="v", attention_output="o"),
    **within("encoderLayer.{}.feedForward.", intermediate="intermediateDense", output="outputDense"),
    **within("encoderLayer.{}.", attention_norm="attnLayerNorm", output_norm="ffnLayerNorm"),
    "pooler": "pooler",
    "mlm_dense": "mlmDense",
    "mlm_norm": "mlmLayerNorm",
    "mlm_bias": "mlmDecoder",
    "next_sentence": "nsp",
}
