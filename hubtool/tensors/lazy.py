"""A tensor whose shape is known at once and whose values are read in blocks of rows."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hubtool.tensors.dtypes import DType

Array = NDArray[Any]
Shape = tuple[int, ...]

# Small enough that a block and its float64 working copy stay in the processor's cache.
BLOCK_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class LazyTensor:
    shape: Shape
    dtype: DType
    read_rows: Callable[[int, int], Array]
    """Rows `start` to `stop`, as a C-ordered [rows, width] matrix. A scalar is one row of one value."""
    sources: frozenset[str] = frozenset()
    """The checkpoint's tensors that this one is computed from."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    def spans(self) -> Iterator[tuple[int, int]]:
        if self.size:
            height = max(1, BLOCK_ELEMENTS // self.width)
            for start in range(0, self.rows, height):
                yield start, min(start + height, self.rows)

    def blocks(self) -> Iterator[Array]:
        return (self.read_rows(start, stop) for start, stop in self.spans())

    def whole(self) -> Array:
        """All of it in memory, for tensors that are small by nature."""
        return self.read_rows(0, self.rows).reshape(self.shape) if self.size else np.empty(self.shape, self.dtype)


Tensors = Mapping[str, LazyTensor]


def from_array(array: Array) -> LazyTensor:
    matrix = np.ascontiguousarray(array).reshape(len(array) if array.ndim else 1, math.prod(array.shape[1:]))
    return LazyTensor(array.shape, array.dtype, lambda start, stop: matrix[start:stop])


def raw_bytes(block: Array) -> memoryview:
    return np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
