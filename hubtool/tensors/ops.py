"""Operations on lazy tensors. Arithmetic is done in float64 and rounded once, to float32."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hubtool.runtime.errors import InputError
from hubtool.tensors.dtypes import FLOAT32, DType
from hubtool.tensors.lazy import Array, LazyTensor


def cast(tensor: LazyTensor, dtype: DType, name: str) -> LazyTensor:
    """Rounds to `dtype`, and refuses a value that would become infinite."""
    if tensor.dtype == dtype:
        return tensor

    def read_rows(start: int, stop: int) -> Array:
        block = tensor.read_rows(start, stop)
        with np.errstate(over="ignore", invalid="ignore"):
            result = block.astype(dtype)
            if dtype.itemsize <= block.itemsize and not all_finite(result):
                overflowed = np.isinf(result) & np.isfinite(block)
                if overflowed.any():
                    raise InputError(
                        f"{name} holds {float(block[overflowed][0]):.6g}, which overflows {dtype.name}. "
                        "Use --dtype float32" + (", or bfloat16." if dtype.name == "float16" else ".")
                    )
        return result

    return replace(tensor, dtype=dtype, read_rows=read_rows)


def all_finite(block: Array) -> bool:
    if block.itemsize == 2:  # on the bits, because numpy has no fast path for 16-bit floats
        infinity = np.array(np.inf, block.dtype).view(np.uint16)
        return bool((block.view(np.uint16) & 0x7FFF).max() < infinity)
    return bool(np.isfinite(block).all())


def scaled(tensor: LazyTensor, factor: float) -> LazyTensor:
    def read_rows(start: int, stop: int) -> Array:
        return (tensor.read_rows(start, stop).astype(np.float64) * factor).astype(FLOAT32)

    return replace(tensor, dtype=FLOAT32, read_rows=read_rows)


def plus(tensor: LazyTensor, addend: Array) -> LazyTensor:
    """Adds an array of the same shape."""
    matrix = addend.reshape(tensor.rows, tensor.width)

    def read_rows(start: int, stop: int) -> Array:
        return np.asarray(tensor.read_rows(start, stop).astype(np.float64) + matrix[start:stop], FLOAT32)

    return replace(tensor, dtype=FLOAT32, read_rows=read_rows)


def first_rows(tensor: LazyTensor, count: int) -> LazyTensor:
    return replace(tensor, shape=(count, *tensor.shape[1:]))


def with_rows(tensor: LazyTensor, indices: Sequence[int], values: LazyTensor) -> LazyTensor:
    """Row `indices[i]` becomes row `i` of `values`."""
    positions, rows = np.array(indices), values.whole()

    def read_rows(start: int, stop: int) -> Array:
        block = tensor.read_rows(start, stop).astype(FLOAT32)
        inside = (positions >= start) & (positions < stop)
        block[positions[inside] - start] = rows[inside]
        return block

    return LazyTensor(tensor.shape, FLOAT32, read_rows, tensor.sources | values.sources)
