"""Applies a low-rank update to a weight, block by block, with the same bits on every machine."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hubtool.families.adapter.methods import Update
from hubtool.gate.stored import not_finite
from hubtool.tensors.dtypes import FLOAT32
from hubtool.tensors.exact import snap_factors, sum_of_squares
from hubtool.tensors.lazy import Array, LazyTensor

Rows = Callable[[int, int], Array]


def fits(weight: LazyTensor, update: Update, *, transposed: bool) -> bool:
    outputs, inputs = (weight.width, weight.rows) if transposed else (weight.rows, weight.width)
    per_rank = update.up.width == update.rank == (update.rank_weights or update.down).rows
    per_output = all(vector.size == outputs for vector in (update.magnitude, update.bias) if vector)
    return per_rank and per_output and (update.up.rows, update.down.width) == (outputs, inputs)


def merged(weight: LazyTensor, update: Update, *, transposed: bool) -> LazyTensor:
    """`transposed` is for weights stored as [in, out]: embeddings and GPT-2's Conv1D."""
    reading: list[Rows] = []  # made at the first block and dropped after the last, or memory would grow with the model

    def read_rows(start: int, stop: int) -> Array:
        if not reading:
            reading.append(_float64_rows(weight, update, transposed))
        block = reading[0](start, stop).astype(FLOAT32)
        block += 0.0  # the sign of a zero is all that the order of summation could still change
        if stop == weight.rows:
            reading.clear()
        return block

    parts = filter(None, (weight, update.up, update.down, update.rank_weights, update.magnitude))
    return replace(weight, dtype=FLOAT32, read_rows=read_rows, sources=frozenset().union(*(p.sources for p in parts)))


def _float64_rows(weight: LazyTensor, update: Update, transposed: bool) -> Rows:
    up, down = update.factors()
    if not (np.isfinite(up).all() and np.isfinite(down).all()):
        raise not_finite(sorted(update.up.sources | update.down.sources))
    left, right = (down.T, up.T) if transposed else (up, down)
    if update.rank:
        left, right = snap_factors(left, right * update.scale)

    def summed(start: int, stop: int) -> Array:
        block: Array = left[start:stop] @ right
        block += weight.read_rows(start, stop).astype(np.promote_types(weight.dtype, FLOAT32), copy=False)
        return block

    if update.magnitude is None:
        return summed
    magnitude = update.magnitude.whole().astype(np.float64).reshape(-1)
    column_squares = None
    if transposed:  # each output is a column, so its length takes a pass of its own
        for span in weight.spans():
            column_squares = sum_of_squares(summed(*span), 0, column_squares)

    def rescaled(start: int, stop: int) -> Array:
        block = summed(start, stop)
        with np.errstate(divide="ignore", invalid="ignore"):  # peft gives NaN there too, and the gate reports it
            if column_squares is not None:
                block *= magnitude / np.sqrt(column_squares)
            else:
                block *= (magnitude[start:stop] / np.sqrt(sum_of_squares(block, 1)))[:, None]
        return block

    return rescaled
