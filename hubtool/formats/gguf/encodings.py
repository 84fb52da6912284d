"""A tensor as GGUF stores it: floats, or rows of quantized blocks."""

from dataclasses import dataclass
from typing import TypeAlias

import gguf
import numpy as np

from hubtool.tensors.dtypes import FLOAT32, DType, named
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Shape
from hubtool.tensors.ops import cast

Encoding: TypeAlias = gguf.GGMLQuantizationType
BYTE: DType = np.dtype(np.uint8)
FLOATS = {Encoding.F32: "float32", Encoding.F16: "float16", Encoding.BF16: "bfloat16"}


@dataclass(frozen=True)
class Stored:
    shape: Shape
    encoding: Encoding
    content: LazyTensor
    """The data in the file: floats as they are, and any other encoding as rows of bytes."""


def content_layout(shape: Shape, encoding: Encoding) -> tuple[Shape, DType]:
    if encoding in FLOATS:
        return shape, named(FLOATS[encoding])
    return tuple(gguf.quant_shape_to_byte_shape(shape, encoding)), BYTE


def bits_per_weight(encoding: Encoding) -> float:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[encoding]
    return float(8 * block_bytes / block_size)


def fitting(shape: Shape, encoding: Encoding) -> Encoding:
    """Returns `encoding` if it fits: llama.cpp needs float32 vectors, and quantized rows need whole blocks."""
    if len(shape) == 1:
        return Encoding.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[encoding]
    return Encoding.F16 if shape[-1] % block_size else encoding


def encoded(tensor: LazyTensor, encoding: Encoding, name: str) -> Stored:
    """Encodes a tensor, always by way of float32, because the gate runs the float32 file."""
    exact = cast(tensor, FLOAT32, name)
    shape, dtype = content_layout(tensor.shape, encoding)
    if encoding in FLOATS:
        return Stored(tensor.shape, encoding, cast(exact, dtype, name))
    return Stored(tensor.shape, encoding, LazyTensor(shape, dtype, _Quantized(exact, encoding), tensor.sources))


def decoded(stored: Stored, name: str) -> LazyTensor:
    """Returns a stored tensor's values in float32."""
    if stored.encoding in FLOATS:
        return cast(stored.content, FLOAT32, name)
    return LazyTensor(stored.shape, FLOAT32, _Dequantized(stored.content, stored.encoding))


@dataclass(frozen=True)
class _Quantized(Rows):
    tensor: LazyTensor
    encoding: Encoding

    def read(self, start: int, stop: int) -> Array:
        # As one long row, since the library works through a matrix 16 rows at a time, holding the interpreter's lock.
        values = self.tensor.read_rows(start, stop).reshape(1, -1)
        return np.reshape(gguf.quantize(values, self.encoding), (stop - start, -1))


@dataclass(frozen=True)
class _Dequantized(Rows):
    content: LazyTensor
    encoding: Encoding

    def read(self, start: int, stop: int) -> Array:
        blocks = self.content.read_rows(start, stop).reshape(1, -1)
        return np.reshape(gguf.dequantize(blocks, self.encoding), (stop - start, -1))
