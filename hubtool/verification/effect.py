"""Measures how much of an adapter's effect survives rounding, in a model's outputs and in its weights."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from hubtool.common.cores import on_every_core
from hubtool.tensors.lazy import Array, LazyTensor, Tensors

# With more noise than this, in multiples of the effect, the share that is kept can no longer be measured.
MOST_NOISE = 4.0
_STANDARD_ERRORS_ALLOWED = 4


@dataclass(frozen=True)
class Effect:
    kept: float
    """The rounded model's change from the base, projected on the trained model's, as a share of that."""
    noise: float
    """The rounded model's distance from the trained one, over the base model's."""


def effect_in(rounded: Array, trained: Array, base: Array, least_effect: float = 0) -> Effect | None:
    """Compares outputs with one row for each position. Returns None if the adapter changes none of them.

    Each figure is the median over the rows, as a model can be chaotic at a few positions. An effect below the share
    `least_effect` of the outputs counts as that share.
    """
    rounded, trained, base = (side.reshape(len(side), -1) for side in np.atleast_2d(rounded, trained, base))
    effect, error = trained - base, rounded - trained

    def row_products(first: Array, second: Array) -> Array:
        return np.asarray(np.einsum("ij,ij->i", first, second, dtype=np.float64))

    squared_effect = np.maximum(row_products(effect, effect), least_effect**2 * row_products(trained, trained))
    changed = squared_effect > 0
    if not changed.any():
        return None
    kept = 1 + np.median(row_products(error, effect)[changed] / squared_effect[changed])
    noise = math.sqrt(np.median(row_products(error, error)[changed] / squared_effect[changed]))
    return Effect(float(kept), noise) if math.isfinite(noise) else Effect(0.0, math.inf)


def change_kept_in_weights(stored: Tensors, exact: Tensors, before_merge: Tensors) -> float:
    """Returns the share of the adapter's change that the stored weights hold, by projection. Noise averages out."""
    sums = np.zeros(3)
    for name in sorted(stored.keys() & before_merge.keys()):
        of_block = partial(_projection_sums, stored[name], exact[name], before_merge[name])
        sums += sum(on_every_core(of_block, exact[name].spans()))
    along, length, variance = sums.tolist()
    # The margin is in the weights' favour, for a change that is faint beside the noise.
    return float((along + _STANDARD_ERRORS_ALLOWED * math.sqrt(variance)) / length) if length else 1.0


def _projection_sums(stored: LazyTensor, exact: LazyTensor, before_merge: LazyTensor, span: tuple[int, int]) -> Array:
    got, wanted, base = (tensor.read_rows(*span).astype(np.float64).ravel() for tensor in (stored, exact, before_merge))
    change = wanted - base
    return np.array([(got - base) @ change, change @ change, np.square((got - wanted) * change).sum()])
