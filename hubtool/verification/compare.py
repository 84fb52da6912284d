"""Compares a runtime's run with the reference model's run."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hubtool.common.errors import first_few, shortened
from hubtool.release.checks import Measure
from hubtool.tensors.lazy import Array
from hubtool.verification.base import TOLERANCE, Expected, Run

# A weight that both sides read from a file is the same to the bit, and one that both compute, to float32's precision.
WEIGHT_TOLERANCE = 1e-6
LAYERS_ALONE = "adapted layers, one by one"
_BLOCK_SAMPLE = 8192
# Some models rule a token or a position out with minus infinity, or with the lowest float.
_RULED_OUT = np.float32(-1e30)


def sample(first_item: Array) -> Array:
    flat = first_item.reshape(-1)
    return flat[:: flat.size // _BLOCK_SAMPLE | 1].astype(np.float32)


def without_masked(values: Array) -> Array:
    """Returns the values with masked ones set to zero, since as a scale they would dwarf any error."""
    ruled_out = values <= _RULED_OUT
    return np.where(ruled_out, 0, values) if ruled_out.any() else values


def norm(values: Array) -> float:
    """Returns the L2 norm of the values that are not masked."""
    flat = without_masked(values).ravel()
    return math.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64))


def error_of(expected: Array, actual: Array | None, scale: float | None = None) -> float:
    """Returns the norm of the difference over `scale` or, if None, the largest difference over the largest value."""
    if actual is None or actual.shape != expected.shape:
        return math.inf
    if scale is not None and not math.isfinite(scale):  # over it, any error would be zero
        return math.inf
    if not np.array_equal(expected <= _RULED_OUT, actual <= _RULED_OUT):
        return math.inf
    expected, actual = without_masked(expected), without_masked(actual)
    with np.errstate(invalid="ignore"):
        gap = np.atleast_1d(actual - expected)  # a loss is a scalar
        if scale is None:
            error = float(np.abs(gap, out=gap).max()) / (max(float(expected.max()), -float(expected.min())) or 1.0)
        else:
            error = norm(np.abs(gap, out=gap)) / (scale or 1.0)
    return error if math.isfinite(error) else math.inf


def measures_of(library: str, expected: Expected, run: Run, tolerance: float) -> list[Measure]:
    measures = [
        Measure(f"{library} {name}", error_of(values, run.outputs[name], expected.output_scales.get(name)), tolerance)
        for name, values in expected.run.outputs.items()
        if name in run.outputs
    ]
    if by_layer := _layer_errors(expected, run):
        measures.append(Measure(LAYERS_ALONE, max(by_layer.values()), tolerance))
    return measures


def _layer_errors(expected: Expected, run: Run) -> dict[str, float]:
    if not run.layers:
        return {}
    layers = expected.run.layers.items()
    return {name: error_of(values, run.layers.get(name), expected.layer_scales[name]) for name, values in layers}


def faults_in(measures: list[Measure], expected: Expected, run: Run) -> Iterator[str]:
    """Yields a sentence for each way in which the run differs from the reference model's."""
    if not expected.run.outputs.keys() & run.outputs.keys():
        yield f"It gives none of the source's outputs: {first_few(expected.run.outputs)}."
    elif (worst := max(measures, key=lambda measure: measure.error)).error > worst.tolerance:
        size = f"the error is {worst.error:.2e}" if math.isfinite(worst.error) else "NaN, infinity or another shape"
        yield f"{worst.name}: {size}, over the tolerance of {worst.tolerance:g}."
        yield _where_it_starts(expected, run, worst.tolerance)
    shared = {name: values for name, values in expected.run.weights.items() if name in run.weights}
    by_weight = {name: error_of(values, run.weights[name], norm(values)) for name, values in shared.items()}
    if off := _worst_first(by_weight, WEIGHT_TOLERANCE):
        yield f"After loading, these weights differ from the checkpoint's: {first_few(off)}."
    for fact, value in expected.run.facts.items():
        if run.facts.get(fact) is not None and (found := list(_differences("", value, run.facts[fact]))):
            yield f"It differs from the source in its {fact}: {first_few(found, 3)}."


def _worst_first(errors: Mapping[str, float], tolerance: float) -> list[str]:
    return sorted((name for name, error in errors.items() if error > tolerance), key=lambda name: -errors[name])


def _where_it_starts(expected: Expected, run: Run, tolerance: float) -> str:
    if off := _worst_first(_layer_errors(expected, run), tolerance):
        return f"These layers differ: {first_few(off)}."
    if "pixels" in run.outputs and error_of(expected.run.outputs["pixels"], run.outputs["pixels"]) > tolerance:
        return "The preprocessing differs: look at the mean, std, sizes and interpolation."
    shared = [name for name in expected.run.blocks if name in run.blocks]
    for name in shared:
        if error_of(expected.run.blocks[name], run.blocks[name]) > TOLERANCE:
            return f"The first layer that differs is {name}."
    return "All transformer blocks agree, so the difference arises after them, such as in the head." if shared else ""


def _differences(key: str, expected: Any, actual: Any) -> Iterator[str]:
    """Yields a phrase for each difference. Keys that only `actual` has are ignored."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for inner, value in expected.items():
            yield from _differences(f"{key}.{inner}" if key else str(inner), value, actual.get(inner))
    elif expected != actual:
        yield f"{shortened(key, 60) or 'it'} is {shortened(repr(actual), 80)}, not {shortened(repr(expected), 80)}"
