"""The description of a family of encoders, and the table of variables that follows from it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from hubtool.routes.tensorflow.encoder.parts import EMBEDDINGS, HIDDEN, LAYER, NARROW, POOLER, Head, Part
from hubtool.routes.tensorflow.marks import Marks
from hubtool.routes.tensorflow.source import Row, TfSource


@dataclass(frozen=True)
class InTransformers:
    model_type: str
    class_prefix: str
    heads: tuple[Head, ...]
    """The heads that transformers computes correctly."""
    only_activation: str | None = None
    """The one activation supported, if the class ignores the config's activation somewhere."""


@dataclass(frozen=True)
class InBert4torch:
    model: str
    heads: tuple[Head, ...]
    """The heads that bert4torch computes correctly."""
    renamed: bool = False
    """Whether bert4torch expects other tensor names than the release's, so that its config must map them."""


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    """The name in `--set family=NAME`."""
    title: str
    marks: Marks

    variables: Mapping[str, str]
    """Each part's scope in the checkpoint."""
    modules: Mapping[str, str]
    """Each part's module in the release."""
    heads: tuple[Head, ...]
    left_out: Mapping[str, str] = field(default_factory=dict)
    """By rule name: the prefix of variables that are not part of the model."""

    positions: Literal["learned", "rotary"] = "learned"
    norm: Literal["layer", "rms without weights"] = "layer"
    biases: bool = True
    shares_one_layer: bool = False
    pooler_activation: Literal["tanh", "linear"] = "tanh"
    head_size: int | None = None
    """The attention head size, if the authors' code fixes it. Used for a checkpoint with no config."""
    may_cut_words: bool = False
    """Whether a vocabulary of whole Chinese words means that jieba cut the text."""
    may_use_sentencepiece: bool = False

    gelu: Mapping[str, Literal["gelu", "gelu_new"]]
    """By `trained_with`: whether a config's "gelu" is the exact one or the tanh form."""
    usual_trainer: str | None = "bert4keras"
    """The default for `trained_with`. With None, the user must give it."""

    model_types: tuple[str, ...]
    """The values that a config may give as its `model_type`."""
    transformers: InTransformers | None
    bert4torch: InBert4torch | None


def heads_in(source: TfSource, family: Family) -> list[Head]:
    """Returns the heads that have any variable in the checkpoint, so that the rest are reported as missing."""
    found = [
        head
        for head in family.heads
        if any(source.has(row.variable) for row in _rows(family, family.modules, head.parts))
    ]
    if POOLER not in found and any(head.reads_pooler for head in found):
        return [POOLER, *found]
    return found


def rows(family: Family, modules: Mapping[str, str], sizes: Mapping[str, int], heads: Iterable[Head]) -> Iterator[Row]:
    embeddings = dict(EMBEDDINGS)
    if family.positions != "learned":
        del embeddings["positions"]
    if sizes[NARROW] == sizes[HIDDEN]:
        del embeddings["projection"]
    yield from _rows(family, modules, embeddings)
    for layer in range(1 if family.shares_one_layer else sizes["num_hidden_layers"]):
        yield from _rows(family, modules, LAYER, layer)
    for head in heads:
        yield from _rows(family, modules, head.parts)


def _rows(family: Family, modules: Mapping[str, str], parts: Mapping[str, Part], layer: int = 0) -> Iterator[Row]:
    for name, (kind, shape) in parts.items():
        scope, module = family.variables[name].format(layer), modules[name].format(layer)
        weight, bias = f"{module}.weight", f"{module}.bias"
        if kind == "table":
            yield Row(scope, weight, shape)
        elif kind == "bias":
            yield Row(scope, bias, shape)
        elif kind == "output":
            yield Row(f"{scope}_weights", weight, shape)
            yield Row(f"{scope}_bias", bias, shape[:1])
        elif kind == "dense":
            yield Row(f"{scope}/kernel", weight, shape, transposed=True)
            if family.biases:
                yield Row(f"{scope}/bias", bias, shape[1:])
        elif family.norm == "layer":
            yield Row(f"{scope}/gamma", weight, shape)
            yield Row(f"{scope}/beta", bias, shape)
