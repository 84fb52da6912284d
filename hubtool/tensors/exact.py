"""Sums and products that give the same bits on every CPU, BLAS and thread count.

docs/reproducibility.md has the argument and the error bound.
"""

import numpy as np

from hubtool.tensors.lazy import Array

# Rows of the left factor become integer vectors no longer than 2**26, and columns of the right no longer than 2**27.
# By Cauchy-Schwarz no partial sum of a dot product can then pass 2**53, so float64 holds each one exactly.
_LEFT_BITS, _RIGHT_BITS = 26, 27
_ROOM_FOR_ROUNDING = 1 + 2**-10


def sum_of_squares(matrix: Array, axis: int, carried: Array | None = None) -> Array:
    """Added strictly in order, after `carried`, so that the result does not depend on how rows come in blocks."""
    squares = np.square(matrix, dtype=np.float64)
    if carried is not None:
        np.moveaxis(squares, axis, 0)[0] += carried
    return np.asarray(np.add.accumulate(squares, axis=axis, out=squares).take(-1, axis=axis))


def snap_factors(left: Array, right: Array) -> tuple[Array, Array]:
    """Nearby float64 factors whose matrix product has no rounding error, in any order of summation."""
    left_peaks, right_peaks = np.abs(left).max(axis=0), np.abs(right).max(axis=1)
    # A rank whose two halves differ much in size would lose digits on the small side, so even them out, exactly.
    shift = (np.frexp(right_peaks)[1] - np.frexp(left_peaks)[1]) // 2
    alive = (left_peaks != 0) & (right_peaks != 0)
    left, right = left * np.ldexp(alive * 1.0, shift), right * np.ldexp(alive * 1.0, -shift)[:, None]
    return _snap(left, 1, _LEFT_BITS), _snap(right, 0, _RIGHT_BITS)


def _snap(matrix: Array, axis: int, bits: int) -> Array:
    """In place."""
    exponents = np.frexp(np.sqrt(sum_of_squares(matrix, axis)) * _ROOM_FOR_ROUNDING)[1]
    grid = np.expand_dims(np.ldexp(1.0, exponents - bits), axis)
    matrix /= grid
    np.rint(matrix, out=matrix)
    matrix *= grid
    return matrix
