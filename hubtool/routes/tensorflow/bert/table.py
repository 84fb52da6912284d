"""BERT's variables, and their names in transformers."""

from collections.abc import Iterator

from hubtool.routes.tensorflow.source import Row

HIDDEN, WIDE = "hidden_size", "intermediate_size"
EMBEDDINGS = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
# The optional parts, by the scope of their variables.
POOLER, MASKED_LM, NEXT_SENTENCE = "bert/pooler/", "cls/predictions/", "cls/seq_relationship/"

_DENSE_LAYERS = {
    "attention/self/query": (HIDDEN, HIDDEN),
    "attention/self/key": (HIDDEN, HIDDEN),
    "attention/self/value": (HIDDEN, HIDDEN),
    "attention/output/dense": (HIDDEN, HIDDEN),
    "intermediate/dense": (HIDDEN, WIDE),
    "output/dense": (WIDE, HIDDEN),
}


def rows(layers: int, parts: set[str]) -> Iterator[Row]:
    for kind, height in EMBEDDINGS.items():
        yield Row(f"bert/embeddings/{kind}_embeddings", f"bert.embeddings.{kind}_embeddings.weight", (height, HIDDEN))
    yield from _norm("bert/embeddings")
    for layer in range(layers):
        for scope, shape in _DENSE_LAYERS.items():
            yield from _dense(f"bert/encoder/layer_{layer}/{scope}", shape)
        yield from _norm(f"bert/encoder/layer_{layer}/attention/output")
        yield from _norm(f"bert/encoder/layer_{layer}/output")
    if parts & {POOLER, NEXT_SENTENCE}:
        yield from _dense("bert/pooler/dense", (HIDDEN, HIDDEN))
    if MASKED_LM in parts:
        yield from _dense("cls/predictions/transform/dense", (HIDDEN, HIDDEN))
        yield from _norm("cls/predictions/transform")
        yield Row("cls/predictions/output_bias", "cls.predictions.bias", ("vocab_size",))
    if NEXT_SENTENCE in parts:
        yield Row("cls/seq_relationship/output_weights", "cls.seq_relationship.weight", ("two", HIDDEN))
        yield Row("cls/seq_relationship/output_bias", "cls.seq_relationship.bias", ("two",))


def _module(scope: str) -> str:
    return scope.replace("layer_", "layer.").replace("/", ".")


def _dense(scope: str, shape: tuple[str, str]) -> Iterator[Row]:
    yield Row(f"{scope}/kernel", f"{_module(scope)}.weight", shape, transposed=True)
    yield Row(f"{scope}/bias", f"{_module(scope)}.bias", shape[1:])


def _norm(scope: str) -> Iterator[Row]:
    yield Row(f"{scope}/LayerNorm/gamma", f"{_module(scope)}.LayerNorm.weight", (HIDDEN,))
    yield Row(f"{scope}/LayerNorm/beta", f"{_module(scope)}.LayerNorm.bias", (HIDDEN,))
