"""Turns a family's names into rows: one for each variable, with its tensor in the release."""

from collections.abc import Iterable, Iterator, Mapping

from hubtool.routes.tensorflow.encoder.family import Family
from hubtool.routes.tensorflow.encoder.parts import EMBEDDINGS, HIDDEN, LAYER, NARROW, POOLER, Head, Part
from hubtool.routes.tensorflow.source import Row, TfSource


def heads_in(source: TfSource, family: Family) -> list[Head]:
    """A head counts if any of its variables is there, so that the rest are reported as missing."""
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
