"""A tensor as GGUF stores it: floats, or rows of quantized blocks."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import gguf
import numpy as np

from hubtool.formats.files import Dequantized
from hubtool.tensors.dtypes import FLOAT32, DType, named
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Shape
from hubtool.tensors.ops import cast, rounded_rows, unflattened

TensorType: TypeAlias = gguf.GGMLQuantizationType
BYTE: DType = np.dtype(np.uint8)
FLOATS = {TensorType.F32: "float32", TensorType.F16: "float16", TensorType.BF16: "bfloat16"}


@dataclass(frozen=True)
class StoredTensor:
    shape: Shape
    tensor_type: TensorType
    content: LazyTensor
    """The data in the file: floats as they are, and any other type as bytes. Experts' rows follow each other."""


def content_layout(shape: Shape, tensor_type: TensorType) -> tuple[Shape, DType]:
    rows = (math.prod(shape[:-1]), shape[-1]) if len(shape) > 2 else shape
    if tensor_type in FLOATS:
        return rows, named(FLOATS[tensor_type])
    return tuple(gguf.quant_shape_to_byte_shape(rows, tensor_type)), BYTE


def bits_per_weight(tensor_type: TensorType) -> float:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    return float(8 * block_bytes / block_size)


def fitting(shape: Shape, tensor_type: TensorType) -> TensorType:
    """Returns `tensor_type` if it fits, since quantized rows need whole blocks."""
    block_size, _ = gguf.GGML_QUANT_SIZES[tensor_type]
    return TensorType.F16 if shape[-1] % block_size else tensor_type


def encoded(floats: StoredTensor, tensor_type: TensorType, name: str) -> StoredTensor:
    """Encodes a tensor of floats, always by way of float32, because that is what verification runs."""
    exact = cast(floats.content, FLOAT32, name)
    shape, dtype = content_layout(floats.shape, tensor_type)
    if tensor_type in FLOATS:
        return StoredTensor(floats.shape, tensor_type, cast(exact, dtype, name))
    return StoredTensor(
        floats.shape, tensor_type, LazyTensor(shape, dtype, _Quantized(exact, tensor_type), exact.sources)
    )


def encoded_rows(tensor: LazyTensor, values: Array, start: int, tensor_type: TensorType) -> Array:
    """Returns the tensor's float32 rows from `start` as the file holds them."""
    if tensor_type in FLOATS:
        return rounded_rows(tensor, values, start, named(FLOATS[tensor_type]))
    # As one long row, since the library works through a matrix 16 rows at a time, holding the interpreter's lock.
    return np.reshape(gguf.quantize(values.reshape(1, -1), tensor_type), (len(values), -1))


def decoded(stored: StoredTensor, name: str) -> LazyTensor:
    """Returns a stored tensor's values in float32."""
    if stored.tensor_type in FLOATS:
        return cast(stored.content, FLOAT32, name)
    return LazyTensor(
        content_layout(stored.shape, TensorType.F32)[0], FLOAT32, _Dequantized(stored.content, stored.tensor_type)
    )


def values_of(stored: StoredTensor) -> LazyTensor:
    """Returns a stored tensor in its own shape, with floats in their own type."""
    if stored.tensor_type in FLOATS:
        return unflattened(stored.content, stored.shape)
    origin = unflattened(decoded(stored, ""), stored.shape).origin
    return Dequantized(
        stored.shape, FLOAT32, origin, quant_type=stored.tensor_type.name, stored_bytes=stored.content.nbytes
    )


@dataclass(frozen=True)
class _Quantized(Rows):
    tensor: LazyTensor
    tensor_type: TensorType

    def read(self, start: int, stop: int) -> Array:
        return encoded_rows(self.tensor, self.tensor.read_rows(start, stop), start, self.tensor_type)


@dataclass(frozen=True)
class _Dequantized(Rows):
    content: LazyTensor
    tensor_type: TensorType

    def read(self, start: int, stop: int) -> Array:
        blocks = self.content.read_rows(start, stop).reshape(1, -1)
        return np.reshape(gguf.dequantize(blocks, self.tensor_type), (stop - start, -1))
