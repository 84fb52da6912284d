"""Adds a product of two thin matrices to blocks of a weight: exactly, or as an estimate with a bound on its error."""

import math

import numpy as np

from hubtool.tensors.dtypes import FLOAT32, FLOAT64, DType
from hubtool.tensors.exact import snap_factors
from hubtool.tensors.lazy import Array, Estimate
from hubtool.tensors.ops import in_float32

# Rows that lie a power of two apart compete for the same places in the processor's cache, which slows BLAS by a third.
_ROW_PADDING = 8
_FLOAT32_ROUNDING = 2.0**-24
_SHORTEST_LENGTH = 2.0**-50  # added to a vector's length, so that the bound also covers underflow
# With a larger bound, relative to a typical weight, so many values need exact sums that an estimate saves nothing.
_LARGEST_USEFUL_ERROR = 2.0**-19
_MOST_SUMS_ONE_BY_ONE = 1 / 64  # of a block


class LowRank:
    def __init__(self, left: Array, right: Array) -> None:
        rank = len(right)
        left, right = snap_factors(left, right) if rank else (left, right)
        self._left, self._right = np.ascontiguousarray(left), np.asfortranarray(right)  # `exact_at` takes these vectors
        with np.errstate(over="ignore"):
            self._left32, self._right32 = left.astype(FLOAT32), right.astype(FLOAT32)
        # A float32 dot product rounds once for each term, in whatever order, and each factor was rounded once.
        relative_error = math.expm1((rank + 3) * _FLOAT32_ROUNDING)
        row_lengths = np.sqrt(np.einsum("ij,ij->i", left, left)) + _SHORTEST_LENGTH
        longest_column = np.sqrt(np.einsum("ij,ij->j", right, right).max(initial=0)) + _SHORTEST_LENGTH
        self._errors32 = relative_error * longest_column * row_lengths

    def added_to(self, rows: Array, start: int, dtype: DType = FLOAT32) -> Array:
        """Returns a weight's rows from `start`, plus the exact product's. The sum is float64, rounded to `dtype`."""
        change = np.empty((len(rows), rows.shape[1] + _ROW_PADDING))[:, :-_ROW_PADDING]
        np.matmul(self._left[start : start + len(rows)], self._right, out=change)
        return _sum(change, rows, dtype)

    def estimate_added_to(self, rows: Array, start: int) -> Estimate:
        """Returns nearly what `added_to` does, from a float32 product, which takes half the time."""

        def exact_at(positions: Array) -> Array:
            if len(positions) > _MOST_SUMS_ONE_BY_ONE * rows.size:
                return self.added_to(rows, start).take(positions)
            row, column = np.divmod(positions, rows.shape[1])
            left, right = self._left.take(start + row, axis=0), self._right.T.take(column, axis=0)
            return _sum(np.einsum("ij,ij->i", left, right), rows.take(positions), FLOAT32)

        span = slice(start, start + len(rows))
        error, typical_weight = float(self._errors32[span].max()), np.abs(rows[0].astype(FLOAT64)).mean()
        if not error < _LARGEST_USEFUL_ERROR * typical_weight:
            return Estimate(self.added_to(rows, start), 0.0, exact_at)
        values = self._left32[span] @ self._right32
        np.add(values, rows, out=values, dtype=FLOAT32)
        # With an error below 1 the product is below 2**22, which is lost in rounding near the largest 16-bit values.
        return Estimate(values, error, exact_at, may_overflow=rows.itemsize > 2 or error >= 1)


def _sum(change: Array, weights: Array, dtype: DType) -> Array:
    weights = weights if weights.dtype == FLOAT64 else in_float32(weights)
    total: Array = np.add(change, weights, out=np.empty(change.shape, dtype))
    total += 0.0  # the sign of a zero is all that the order of summation could still change
    return total
