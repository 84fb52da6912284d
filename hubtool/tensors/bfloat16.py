"""Rounds float32 to bfloat16, which is its upper half, with integer operations. They are quicker than a cast."""

import math

import numpy as np

from hubtool.tensors.dtypes import FLOAT32, named
from hubtool.tensors.lazy import Array, Estimate

_TIE = 0x8000  # the lower half of a float32 that lies midway between two bfloat16 values
_MAGNITUDE, _INFINITY = 0x7FFF, 0x7F80  # of an upper half
_NEAR_A_TIE = 512  # in float32's steps, of which a value has 2**23 or more


def to_bfloat16(block: Array) -> Array:
    """Returns what ml_dtypes' cast of a float32 block does: the nearest value, and the even one at a tie."""
    if not block.size or np.isnan(block.max()):  # rounding up could turn a NaN into a number
        return block.astype(named("bfloat16"))
    upper, lower = _halves(block.view(np.uint32))
    lower |= upper & 1
    upper += lower > _TIE
    return np.asarray(upper.view(named("bfloat16")))


def estimate_to_bfloat16(estimate: Estimate) -> Array:
    """Returns the exact values, rounded. Only those whose estimate could round either way are computed."""
    result, doubtful = _rounded_where_clear(estimate)
    values = estimate.values.take(doubtful).astype(np.float64)
    margin = estimate.error + np.abs(values) * 2.0**-23
    lowest, highest = ((values + side).astype(FLOAT32).astype(result.dtype) for side in (-margin, margin))
    result.put(doubtful, lowest)
    unsettled = doubtful[lowest != highest]
    result.put(unsettled, estimate.exact_at(unsettled).astype(result.dtype))
    return result


def _rounded_where_clear(estimate: Estimate) -> tuple[Array, Array]:
    """Rounds the estimate, and returns the positions at which that may be wrong. Two quick tests clear the rest."""
    # Far from a tie, the addition carries into the upper half exactly when the value rounds up.
    upper, lower = _halves(estimate.values.view(np.uint32) + (_TIE + _NEAR_A_TIE))
    is_doubtful = lower <= 2 * _NEAR_A_TIE

    # A small value has such small steps that the error could span the distance to a tie.
    exponent = math.frexp(max(estimate.error / (_NEAR_A_TIE - 1), 2.0**-149))[1] + 23
    smallest_clear = min(((exponent + 127) << 7) + 1, _INFINITY)
    magnitudes = np.bitwise_and(upper, _MAGNITUDE, out=lower)
    magnitudes -= smallest_clear  # smaller ones wrap around, so that one comparison also finds infinity and NaN
    is_doubtful |= magnitudes >= _INFINITY - smallest_clear
    return upper.view(named("bfloat16")), np.flatnonzero(is_doubtful)


def _halves(bits: Array) -> tuple[Array, Array]:
    return np.right_shift(bits, 16, out=np.empty(bits.shape, np.uint16), casting="unsafe"), bits.astype(np.uint16)
