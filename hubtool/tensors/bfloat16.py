"""Rounds an estimate to bfloat16, which is the upper half of a float32, just as the exact values would round."""

import numpy as np

from hubtool.tensors.dtypes import named
from hubtool.tensors.lazy import Array, Estimate

_TIE = 0x8000  # the lower half of a float32 that lies midway between two bfloat16 values
# A float32 value is less than 2**24 of its own steps. The margin covers the roundings in the test itself.
_MOST_STEPS_IN_A_VALUE = 1.02 * 2**24


def estimate_to_bfloat16(estimate: Estimate) -> Array:
    """Returns the exact values, rounded. Only those whose estimate is too near a tie to tell are computed.

    docs/reproducibility.md has the argument. The estimate's values are overwritten, which keeps the work in the cache.
    """
    values, bits = estimate.values, estimate.values.view(np.uint32)
    bits += _TIE  # now the upper half is the rounded value, and the lower half counts the steps from the tie
    result = np.right_shift(bits, 16, out=np.empty(bits.shape, np.uint16), casting="unsafe").view(named("bfloat16"))

    half_the_steps = bits.astype(np.int16)
    np.abs(half_the_steps, out=half_the_steps)
    half_the_steps >>= 1
    values *= half_the_steps
    is_settled = np.abs(values, out=values) > np.float32(_MOST_STEPS_IN_A_VALUE * estimate.error)

    unsettled = np.flatnonzero(~is_settled)
    result.put(unsettled, estimate.exact_at(unsettled).astype(result.dtype))
    return np.asarray(result)
