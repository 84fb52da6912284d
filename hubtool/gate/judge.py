"""Compares what the source computed with what the release computed."""

import math
from dataclasses import dataclass, field

import numpy as np

from hubtool.runtime.errors import CheckFailed
from hubtool.tensors.lazy import Array

# Of the largest output. docs/verification.md gives the honest and the planted errors on either side of it.
TOLERANCE = 5e-5
_LAYER_SAMPLE = 8192


@dataclass(frozen=True)
class Run:
    outputs: dict[str, Array]
    layers: dict[str, Array] = field(default_factory=dict)
    """A sample of each block's output, in running order, to find where a fault starts."""


@dataclass(frozen=True)
class Measure:
    """One comparison. `error` and `tolerance` are relative."""

    name: str
    error: float
    tolerance: float


@dataclass(frozen=True)
class Outcome:
    """What a passed forward check did. `checks` go on the card, so they hold no measured figure."""

    tolerance: float
    checks: list[str]
    loaders: list[str]
    measures: list[Measure]


class Mismatch(CheckFailed):
    """The release's numbers differ from the source's."""

    def __init__(self, measure: Measure, hint: str = "") -> None:
        super().__init__(measure, hint)
        self.measure, self.hint = measure, hint

    def __str__(self) -> str:
        name, error, tolerance = self.measure.name, self.measure.error, self.measure.tolerance
        if not math.isfinite(error):
            return f"{name}: NaN, infinity or another shape, where the tolerance is {tolerance:g}. {self.hint}".strip()
        return f"{name}: the error is {error:.2e}, over the tolerance of {tolerance:g}. {self.hint}".strip()


def sample(first_item: Array) -> Array:
    flat = first_item.reshape(-1)
    return flat[:: flat.size // _LAYER_SAMPLE | 1].astype(np.float32)


def comparable(expected: Array, actual: Array | None) -> bool:
    if actual is None or actual.shape != expected.shape:
        return False
    return bool(np.isfinite(actual).all() and np.isfinite(expected).all())


def largest_error(expected: Array, actual: Array | None) -> float:
    """The largest difference, over the largest expected value."""
    if actual is None or not comparable(expected, actual):
        return math.inf
    gap, scale = float(np.abs(actual - expected).max()), float(np.abs(expected).max())
    return gap / (scale or 1.0)


def first_layer_off(expected: Run, actual: Run) -> str:
    for name, values in expected.layers.items():
        if name in actual.layers and largest_error(values, actual.layers[name]) > TOLERANCE:
            return f"The first layer that differs is {name}."
    return "The blocks agree, so look at what follows them." if expected.layers.keys() & actual.layers.keys() else ""


def judge(loader: str, expected: Run, actual: Run) -> list[Measure]:
    measures = [
        Measure(f"{loader} {name}", largest_error(values, actual.outputs.get(name)), TOLERANCE)
        for name, values in expected.outputs.items()
    ]
    if (worst := max(measures, key=lambda measure: measure.error)).error > TOLERANCE:
        raise Mismatch(worst, first_layer_off(expected, actual))
    return measures
