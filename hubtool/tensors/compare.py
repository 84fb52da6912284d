"""How far apart two tensors of one shape are, in bounded memory."""

import math
from dataclasses import dataclass

import numpy as np

from hubtool.tensors.lazy import LazyTensor, raw_bytes


@dataclass(frozen=True)
class Distance:
    largest: float
    """The largest absolute difference; infinite where only one side is a number."""
    norm: float
    """The Euclidean norm of the difference."""
    relative: float
    """That norm over the larger of the two tensors' norms."""


def distance(first: LazyTensor, second: LazyTensor) -> Distance:
    largest = gap_squares = first_squares = second_squares = 0.0
    with np.errstate(invalid="ignore", over="ignore"):
        for one, other in zip(first.blocks(), second.blocks(), strict=True):
            a, b = one.astype(np.float64).ravel(), other.astype(np.float64).ravel()
            gap = np.abs(a - b)
            if not np.isfinite(gap).all():
                agree = (a == b) | (np.isnan(a) & np.isnan(b))
                if not (agree | np.isfinite(gap)).all():
                    return Distance(math.inf, math.inf, math.inf)
                a, b, gap = (values[np.isfinite(gap)] for values in (a, b, gap))
            largest = max(largest, float(gap.max(initial=0)))
            gap_squares += float(gap @ gap)
            first_squares += float(a @ a)
            second_squares += float(b @ b)
    relative = math.sqrt(gap_squares / max(first_squares, second_squares)) if gap_squares else 0.0
    return Distance(largest, math.sqrt(gap_squares), relative)


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    if first.shape != second.shape:
        return False
    pairs = zip(first.blocks(), second.blocks(), strict=True)
    if first.dtype == second.dtype:
        return all(bytes(raw_bytes(a)) == bytes(raw_bytes(b)) for a, b in pairs)
    return all(np.array_equal(a.astype(np.float64), b.astype(np.float64), equal_nan=True) for a, b in pairs)
