"""A tensor as GGUF stores it: floats, or rows of quantized blocks."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import gguf
import numpy as np

from hubtool.formats.gguf.sizes import stays_float32
from hubtool.tensors.dtypes import FLOAT32, DType, named
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Shape
from hubtool.tensors.ops import cast, rounded_rows

Encoding: TypeAlias = gguf.GGMLQuantizationType
BYTE: DType = np.dtype(np.uint8)
FLOATS = {Encoding.F32: "float32", Encoding.F16: "float16", Encoding.BF16: "bfloat16"}


@dataclass(frozen=True)
class Stored:
    shape: Shape
    encoding: Encoding
    content: LazyTensor
    """The data in the file: floats as they are, and any other encoding as bytes. Experts' rows follow each other."""


def content_layout(shape: Shape, encoding: Encoding) -> tuple[Shape, DType]:
    rows = (math.prod(shape[:-1]), shape[-1]) if len(shape) > 2 else shape
    if encoding in FLOATS:
        return rows, named(FLOATS[encoding])
    return tuple(gguf.quant_shape_to_byte_shape(rows, encoding)), BYTE


def bits_per_weight(encoding: Encoding) -> float:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[encoding]
    return float(8 * block_bytes / block_size)


def fitting(name: str, shape: Shape, encoding: Encoding) -> Encoding:
    """Returns `encoding` if it fits: vectors and routers need float32, and quantized rows need whole blocks."""
    if stays_float32(name, shape):
        return Encoding.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[encoding]
    return Encoding.F16 if shape[-1] % block_size else encoding


def encoded(floats: Stored, encoding: Encoding, name: str) -> Stored:
    """Encodes a tensor of floats, always by way of float32, because that is what the gate runs."""
    exact = cast(floats.content, FLOAT32, name)
    shape, dtype = content_layout(floats.shape, encoding)
    if encoding in FLOATS:
        return Stored(floats.shape, encoding, cast(exact, dtype, name))
    return Stored(floats.shape, encoding, LazyTensor(shape, dtype, _Quantized(exact, encoding), exact.sources))


def encoded_rows(tensor: LazyTensor, values: Array, start: int, encoding: Encoding) -> Array:
    """Returns the tensor's float32 rows from `start` as the file holds them."""
    if encoding in FLOATS:
        return rounded_rows(tensor, values, start, named(FLOATS[encoding]))
    # As one long row, since the library works through a matrix 16 rows at a time, holding the interpreter's lock.
    return np.reshape(gguf.quantize(values.reshape(1, -1), encoding), (len(values), -1))


def decoded(stored: Stored, name: str) -> LazyTensor:
    """Returns a stored tensor's values in float32."""
    if stored.encoding in FLOATS:
        return cast(stored.content, FLOAT32, name)
    return LazyTensor(
        content_layout(stored.shape, Encoding.F32)[0], FLOAT32, _Dequantized(stored.content, stored.encoding)
    )


@dataclass(frozen=True)
class _Quantized(Rows):
    tensor: LazyTensor
    encoding: Encoding

    def read(self, start: int, stop: int) -> Array:
        return encoded_rows(self.tensor, self.tensor.read_rows(start, stop), start, self.encoding)


@dataclass(frozen=True)
class _Dequantized(Rows):
    content: LazyTensor
    encoding: Encoding

    def read(self, start: int, stop: int) -> Array:
        blocks = self.content.read_rows(start, stop).reshape(1, -1)
        return np.reshape(gguf.dequantize(blocks, self.encoding), (stop - start, -1))
