"""The values of matrices that are stored as 8-bit or 4-bit floats, with a scale for each block: FP8 and MXFP4."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from hubtool.tensors.dtypes import FLOAT32, DType
from hubtool.tensors.lazy import Array, LazyTensor, Rows
from hubtool.tensors.ops import in_float32

MXFP4_BLOCK = 32
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], FLOAT32)
_EXPONENT_BIAS = 127

Dequantize = Callable[[Array, Array], Array]
"""Takes the codes of one matrix, in whole blocks, and their scales. Returns the values in float32."""


@dataclass(frozen=True, eq=False)
class StoredFp8:
    """A matrix of 8-bit floats, or one for each expert."""

    codes: LazyTensor
    scales: LazyTensor
    block: tuple[int, int]
    """The height and width of the values that share a scale."""

    def values(self, dtype: DType, dequantize: Dequantize | None = None) -> LazyTensor:
        origin = _FromFp8(self, dequantize or _times_scales, dtype)
        return LazyTensor(self.codes.shape, dtype, origin, self.codes.sources | self.scales.sources)


@dataclass(frozen=True, eq=False)
class _FromFp8(Rows):
    stored: StoredFp8
    dequantize: Dequantize
    dtype: DType

    def read(self, start: int, stop: int) -> Array:
        codes, scales = self.stored.codes, self.stored.scales
        if len(codes.shape) == 3:
            matrices = codes.read_rows(start, stop).reshape(-1, *codes.shape[1:])
            experts = map(self._values_of, matrices, scales.read_rows(start, stop))
            return np.stack([values.reshape(-1) for values in experts])
        height = self.stored.block[0]
        if scales.size == 1:
            return self._values_of(codes.read_rows(start, stop), scales.whole().repeat(stop - start))
        first, last = start // height, -(-stop // height)
        rows = codes.read_rows(first * height, min(last * height, codes.rows))
        return self._values_of(rows, scales.read_rows(first, last))[start - first * height : stop - first * height]

    def _values_of(self, codes: Array, scales: Array) -> Array:
        (rows, columns), (height, width) = codes.shape, self.stored.block
        if rows % height or columns % width:  # the last blocks are cut short
            codes = np.pad(codes.view(np.uint8), ((0, -rows % height), (0, -columns % width))).view(codes.dtype)
        grid = in_float32(scales).reshape(len(codes) // height, -1)
        return np.ascontiguousarray(self.dequantize(codes, grid)[:rows, :columns], self.dtype)


def _times_scales(codes: Array, scales: Array) -> Array:
    rows, columns = scales.shape
    blocks = _levels_of(codes.dtype).take(codes.view(np.uint8)).reshape(rows, len(codes) // rows, columns, -1)
    blocks *= scales[:, None, :, None]
    return blocks.reshape(codes.shape)


@cache
def _levels_of(dtype: DType) -> Array:
    """Returns the value of each byte. Looking it up is several times quicker than numpy's cast."""
    return np.arange(256, dtype=np.uint8).view(dtype).astype(FLOAT32)


@dataclass(frozen=True, eq=False)
class StoredMxfp4:
    """The experts of gpt-oss: codes as [expert, out, block, 16 bytes], and a power of two for each block."""

    codes: LazyTensor
    scales: LazyTensor

    def values(self, dtype: DType, dequantize: Dequantize | None = None) -> LazyTensor:
        experts, outputs, blocks = self.scales.shape
        origin = _FromMxfp4(self, dequantize or _unpacked, dtype)
        sources = self.codes.sources | self.scales.sources
        return LazyTensor((experts, blocks * MXFP4_BLOCK, outputs), dtype, origin, sources)


@dataclass(frozen=True, eq=False)
class _FromMxfp4(Rows):
    stored: StoredMxfp4
    dequantize: Dequantize
    dtype: DType

    def read(self, start: int, stop: int) -> Array:
        codes, scales = (
            part.read_rows(start, stop).reshape(-1, *part.shape[1:]) for part in (self.stored.codes, self.stored.scales)
        )
        return np.stack([values.astype(self.dtype).reshape(-1) for values in map(self.dequantize, codes, scales)])


def _unpacked(codes: Array, scales: Array) -> Array:
    """Returns one expert's matrix as the model holds it, [in, out]. A byte's low half comes first."""
    byte = np.arange(256)
    pairs = _E2M1[np.stack([byte & 15, byte >> 4], axis=1)]
    values = pairs.take(codes, axis=0).reshape(*scales.shape, MXFP4_BLOCK)
    np.ldexp(values, scales[..., None].astype(np.int32) - _EXPONENT_BIAS, out=values)
    return values.reshape(len(codes), -1).T
