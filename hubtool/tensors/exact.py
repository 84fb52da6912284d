"""Sums and products that give the same bits on every CPU, BLAS and thread count.

docs/reference/reproducibility.md has the argument and the error bound.
"""

import numpy as np

from hubtool.tensors.lazy import Array

# Rows of the left factor become integer vectors no longer than 2**26, and columns of the right no longer than 2**27.
# By Cauchy-Schwarz no partial sum of a dot product can then pass 2**53, so float64 holds each one exactly.
_LEFT_BITS, _RIGHT_BITS = 26, 27
_ROOM_FOR_ROUNDING = 1 + 2**-10


def sum_of_squares(matrix: Array, axis: int, carried: Array | None = None) -> Array:
    """Sums squares along `axis` strictly in order, from `carried`, so the result does not depend on block sizes."""
    terms = np.moveaxis(np.square(matrix, dtype=np.float64), axis, 0)
    if carried is not None:
        terms[0] += carried
    if len(terms) > terms[0].size:
        return np.array(np.add.accumulate(terms, out=terms)[-1])
    total = terms[0].copy()
    for term in terms[1:]:  # for many short sums, this is several times quicker
        total += term
    return np.asarray(total)


def snap_factors(left: Array, right: Array) -> tuple[Array, Array]:
    """Returns nearby float64 factors whose matrix product has no rounding error, in any order of summation."""
    left, right = np.asfortranarray(left), np.ascontiguousarray(right)  # so that each rank's values lie together
    left_peaks, right_peaks = np.abs(left).max(axis=0), np.abs(right).max(axis=1)
    # A rank whose two halves differ much in size would lose digits on the small side, so even them out, exactly.
    shift = (np.frexp(right_peaks)[1] - np.frexp(left_peaks)[1]) // 2
    mask = ((left_peaks != 0) & (right_peaks != 0)).astype(np.float64)  # zero for a rank that adds nothing
    left, right = left * np.ldexp(mask, shift), right * np.ldexp(mask, -shift)[:, None]
    return _snap(left, 1, _LEFT_BITS), _snap(right, 0, _RIGHT_BITS)


def _snap(matrix: Array, axis: int, bits: int) -> Array:
    """Rounds each vector along `axis`, in place, to integers times a power of two, of norm at most 2**bits."""
    exponents = np.frexp(np.sqrt(sum_of_squares(matrix, axis)) * _ROOM_FOR_ROUNDING)[1]
    grid = np.expand_dims(np.ldexp(1.0, exponents - bits), axis)
    matrix /= grid
    np.rint(matrix, out=matrix)
    matrix *= grid
    return matrix
