"""Adds the exact product of two thin matrices to blocks of a weight."""

import numpy as np

from hubtool.tensors.dtypes import FLOAT32, FLOAT64, DType
from hubtool.tensors.exact import snap_factors
from hubtool.tensors.lazy import Array

# The product is made a few columns at a time, so that its float64 values are still in the cache when they are added.
_VALUES_AT_ONCE = 1 << 16


class LowRank:
    def __init__(self, left: Array, right: Array) -> None:
        left, right = snap_factors(left, right) if len(right) else (left, right)
        self._left, self._right = np.ascontiguousarray(left), np.ascontiguousarray(right)

    def added_to(self, rows: Array, start: int, dtype: DType = FLOAT32) -> Array:
        """Returns a weight's rows from `start`, plus the exact product's. The sum is float64, rounded to `dtype`."""
        left = self._left[start : start + len(rows)]
        total = rows.astype(FLOAT64 if FLOAT64 in (rows.dtype, dtype) else FLOAT32)
        width = max(1, _VALUES_AT_ONCE // len(rows))
        for first in range(0, rows.shape[1], width):
            columns = slice(first, first + width)
            total[:, columns] += left @ self._right[:, columns]
        total = total.astype(dtype, copy=False)
        total += 0.0  # the sign of a zero is all that the order of summation could still change
        return total
