"""Operations on lazy tensors, and comparisons of two. Arithmetic is done in float64 and rounded once, to float32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hubtool.common.cores import cached_for_threads
from hubtool.common.errors import InputError
from hubtool.tensors.dtypes import FLOAT32, DType, is_half
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Shape, raw_bytes
from hubtool.tensors.rounding import round_without_bias


@dataclass(frozen=True)
class _Cast(Rows):
    tensor: LazyTensor
    dtype: DType
    name: str

    def read(self, start: int, stop: int) -> Array:
        dtype, block = self.dtype, self.tensor.read_rows(start, stop)
        result = rounded_rows(self.tensor, block, start, dtype)
        if dtype.itemsize <= block.itemsize and not all_finite(result):
            overflowed = np.isinf(result) & np.isfinite(block)
            if overflowed.any():
                raise InputError(
                    f"{self.name} holds {float(block[overflowed][0]):.6g}, which overflows {dtype.name}. "
                    "Use --dtype float32" + (", or bfloat16." if dtype.name == "float16" else ".")
                )
        return result


def rounded_rows(tensor: LazyTensor, block: Array, start: int, dtype: DType) -> Array:
    """Rounds the tensor's rows from `start`: without bias if an adapter changed them, and otherwise to nearest."""
    with np.errstate(over="ignore", invalid="ignore"):
        if tensor.rounding_key and is_half(dtype) and block.dtype != dtype:
            return round_without_bias(in_float32(block), dtype, tensor.rounding_key, start * tensor.width)
        return block.astype(dtype, copy=False)


def rounding_without_bias(tensor: LazyTensor, name: str) -> LazyTensor:
    """Marks a tensor that an adapter changed, so that any later rounding to 16 bits keeps the change."""
    return replace(tensor, rounding_key=name)


def cast(tensor: LazyTensor, dtype: DType, name: str) -> LazyTensor:
    """Rounds to `dtype`, and refuses a value that would become infinite."""
    return tensor if tensor.dtype == dtype else replace(tensor, dtype=dtype, origin=_Cast(tensor, dtype, name))


def largest_magnitude(block: Array) -> float:
    """Returns the largest absolute value, or NaN if any value is NaN."""
    if block.itemsize == 2:  # on the bits, because numpy has no fast path for 16-bit floats
        positive, negative = int(block.view(np.int16).max()), int(block.view(np.uint16).max()) & 0x7FFF
        return float(np.array(max(positive, negative), np.uint16).view(block.dtype).astype(FLOAT32))
    return float(np.maximum(block.max(), -block.min()))


def all_finite(block: Array) -> bool:
    return math.isfinite(largest_magnitude(block))


def in_float32(block: Array) -> Array:
    return block.astype(FLOAT32, copy=False)


@dataclass(frozen=True)
class _Scaled(Rows):
    tensor: LazyTensor
    factor: float

    def read(self, start: int, stop: int) -> Array:
        block = self.tensor.read_rows(start, stop)
        return np.asarray(np.multiply(block, self.factor, dtype=np.float64, out=np.empty(block.shape, FLOAT32)))


def scaled(tensor: LazyTensor, factor: float) -> LazyTensor:
    return replace(tensor, dtype=FLOAT32, origin=_Scaled(tensor, factor))


@dataclass(frozen=True)
class _Sum(Rows):
    tensor: LazyTensor
    addend: LazyTensor
    factor: float

    def read(self, start: int, stop: int) -> Array:
        first, second = (part.read_rows(start, stop).astype(np.float64) for part in (self.tensor, self.addend))
        return np.asarray(first + second * self.factor, FLOAT32)


def add_scaled(tensor: LazyTensor, addend: LazyTensor, factor: float) -> LazyTensor:
    """Adds `factor` times a tensor of the same shape."""
    return LazyTensor(tensor.shape, FLOAT32, _Sum(tensor, addend, factor), tensor.sources | addend.sources)


@dataclass(frozen=True)
class _Shifted(Rows):
    tensor: LazyTensor
    first: int

    def read(self, start: int, stop: int) -> Array:
        return self.tensor.read_rows(self.first + start, self.first + stop)


def slice_rows(tensor: LazyTensor, start: int, stop: int) -> LazyTensor:
    return replace(tensor, shape=(stop - start, *tensor.shape[1:]), origin=_Shifted(tensor, start))


@dataclass(frozen=True)
class _Joined(Rows):
    parts: tuple[LazyTensor, ...]
    dtype: DType

    def read(self, start: int, stop: int) -> Array:
        pieces, first = [], 0
        for part in self.parts:
            if max(start, first) < min(stop, first + part.rows):
                pieces.append(part.read_rows(max(start - first, 0), min(stop - first, part.rows)))
            first += part.rows
        return np.concatenate(pieces, dtype=self.dtype)


def joined_rows(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Returns the rows of each part in turn, in float32 if their types differ."""
    dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else FLOAT32
    shape, sources = (
        (sum(part.rows for part in parts), *parts[0].shape[1:]),
        frozenset().union(*(part.sources for part in parts)),
    )
    rounding_key = next((part.rounding_key for part in parts if part.rounding_key), None)
    return LazyTensor(shape, dtype, _Joined(tuple(parts), dtype), sources, rounding_key)


@dataclass(frozen=True, eq=False)
class _Item(Rows):
    tensor: LazyTensor
    index: int

    def read(self, start: int, stop: int) -> Array:
        return _read_item(self)[start:stop]


@cached_for_threads(per_file=2)  # an item can be read only whole, and is asked for block by block
def _read_item(item: _Item) -> Array:
    return item.tensor.read_rows(item.index, item.index + 1).reshape(item.tensor.shape[1], -1)


def item_of(tensor: LazyTensor, index: int) -> LazyTensor:
    """Returns `tensor[index]`, for a tensor of three or more axes."""
    return replace(tensor, shape=tensor.shape[1:], origin=_Item(tensor, index))


@dataclass(frozen=True, eq=False)
class _Rearranged(Rows):
    tensor: LazyTensor
    seen_as: Shape
    axes: Shape
    rows: int

    def read(self, start: int, stop: int) -> Array:
        return _read_rearranged(self)[start:stop]


@cached_for_threads(per_file=4)
def _read_rearranged(origin: _Rearranged) -> Array:
    moved = origin.tensor.whole().reshape(origin.seen_as).transpose(origin.axes)
    return np.ascontiguousarray(moved).reshape(origin.rows, -1)


def rearranged(tensor: LazyTensor, seen_as: Shape, axes: Shape, shape: Shape) -> LazyTensor:
    """Returns `tensor.reshape(seen_as).transpose(axes).reshape(shape)`. It is read whole, so it must be small."""
    return replace(tensor, shape=shape, origin=_Rearranged(tensor, seen_as, axes, shape[0]))


@dataclass(frozen=True)
class _Unflattened(Rows):
    matrix: LazyTensor
    rows_in_each: int

    def read(self, start: int, stop: int) -> Array:
        return self.matrix.read_rows(start * self.rows_in_each, stop * self.rows_in_each).reshape(stop - start, -1)


def unflattened(matrix: LazyTensor, shape: Shape) -> LazyTensor:
    """Returns `matrix.reshape(shape)`, for a shape that splits its rows among several dimensions."""
    return replace(matrix, shape=shape, origin=_Unflattened(matrix, matrix.rows // shape[0]))


def transposed(matrix: LazyTensor) -> LazyTensor:
    return rearranged(matrix, (matrix.rows, matrix.width), (1, 0), (matrix.width, matrix.rows))


@dataclass(frozen=True)
class _WithRows(Rows):
    tensor: LazyTensor
    indices: tuple[int, ...]
    values: LazyTensor

    def read(self, start: int, stop: int) -> Array:
        block, positions = self.tensor.read_rows(start, stop).astype(FLOAT32), np.array(self.indices)
        if (inside := (positions >= start) & (positions < stop)).any():
            block[positions[inside] - start] = self.values.whole()[inside]
        return block


def with_rows(tensor: LazyTensor, indices: Sequence[int], values: LazyTensor) -> LazyTensor:
    """Returns the tensor with each row `indices[i]` replaced by row `i` of `values`."""
    return LazyTensor(tensor.shape, FLOAT32, _WithRows(tensor, tuple(indices), values), tensor.sources | values.sources)


@dataclass(frozen=True)
class Distance:
    largest: float
    """The largest absolute difference; infinite where only one side is a number."""
    norm: float
    """The Euclidean norm of the difference."""
    relative: float
    """`norm` divided by the larger of the two tensors' norms."""


def distance(first: LazyTensor, second: LazyTensor) -> Distance:
    largest = gap_squares = first_squares = second_squares = 0.0
    with np.errstate(invalid="ignore", over="ignore"):
        for one, other in zip(first.blocks(), second.blocks(), strict=True):
            a, b = one.astype(np.float64).ravel(), other.astype(np.float64).ravel()
            gap = np.abs(a - b)
            if not np.isfinite(gap).all():
                agree = (a == b) | (np.isnan(a) & np.isnan(b))
                if not (agree | np.isfinite(gap)).all():
                    return Distance(math.inf, math.inf, math.inf)
                a, b, gap = (values[np.isfinite(gap)] for values in (a, b, gap))
            largest = max(largest, float(gap.max(initial=0)))
            gap_squares += float(gap @ gap)
            first_squares += float(a @ a)
            second_squares += float(b @ b)
    relative = math.sqrt(gap_squares / max(first_squares, second_squares)) if gap_squares else 0.0
    return Distance(largest, math.sqrt(gap_squares), relative)


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    if first.shape != second.shape:
        return False
    pairs = zip(first.blocks(), second.blocks(), strict=True)
    if first.dtype == second.dtype:
        return all(bytes(raw_bytes(a)) == bytes(raw_bytes(b)) for a, b in pairs)
    return all(np.array_equal(a.astype(np.float64), b.astype(np.float64), equal_nan=True) for a, b in pairs)
