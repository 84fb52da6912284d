"""The float32 values behind a lazy weight, and their fingerprint, which is computed as they are read.

A fingerprint is the weight times a few fixed random vectors, in float64. Any change to the weight shows in it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache

import numpy as np

from hubtool.common.cores import core_count, for_each, on_every_core
from hubtool.tensors import lazy
from hubtool.tensors.lazy import Array, LazyTensor, Shape, spans_of
from hubtool.tensors.ops import in_float32

Read = Callable[[int, int], Array]
_PROBES, _SKETCH_ROWS = 2, 128
_BLOCKS_FOR_EACH_CORE = 4


@cache
def probe_for(width: int) -> Array:
    return np.random.default_rng(width).standard_normal((_PROBES, width))


def _times_probes(block: Array) -> Array:
    matrix = block.reshape(-1, block.shape[-1])
    product = np.empty((_PROBES, len(matrix)))
    for start, stop in spans_of(*matrix.shape):  # an expert is read whole, and its float64 copy would leave the cache
        wide = matrix[start:stop].astype(np.float64)
        for row, probe in zip(product, probe_for(matrix.shape[1]), strict=True):  # singly, so BLAS copies nothing
            np.dot(wide, probe, out=row[start:stop])
    return product.T.reshape(*block.shape[:-1], _PROBES)


def sketch(values: Array) -> Array:
    """Compresses the values to a few sums with random signs, which keep the norm of any difference."""
    flat = values.reshape(-1)
    if flat.size <= _SKETCH_ROWS * _PROBES:
        return flat.copy()
    signs = np.random.default_rng(flat.size).integers(0, 2, flat.size, np.int8) * 2 - 1
    return np.bincount(np.arange(flat.size) % (_SKETCH_ROWS * _PROBES), flat * signs)


@dataclass(eq=False)
class Values:
    shape: Shape
    read: Read
    """Returns rows `start` to `stop` in float32, with the other axes of the shape."""
    is_view: bool = False
    """Whether these are another weight's values, rearranged."""
    in_blocks: bool = True
    """False where reading one row costs as much as reading all."""
    _fingerprint: Array | None = field(default=None, init=False)
    _rows_done: Array | None = field(default=None, init=False)

    def spans(self) -> list[tuple[int, int]]:
        rows = self.shape[0] if self.shape else 1
        return spans_of(rows, math.prod(self.shape[1:])) if self.in_blocks else [(0, rows)]

    def rows(self, start: int, stop: int) -> Array:
        block = self.read(start, stop)
        if self._fingerprint is not None and self._rows_done is not None and not self._rows_done[start:stop].all():
            self._fingerprint[start:stop] = _times_probes(block)
            self._rows_done[start:stop] = True
        return block

    def whole(self) -> Array:
        result = np.empty(self.shape or (1,), np.float32)

        def fill(span: tuple[int, int]) -> None:
            result[slice(*span)] = self.rows(*span)

        for_each(fill, self.spans())
        return result.reshape(self.shape)

    def pick(self, indices: Sequence[int]) -> Array:
        if not all(0 <= index < self.shape[0] for index in indices):
            raise IndexError("index out of range in an embedding")
        if len(indices) > len(self.spans()) * 64 or not self.in_blocks:
            return self.whole()[indices]
        return np.concatenate([self.rows(index, index + 1) for index in indices])

    def equals(self, other: "Values") -> bool:
        spans = self.spans() if other.in_blocks else other.spans()
        return self.shape == other.shape and all(np.array_equal(self.rows(*span), other.rows(*span)) for span in spans)

    def watch(self) -> None:
        """Starts adding each row that is read to the fingerprint."""
        if self._fingerprint is None:
            self._fingerprint, self._rows_done = np.empty((*self.shape[:-1], _PROBES)), np.zeros(self.shape[0], bool)

    def fingerprint(self) -> Array:
        if len(self.shape) < 2:
            largest = np.finfo(np.float32).max  # a clipping bound may be infinite, and two such must compare as equal
            return np.asarray(self.whole().clip(-largest, largest), np.float64)
        self.watch()
        assert self._fingerprint is not None and self._rows_done is not None
        unread = [span for span in self.spans() if not self._rows_done[slice(*span)].all()]
        for_each(lambda span: self.rows(*span), unread)
        return self._fingerprint

    def copy(self) -> "Values":
        return replace(self, is_view=False)

    def take_values_of(self, other: "Values") -> None:
        self.read, self.in_blocks, self._fingerprint, self._rows_done = other.read, other.in_blocks, None, None

    def item(self, index: int) -> "Values":
        """Returns one expert of many. Small ones are read several at once, as a model asks for them in order."""
        together = max(1, _BLOCKS_FOR_EACH_CORE * core_count() * lazy.BLOCK_ELEMENTS // math.prod(self.shape[1:]))
        first = index - index % together
        group = range(first, min(first + together, self.shape[0]))

        def read(start: int, stop: int) -> Array:
            return np.asarray(_items_of(self, self.read, group)[index - first][start:stop])

        return Values(self.shape[1:], read, is_view=True, in_blocks=False)

    def with_first_axis(self) -> "Values":
        return Values((1, *self.shape), lambda start, stop: self.whole()[None])

    def with_rows(self, indices: Array, replacements: Array) -> Read:
        def read(start: int, stop: int) -> Array:
            block, inside = self.rows(start, stop).copy(), (indices >= start) & (indices < stop)
            block[indices[inside] - start] = replacements[inside]
            return block

        return read

    @staticmethod
    def joined(parts: Sequence["Values"]) -> Read:
        firsts = [0, *itertools.accumulate(part.shape[0] for part in parts)]

        def read(start: int, stop: int) -> Array:
            pieces = [
                part.rows(max(start, first) - first, min(stop, last) - first)
                for part, (first, last) in zip(parts, itertools.pairwise(firsts), strict=True)
                if max(start, first) < min(stop, last)
            ]
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

        return read


@lru_cache(maxsize=2)  # a layer's experts have two weights
def _items_of(values: Values, current_read: Read, indices: range) -> list[Array]:
    """`current_read` is only a part of the cache's key, since a weight can be given new values."""
    return list(on_every_core(lambda index: values.rows(index, index + 1)[0], indices))


def of_tensor(tensor: LazyTensor) -> Values:
    def read(start: int, stop: int) -> Array:
        return in_float32(tensor.read_rows(start, stop)).reshape(stop - start, *tensor.shape[1:])

    return Values(tensor.shape, read)
