"""Compares a model with the outputs that were recorded in training. docs/reference/tolerances.md has the limits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hubtool.checkpoints.recording import Recording
from hubtool.common.errors import CheckFailed
from hubtool.common.workers import TORCH, FrameworkError
from hubtool.release.checks import Drift, Measure
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Artifact, Runtime
from hubtool.verification.compare import error_of, norm, without_masked

_TOLERANCES = {"float32": 0.002, "float16": 0.008, "bfloat16": 0.04}
_TIMES_THE_NOISE = 3
# A wrong setting can move the outputs by little more than this, so a larger error is never called a match.
_LARGEST_MATCH = 0.05
_FEWEST_TOKENS = 16

Outputs = Mapping[str, Array]


@dataclass(frozen=True)
class Replay:
    """A model's float32 values in a runtime, ready to run on any inputs."""

    runtime: Runtime
    artifact: Artifact

    def outputs(self, inputs: Outputs, description: str, dtype: str = "float32") -> Outputs:
        return TORCH.submit(self.runtime.replay, self.artifact, inputs, dtype).watch(description)


@dataclass(frozen=True)
class Comparison:
    measure: Measure
    dtype: str
    is_explained: bool
    """Whether rounding or quantizing could give so large an error."""

    @property
    def matches(self) -> bool:
        return self.measure.error <= self.measure.tolerance


def compare_with_recording(recording: Recording, model: Replay, allowance: float, description: str) -> Comparison:
    """Runs the recorded inputs. `allowance` is the error that a base that cannot be rebuilt exactly may add."""
    inputs, recorded, dtype = recording.input_arrays(), recording.output_arrays(), recording.compute_dtype()
    try:
        outputs = model.outputs(inputs, description)
    except FrameworkError as error:
        raise CheckFailed(
            f"Verification failed. The release does not run on the recorded inputs: {error}. If they "
            f"are another model's: --set ignore={recording.name}"
        ) from None
    errors = relative_errors(recorded, outputs, inputs)
    name = max(errors, key=errors.__getitem__)
    bound = max(_TOLERANCES[dtype], allowance)
    if dtype != "float32" and bound < errors[name] < math.inf:  # some models are far more sensitive to rounding
        rounded = model.outputs(inputs, f"Measuring this model's rounding error in {dtype}", dtype)
        noise = relative_errors({name: outputs[name]}, rounded, inputs)[name]
        bound = max(bound, _TIMES_THE_NOISE * noise if math.isfinite(noise) else 0)
    measure = Measure(f"recorded {name}", errors[name], round(min(bound, _LARGEST_MATCH), 3))
    return Comparison(measure, dtype, is_explained=errors[name] <= bound)


def relative_errors(wanted: Outputs, actual: Outputs, inputs: Outputs) -> dict[str, float]:
    """Returns, for each wanted output, the norm of the difference over its own norm."""
    errors = dict.fromkeys(wanted, math.inf)
    for name, values in wanted.items():
        if name in actual and actual[name].shape == values.shape:
            first, second = (comparable(name, side, inputs) for side in (values, actual[name]))
            errors[name] = error_of(first, second, norm(first))
    return errors


def drift_between(trained: Outputs, release: Outputs, inputs: Outputs) -> Drift | None:
    """Returns how far the next-token predictions are apart, or None if the outputs are not such predictions."""
    if "logits" not in trained or not predicts_tokens("logits", trained["logits"]):
        return None
    if "logits" not in release or release["logits"].shape != trained["logits"].shape:
        return None
    rows = [comparable("logits", side["logits"], inputs).astype(np.float64) for side in (trained, release)]
    p, q = (row - np.logaddexp.reduce(row, axis=-1, keepdims=True) for row in rows)
    agreement = np.mean(p.argmax(axis=-1) == q.argmax(axis=-1))
    return Drift(max(0.0, float((np.exp(p) * (p - q)).sum(axis=-1).mean())), float(agreement), len(p))


def predicts_tokens(name: str, values: Array) -> bool:
    return name == "logits" and values.ndim == 3 and values.shape[-1] >= _FEWEST_TOKENS


def comparable(name: str, values: Array, inputs: Outputs) -> Array:
    """Returns the values without padding, which kernels fill differently, and logits without their shared offset."""
    is_logits = predicts_tokens(name, values)
    mask = inputs.get("decoder_attention_mask" if "decoder_input_ids" in inputs else "attention_mask")
    if values.ndim == 3:
        is_of_each_token = mask is not None and mask.shape == values.shape[:2]
        values = values[np.asarray(mask, bool)] if is_of_each_token else values.reshape(-1, values.shape[-1])
    values = without_masked(values)
    return values - values.mean(axis=-1, keepdims=True) if is_logits else values
