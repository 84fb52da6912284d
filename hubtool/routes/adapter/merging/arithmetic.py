"""Applies a low-rank update to a weight, block by block, with the same bits on every machine."""

from dataclasses import dataclass

import numpy as np

from hubtool.gate.stored import not_finite
from hubtool.routes.adapter.merging.methods import Update
from hubtool.runtime.cores import cached_for_threads
from hubtool.tensors.dtypes import FLOAT32, FLOAT64, DType
from hubtool.tensors.exact import product_of, snap_factors, sum_of_squares
from hubtool.tensors.lazy import Array, LazyTensor, Rows
from hubtool.tensors.ops import in_float32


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
        factors = _prepared(self)
        if factors.magnitude is None:
            block = factors.added_to(self.weight, start, stop, FLOAT32)
        else:
            block = factors.added_to(self.weight, start, stop, FLOAT64)
            with np.errstate(divide="ignore", invalid="ignore"):  # peft gives NaN there too, and the gate reports it
                if factors.column_squares is not None:
                    block *= factors.magnitude / np.sqrt(factors.column_squares)
                else:
                    block *= (factors.magnitude[start:stop] / np.sqrt(sum_of_squares(block, 1)))[:, None]
            block = block.astype(FLOAT32)
        block += 0.0  # the sign of a zero is all that the order of summation could still change
        return block


@dataclass(frozen=True)
class _Factors:
    left: Array
    right: Array
    magnitude: Array | None = None
    column_squares: Array | None = None

    def added_to(self, weight: LazyTensor, start: int, stop: int, dtype: DType) -> Array:
        """Returns the rows plus the factors' product, added in float64 and then rounded to `dtype`."""
        rows, change = weight.read_rows(start, stop), product_of(self.left[start:stop], self.right)
        rows = rows if rows.dtype == FLOAT64 else in_float32(rows)
        return np.asarray(np.add(change, rows, out=np.empty(change.shape, dtype)))


@cached_for_threads(per_file=2)
def _prepared(tensor: _Merged) -> _Factors:
    update = tensor.update
    up, down = update.factors()
    if not (np.isfinite(up).all() and np.isfinite(down).all()):
        raise not_finite(sorted(update.up.sources | update.down.sources))
    left, right = (down.T, up.T) if tensor.transposed else (up, down)
    if update.rank:
        left, right = snap_factors(left, right * update.scale)
    factors = _Factors(left, right)
    if update.magnitude is None:
        return factors
    column_squares = None
    if tensor.transposed:  # each output is a column, so its length takes a pass of its own
        for span in tensor.weight.spans():
            column_squares = sum_of_squares(factors.added_to(tensor.weight, *span, FLOAT64), 0, column_squares)
    return _Factors(left, right, update.magnitude.whole().astype(np.float64).reshape(-1), column_squares)
