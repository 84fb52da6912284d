"""A tensor whose shape is known at once and whose values are read in blocks of rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hubtool.common.cores import on_every_core
from hubtool.tensors.dtypes import FLOAT32, DType, is_float

Array = NDArray[Any]
Shape = tuple[int, ...]

# Large enough that threads spend little of their time in Python, where they take turns, and small enough that a block
# and its working copies stay in the processor's last cache.
BLOCK_ELEMENTS = 1 << 19


class Rows(ABC):
    """Where a tensor's values come from: a place in a file, or an operation on other lazy tensors.

    Each kind is a dataclass, so that a worker can be sent one and read it itself. Several threads may read at once.
    """

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Returns rows `start` to `stop` as a C-ordered [rows, width] matrix. A scalar is one row of one value."""


@dataclass(frozen=True)
class LazyTensor:
    shape: Shape
    dtype: DType
    origin: Rows
    sources: frozenset[str] = frozenset()
    """The checkpoint's tensors that this one is computed from."""
    rounding_key: str | None = None
    """Set if an adapter changed the values. They then round to 16 bits without bias, with this name as the seed."""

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

    def read_rows(self, start: int, stop: int) -> Array:
        return self.origin.read(start, stop)

    def spans(self) -> list[tuple[int, int]]:
        return spans_of(self.rows, self.width)

    def blocks(self) -> Iterator[Array]:
        return on_every_core(lambda span: self.read_rows(*span), self.spans())

    def whole(self) -> Array:
        """Reads the whole tensor into memory. Use it only for tensors that are always small."""
        return self.read_rows(0, self.rows).reshape(self.shape) if self.size else np.empty(self.shape, self.dtype)


Tensors = Mapping[str, LazyTensor]


def spans_of(rows: int, width: int) -> list[tuple[int, int]]:
    """Returns the start and stop row of each block of a matrix."""
    if not width:
        return []
    height = max(1, BLOCK_ELEMENTS // width)
    return [(start, min(start + height, rows)) for start in range(0, rows, height)]


def as_source_tensors(tensors: Tensors) -> dict[str, LazyTensor]:
    """Returns the tensors, each of which now counts as the source tensor of its own name."""
    return {name: replace(tensor, sources=frozenset({name})) for name, tensor in tensors.items()}


def main_dtype(tensors: Tensors) -> DType:
    """Returns the float type that holds most of the values."""
    counts: dict[DType, int] = {FLOAT32: 0}
    for tensor in tensors.values():
        if is_float(tensor.dtype):
            counts[tensor.dtype] = counts.get(tensor.dtype, 0) + tensor.size
    return max(counts, key=lambda dtype: counts[dtype])


@dataclass(frozen=True, eq=False)
class InMemory(Rows):
    matrix: Array

    def read(self, start: int, stop: int) -> Array:
        return self.matrix[start:stop]


def from_array(array: Array) -> LazyTensor:
    matrix = np.ascontiguousarray(array).reshape(len(array) if array.ndim else 1, math.prod(array.shape[1:]))
    return LazyTensor(array.shape, array.dtype, InMemory(matrix))


def raw_bytes(block: Array) -> memoryview:
    return np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
