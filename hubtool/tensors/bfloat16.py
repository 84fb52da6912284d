"""Rounds float32 to bfloat16, which is its upper half, with integer operations. They are quicker than a cast."""

import numpy as np

from hubtool.tensors.dtypes import FLOAT32, named
from hubtool.tensors.lazy import Array, Estimate

_TIE = 0x8000  # the lower half of a float32 that lies midway between two bfloat16 values
_UPPER_HALF = 0xFFFF0000


def to_bfloat16(block: Array) -> Array:
    """Returns what ml_dtypes' cast of a float32 block does: the nearest value, and the even one at a tie."""
    if not block.size or np.isnan(block.max()):  # rounding up could turn a NaN into a number
        return block.astype(named("bfloat16"))
    upper, lower = _halves(block.view(np.uint32))
    lower |= upper & 1
    upper += lower > _TIE
    return np.asarray(upper.view(named("bfloat16")))


def estimate_to_bfloat16(estimate: Estimate) -> Array:
    """Returns the exact values, rounded. Only those whose estimate is too near a tie to tell are computed.

    docs/reproducibility.md has the argument.
    """
    bits = estimate.values.view(np.uint32)
    ties = bits & _UPPER_HALF
    ties |= _TIE
    distance = ties.view(FLOAT32)
    distance -= estimate.values
    is_settled = np.abs(distance, out=distance) > np.float32(3 * estimate.error)

    # This addition carries if the value rounds up. It leaves 0, 1 or 2 below if it is at most one step from the tie.
    upper, lower = _halves(np.add(bits, _TIE + 1, out=ties))
    is_settled &= lower > 2

    result, unsettled = upper.view(named("bfloat16")), np.flatnonzero(~is_settled)
    result.put(unsettled, estimate.exact_at(unsettled).astype(result.dtype))
    return np.asarray(result)


def _halves(bits: Array) -> tuple[Array, Array]:
    return np.right_shift(bits, 16, out=np.empty(bits.shape, np.uint16), casting="unsafe"), bits.astype(np.uint16)
