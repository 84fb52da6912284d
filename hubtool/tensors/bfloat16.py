"""Rounds an estimate to bfloat16, which is the upper half of a float32, just as the exact values would round."""

import numpy as np

from hubtool.tensors.dtypes import FLOAT32, named
from hubtool.tensors.lazy import Array, Estimate

_TIE = 0x8000  # the lower half of a float32 that lies midway between two bfloat16 values
_UPPER_HALF = 0xFFFF0000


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
    rounded = np.add(bits, _TIE + 1, out=ties)
    is_settled &= rounded.astype(np.uint16) > 2
    rounded >>= 16

    result, unsettled = rounded.astype(np.uint16).view(named("bfloat16")), np.flatnonzero(~is_settled)
    result.put(unsettled, estimate.exact_at(unsettled).astype(result.dtype))
    return np.asarray(result)
