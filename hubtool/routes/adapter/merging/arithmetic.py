"""Applies a low-rank update to a weight, block by block, with the same bits on every machine."""

from dataclasses import dataclass

import numpy as np

from hubtool.common.cores import cached_for_threads
from hubtool.routes.adapter.merging.methods import Update
from hubtool.tensors.dtypes import FLOAT32, FLOAT64
from hubtool.tensors.exact import sum_of_squares
from hubtool.tensors.lazy import Array, LazyTensor, Rows
from hubtool.tensors.low_rank import LowRank
from hubtool.verification.stored import not_finite


def fits(weight: LazyTensor, update: Update, *, transposed: bool) -> bool:
    outputs, inputs = (weight.width, weight.rows) if transposed else (weight.rows, weight.width)
    per_rank = update.up.width == update.rank == (update.rank_weights or update.down).rows
    per_output = all(vector.size == outputs for vector in (update.magnitude, update.bias) if vector)
    return per_rank and per_output and (update.up.rows, update.down.width) == (outputs, inputs)


def merged(weight: LazyTensor, update: Update, *, transposed: bool) -> LazyTensor:
    """Returns the weight with the update applied. `transposed` is for [in, out] weights: embeddings and Conv1D."""
    parts = filter(None, (weight, update.up, update.down, update.rank_weights, update.magnitude))
    sources = frozenset().union(*(part.sources for part in parts))
    return LazyTensor(weight.shape, FLOAT32, _Merged(weight, update, transposed), sources)


@dataclass(frozen=True, eq=False)
class _Merged(Rows):
    weight: LazyTensor
    update: Update
    transposed: bool

    def read(self, start: int, stop: int) -> Array:
        change, rows = _change_to(self), self.weight.read_rows(start, stop)
        if self.update.magnitude is None:
            return change.added_to(rows, start)
        block, (magnitude, column_squares) = change.added_to(rows, start, FLOAT64), _lengths_of(self)
        with np.errstate(divide="ignore", invalid="ignore"):  # peft gives NaN there too, and verification reports it
            if column_squares is not None:
                block *= magnitude / np.sqrt(column_squares)
            else:
                block *= (magnitude[start:stop] / np.sqrt(sum_of_squares(block, 1)))[:, None]
        return np.asarray(block.astype(FLOAT32) + 0.0)  # a zero has no sign, as in `added_to`


@cached_for_threads(per_file=2)
def _change_to(tensor: _Merged) -> LowRank:
    update = tensor.update
    up, down = update.factors()
    if not (np.isfinite(up).all() and np.isfinite(down).all()):
        raise not_finite(sorted(update.up.sources | update.down.sources))
    left, right = (down.T, up.T) if tensor.transposed else (up, down)
    return LowRank(left, right * update.scale)


@cached_for_threads(per_file=2)
def _lengths_of(tensor: _Merged) -> tuple[Array, Array | None]:
    """Returns DoRA's length for each output and, if outputs are columns, their squared lengths before scaling."""
    assert tensor.update.magnitude
    column_squares = None
    for start, stop in tensor.weight.spans() if tensor.transposed else ():
        block = _change_to(tensor).added_to(tensor.weight.read_rows(start, stop), start, FLOAT64)
        column_squares = sum_of_squares(block, 0, column_squares)
    return tensor.update.magnitude.whole().astype(np.float64).reshape(-1), column_squares
