"""Rounds float32 values to 16 bits without bias, which is also called stochastic rounding.

A 16-bit base model lies exactly on its type's grid, so rounding a merge to the nearest value undoes every change that
is smaller than half a step. Here a value rounds up with a probability equal to its distance from the value below, so
small changes survive on average. The noise depends only on the tensor's name and the value's position in it.
"""

import hashlib
from functools import cache

import numpy as np

from hubtool.tensors.dtypes import DType, is_bfloat16
from hubtool.tensors.lazy import Array

# The noise repeats after this many values. It is a prime, so the repeats do not line up with a matrix's rows.
_NOISE_PERIOD = 65_537
_NOISE_BITS = 16
_BITS_DROPPED_BY_FLOAT16 = 13
_SMALLEST_NORMAL_FLOAT16 = np.float32(2.0**-14)


def round_without_bias(values: Array, dtype: DType, tensor_name: str, first_position: int) -> Array:
    """Rounds a float32 block whose first value is at `first_position` of the flattened tensor."""
    name_hash = int.from_bytes(hashlib.sha256(tensor_name.encode()).digest()[:8], "little")
    offset = (name_hash + first_position) % _NOISE_PERIOD
    noise = _noise_table()[offset : offset + _NOISE_PERIOD]
    round_part = _to_bfloat16 if is_bfloat16(dtype) else _to_float16

    flat, rounded = values.reshape(-1), np.empty(values.size, dtype)
    for start in range(0, flat.size, _NOISE_PERIOD):
        part, rounded_part = flat[start : start + _NOISE_PERIOD], rounded[start : start + _NOISE_PERIOD]
        round_part(part, noise[: part.size], rounded_part)
        if np.isnan(part.max()):  # adding noise to the bits of a NaN can turn it into a number
            rounded_part[np.isnan(part)] = np.nan
    return rounded.reshape(values.shape)


@cache
def _noise_table() -> Array:
    """Returns two periods of noise. A period holds each 16-bit number once, so it has no bias of its own."""
    sort_keys = np.frombuffer(hashlib.shake_128(b"hubtool rounding noise").digest(8 * _NOISE_PERIOD), "<u8")
    numbers = np.append(np.arange(2**_NOISE_BITS), 2 ** (_NOISE_BITS - 1)).astype(np.uint32)
    return np.tile(numbers[np.argsort(sort_keys, kind="stable")], 2)


def _to_bfloat16(values: Array, noise: Array, out: Array) -> None:
    """bfloat16 is the upper half of a float32, so the noise is added to the lower half, which is then cut off."""
    bits = values.view(np.uint32) + noise
    bits >>= _NOISE_BITS
    out.view(np.uint16)[:] = bits


def _to_float16(values: Array, noise: Array, out: Array) -> None:
    magnitudes = np.abs(values)
    # Subnormal values have the same step as the smallest normal ones, so they are moved among those to be rounded.
    shift = (magnitudes < _SMALLEST_NORMAL_FLOAT16) * _SMALLEST_NORMAL_FLOAT16
    magnitudes += shift
    bits = magnitudes.view(np.uint32)
    bits += noise >> (_NOISE_BITS - _BITS_DROPPED_BY_FLOAT16)
    bits >>= _BITS_DROPPED_BY_FLOAT16
    bits <<= _BITS_DROPPED_BY_FLOAT16
    magnitudes -= shift
    out[:] = np.copysign(magnitudes, values)
