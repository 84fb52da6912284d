"""The values that bitsandbytes computes with, as lazy tensors. Only IEEE operations are used, so every CPU agrees."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from hubtool.common.cores import cached_for_threads
from hubtool.tensors.dtypes import FLOAT32, DType
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Shape, Tensors, spans_of
from hubtool.tensors.ops import in_float32

BLOCK_SIZE, SCALES_BLOCK_SIZE = 64, 256
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4_TIMES_12 = (0, 0.0625, 2, 3, 4, 6, 8, 12)
_LEVELS = {
    "nf4": np.array(_NF4, FLOAT32),
    "fp4": np.array(sorted({*_FP4_TIMES_12, *(-level for level in _FP4_TIMES_12)}), FLOAT32) / np.float32(12),
}
_INT8_STEP = np.float32(1 / 127)
_SMALLEST_SCALE = np.float32(1e-38)


@dataclass(frozen=True, eq=False)
class Stored4Bit:
    """A matrix as bitsandbytes saves it: two codes to a byte, and a scale for each block of values."""

    shape: Shape
    dtype: DType
    """The type that it was loaded as, to which its values are rounded."""
    block_size: int
    packed: LazyTensor
    parts: Tensors
    """The tensors beside it, by the end of their names, such as `absmax`."""
    state: Mapping[str, Any]

    def codes(self, first: int, last: int) -> Array:
        """Returns the bytes of blocks `first` to `last`, with zeros after the end of the matrix."""
        start, stop = (block * self.block_size // 2 for block in (first, last))
        row_bytes = self.packed.width * self.packed.dtype.itemsize  # FSDP stores the bytes as floats
        rows = self.packed.read_rows(start // row_bytes, min(-(-stop // row_bytes), self.packed.rows))
        found = np.ascontiguousarray(rows).reshape(-1).view(np.uint8)[start % row_bytes :][: stop - start]
        return np.pad(found, (0, stop - start - found.size))


@dataclass(frozen=True, eq=False)
class Stored8Bit:
    """A matrix as bitsandbytes saves it: a signed byte for each value, and a scale for each row."""

    codes: LazyTensor
    scales: LazyTensor


@dataclass(frozen=True, eq=False)
class ToQuantize:
    """A full-precision matrix, and how training quantized it on loading."""

    tensor: LazyTensor
    kind: str
    """nf4, fp4 or int8."""
    is_double: bool
    """Whether the scales were quantized too."""
    dtype: DType
    block_size: int = BLOCK_SIZE

    def blocks(self, first: int, last: int) -> Array:
        """Returns blocks `first` to `last`, one to a row, with zeros after the end of the matrix."""
        start, stop, width = first * self.block_size, last * self.block_size, self.tensor.width
        rows = self.tensor.read_rows(start // width, min(-(-stop // width), self.tensor.rows))
        found = in_float32(rows.astype(self.dtype, copy=False)).reshape(-1)
        found = found[start % width :][: stop - start]
        if missing := stop - start - found.size:
            found = np.pad(found, (0, missing))
        return found.reshape(-1, self.block_size)

    def block_spans(self) -> list[tuple[int, int]]:
        return spans_of(-(-self.tensor.size // self.block_size), self.block_size)


Quantized = Stored4Bit | Stored8Bit | ToQuantize
Dequantize = Callable[[Any, int, int], Array]
"""Takes a quantized matrix and a span of its blocks, and returns their values. At 8 bits, a block is a row."""


@dataclass(frozen=True, eq=False)
class _Dequantized(Rows):
    weight: Quantized
    dequantize: Dequantize
    block_size: int
    width: int
    dtype: DType

    def read(self, start: int, stop: int) -> Array:
        first, last = start * self.width // self.block_size, -(-stop * self.width // self.block_size)
        values = self.dequantize(self.weight, first, last).reshape(-1)[start * self.width - first * self.block_size :]
        return values[: (stop - start) * self.width].astype(self.dtype, copy=False).reshape(stop - start, self.width)


def dequantized(weight: Quantized, dequantize: Dequantize | None = None) -> LazyTensor:
    """Returns the weight's values, by this module's arithmetic or by `dequantize`."""
    own: Dequantize
    parts: Sequence[LazyTensor]
    match weight:
        case Stored4Bit():
            shape, dtype, block_size, own = weight.shape, weight.dtype, weight.block_size, _stored_4_bit
            parts = [weight.packed, *weight.parts.values()]
        case Stored8Bit():
            shape, dtype, block_size, own = weight.codes.shape, FLOAT32, weight.codes.width, _stored_8_bit
            parts = [weight.codes, weight.scales]
        case ToQuantize(kind="int8"):
            shape, dtype, block_size, own = weight.tensor.shape, FLOAT32, weight.tensor.width, _through_8_bits
            parts = [weight.tensor]
        case ToQuantize():
            shape, dtype, block_size, own = weight.tensor.shape, weight.dtype, weight.block_size, _through_4_bits
            parts = [weight.tensor]
    origin = _Dequantized(weight, dequantize or own, block_size, math.prod(shape[1:]), dtype)
    return LazyTensor(shape, dtype, origin, frozenset().union(*(part.sources for part in parts)))


def _stored_4_bit(weight: Stored4Bit, first: int, last: int) -> Array:
    pairs, scales = _levels_and_scales(weight)
    return np.asarray(
        pairs.take(weight.codes(first, last), axis=0).reshape(last - first, -1) * scales[first:last, None]
    )


@cached_for_threads(per_file=2)
def _levels_and_scales(weight: Stored4Bit) -> tuple[Array, Array]:
    """Returns the two levels that each byte stands for, and each block's scale."""
    parts = {name: part.whole() for name, part in weight.parts.items()}
    scales, byte = parts["absmax"], np.arange(256)
    if "nested_absmax" in parts:
        outer = parts["nested_absmax"].repeat(weight.state["nested_blocksize"])[: scales.size]
        scales = parts["nested_quant_map"][scales] * outer + np.float32(weight.state["nested_offset"])
    return parts["quant_map"].astype(FLOAT32)[np.stack([byte >> 4, byte & 15], axis=1)], scales.astype(FLOAT32)


def _stored_8_bit(weight: Stored8Bit, first: int, last: int) -> Array:
    return np.asarray(
        weight.codes.read_rows(first, last) * in_float32(weight.scales.read_rows(first, last)) * _INT8_STEP
    )


def _through_8_bits(weight: ToQuantize, first: int, last: int) -> Array:
    rows = weight.tensor.read_rows(first, last).astype(np.float16).astype(FLOAT32)
    scales = np.abs(rows).max(axis=1, keepdims=True)
    # torch divides a number by a tensor by taking the reciprocal first.
    codes = np.rint(rows * (1 / np.where(scales > 0, scales, 1) * 127))
    return np.asarray(codes * scales * _INT8_STEP + 0.0)


def _through_4_bits(weight: ToQuantize, first: int, last: int) -> Array:
    blocks, levels = weight.blocks(first, last), _LEVELS[weight.kind]
    scales = np.abs(blocks).max(axis=1)
    scaled = blocks * (1 / np.maximum(scales, _SMALLEST_SCALE))[:, None]
    codes = np.zeros(blocks.shape, np.uint8)
    for bound in (levels[:-1] + levels[1:]) / 2:  # with so few bounds, counting is far quicker than searching
        codes += (scaled > bound).view(np.uint8)
    if weight.is_double:
        scales = _scales_after_quantizing(weight)[first:last]
    return np.asarray(levels.take(codes) * scales[:, None])


@cached_for_threads(per_file=2)
def _scales_after_quantizing(weight: ToQuantize) -> Array:
    return double_quantized(np.concatenate([np.abs(weight.blocks(*span)).max(axis=1) for span in weight.block_spans()]))


def double_quantized(scales: Array) -> Array:
    """Returns the scales after they are centred and quantized to 8 bits, each to its nearest level."""
    offset, levels = np.float32(math.fsum(scales.tolist()) / scales.size), _scale_levels()
    blocks = np.pad(scales - offset, (0, -scales.size % SCALES_BLOCK_SIZE)).reshape(-1, SCALES_BLOCK_SIZE)
    outer = np.abs(blocks).max(axis=1, keepdims=True)
    codes = np.searchsorted((levels[:-1] + levels[1:]) / 2, blocks * (1 / np.maximum(outer, _SMALLEST_SCALE)))
    return np.asarray((levels[codes] * outer).reshape(-1)[: scales.size] + offset)


@cache
def _scale_levels() -> Array:
    """Returns bitsandbytes' dynamic 8-bit type: seven decades, each cut into twice as many parts as the last."""
    positive = [
        (0.1 + 0.9 * (part + 0.5) / 2**decade) / 10 ** (6 - decade) for decade in range(7) for part in range(2**decade)
    ]
    return np.array(sorted([0, 1, *positive, *(-level for level in positive)]), FLOAT32)
