"""Runs rounded weights as they are stored, and judges how much of a fine-tune's effect on the outputs they keep.

docs/reference/tolerances.md has the measurements that the limits lie between.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.progress import step
from hubtool.common.turns import in_turns
from hubtool.common.workers import TORCH
from hubtool.release.checks import EFFECT_LOST, NOISE, RELATIVE_ERROR, Check
from hubtool.tensors.dtypes import is_float, named
from hubtool.tensors.lazy import Tensors, main_dtype
from hubtool.tensors.ops import cast
from hubtool.verification.base import Artifact, Runtime
from hubtool.verification.effect import MOST_NOISE, Effect, change_kept_in_weights, effect_in
from hubtool.verification.recorded import Outputs, Replay, comparable, relative_errors
from hubtool.verification.stored import Compared, paired
from hubtool.verification.verifier import Verifier, in_worker

_LEAST_EFFECT_KEPT = 0.75
# Inputs that have nothing to do with the fine-tune's task understate what nearest rounding loses. The weights show it.
LEAST_CHANGE_KEPT = 0.9
_LARGEST_ROUNDING_ERROR = 0.25
# A new head or new tokens have no version in the base model to compare with, so they count as at least this share of
# the outputs. Otherwise their own rounding would fail an adapter that does little besides them.
_LEAST_EFFECT_OF_NEW_WEIGHTS = 0.03


@dataclass(frozen=True)
class FineTune:
    """The outputs with and without an adapter, on the same inputs."""

    inputs: Outputs
    trained: Outputs
    base: Outputs
    planned: Tensors
    before_merge: Tensors
    run: Callable[[Tensors, str], Outputs]
    """Takes other weights, and a description of the step."""

    def effect_in(self, outputs: Outputs, dtype: str) -> Effect | None:
        """Returns the effect in the outputs of the merge in `dtype`, or None if the adapter changes none of them."""
        effect = self._measured(outputs)
        if effect is None or effect.kept >= _LEAST_EFFECT_KEPT or effect.noise > MOST_NOISE:
            return effect
        # A base that is not on the type's grid has rounding errors of its own, which can point against the effect by
        # chance. They cancel out against the base alone, rounded with the same noise.
        base = {
            name: replace(self.before_merge.get(name, tensor), rounding_key=tensor.rounding_key)
            for name, tensor in self.planned.items()
        }
        of_rounded = self.run(in_dtype(base, dtype), f"Running the base model in {dtype}")
        shared = outputs.keys() & self.base.keys()
        with np.errstate(invalid="ignore"):  # masked logits
            corrected = self._measured({name: outputs[name] - of_rounded[name] + self.base[name] for name in shared})
        return replace(effect, kept=max(effect.kept, corrected.kept)) if corrected else effect

    def _measured(self, outputs: Outputs) -> Effect | None:
        """Judges the logits, or else the first output that the adapter changes."""
        is_new = [name not in self.before_merge for name, tensor in self.planned.items() if tensor.rounding_key]
        least_effect = _LEAST_EFFECT_OF_NEW_WEIGHTS if any(is_new) else 0
        names = sorted(self.trained.keys() & self.base.keys() & outputs.keys())
        for name in sorted(names, key=lambda name: name != "logits"):
            rounded, trained, base = (
                comparable(name, side[name], self.inputs) for side in (outputs, self.trained, self.base)
            )
            effect = effect_in(rounded, trained, base, least_effect)
            if effect:
                return effect
        return None

    def first_type_that_passes(self, dtype: str) -> str:
        for other_dtype in dict.fromkeys((dtype, "float16")):
            try:
                outputs = self.run(in_dtype(self.planned, other_dtype), f"Trying the merge in {other_dtype}")
                effect = self.effect_in(outputs, other_dtype)
            except InputError:  # a weight overflows this type
                continue
            if effect and _passes(effect):
                return other_dtype
        return "float32"  # which has passed already, before rounding


def in_dtype(tensors: Tensors, dtype: str) -> Tensors:
    return {name: cast(t, named(dtype), name) if is_float(t.dtype) else t for name, t in tensors.items()}


def run_rounded_weights(verifier: Verifier, artifact: Artifact, runtimes: Sequence[Runtime]) -> list[Check]:
    """Runs an artifact that has passed `verify_artifact`, unless that ran the very values that it stores."""
    rounded = {
        name: each
        for name, each in paired(artifact.tensors, verifier.planned, verifier.before_merge).items()
        if each.is_rounded
    }
    if verifier.level != "forward" or not rounded:
        return []
    runtime = next(runtime for runtime in runtimes if runtime.applies_to(artifact))
    dtype = main_dtype({name: each.stored for name, each in rounded.items()}).name
    check = Check(
        kind="published",
        text=f"The published {dtype} weights were run in {runtime.library}, against {verifier.reference.title}.",
        name="outputs",
        subject=f"{dtype} weights",
        runtime=runtime.library,
        runtime_version=runtime.version(),
        against=verifier.reference.title,
    )
    expected = verifier.expected()
    inputs, trained = expected.samples.inputs, expected.run.outputs
    if not verifier.before_merge:
        samples = replace(expected.samples, layer_inputs={}, with_weights=False)
        with step("Running the published weights"):
            run = in_worker(runtime, partial(runtime.run, artifact, samples))
        return [_with_rounding_error(check, trained, run.outputs, inputs)]

    if inputs.keys() == {"input_ids", "attention_mask"} and "logits" in trained and trained["logits"].ndim == 3:
        # One row of tokens has positions enough, and takes half the time.
        inputs, trained = {name: values[:1] for name, values in inputs.items()}, {"logits": trained["logits"][:1]}
    base = replace(artifact, tensors={**verifier.planned, **verifier.before_merge})
    running = TORCH.submit(_replay_both, runtime, artifact, base, inputs)
    outputs, of_base = running.watch("Running the published weights, and the base model")

    def run_other(tensors: Tensors, description: str) -> Outputs:
        return Replay(runtime, replace(artifact, tensors=tensors)).outputs(inputs, description)

    fine_tune = FineTune(inputs, trained, of_base, verifier.planned, verifier.before_merge, run_other)
    return judge_effect(check, fine_tune, outputs, dtype, _change_kept(rounded))


def _replay_both(runtime: Runtime, published: Artifact, base: Artifact, inputs: Outputs) -> list[Outputs]:
    """In a worker. Streamed models run layer by layer together, so that their source is downloaded only once."""
    runs: list[Callable[[], Outputs]] = [partial(runtime.replay, model, inputs) for model in (published, base)]
    return in_turns(runs) if published.is_slow_to_read else [run() for run in runs]


def _change_kept(rounded: dict[str, Compared]) -> float:
    """Returns the share of the adapter's change in the stored weights. hubtool's own rounding keeps all of it."""
    changed = {name: each for name, each in rounded.items() if each.before and each.planned.rounding_key}
    if not changed or max(changed.values(), key=lambda each: each.stored.size).starts_as_hubtool_rounds():
        return 1.0
    with step("Measuring the adapter's change in the weights"):
        return change_kept_in_weights(
            {name: each.stored for name, each in changed.items()},
            {name: each.planned for name, each in changed.items()},
            {name: each.before for name, each in changed.items() if each.before},
        )


def judge_effect(
    check: Check, fine_tune: FineTune, outputs: Outputs, dtype: str, change_kept: float = 1
) -> list[Check]:
    """Returns the check's results, or raises. `change_kept` is the share of the adapter's change in the weights."""
    effect = fine_tune.effect_in(outputs, dtype)
    if change_kept < LEAST_CHANGE_KEPT:
        in_outputs = f", and {_percent(effect.kept)} of its effect on the outputs for seeded inputs" if effect else ""
        finding = (
            f"hold only {_percent(change_kept)} of the adapter's change{in_outputs}. They must hold "
            f"{LEAST_CHANGE_KEPT:.0%} of the change"
        )
    elif effect is None:  # the inputs reach nothing that the adapter changed
        return [_with_rounding_error(check, fine_tune.trained, outputs, fine_tune.inputs)]
    elif _passes(effect):
        text = f"{check.text} They keep the fine-tune's effect on the outputs."
        return [
            replace(check, text=text, metric=EFFECT_LOST, value=1 - effect.kept, limit=1 - _LEAST_EFFECT_KEPT),
            replace(check, text=text, metric=NOISE, value=effect.noise, limit=MOST_NOISE),
        ]
    elif effect.noise > MOST_NOISE:
        finding = f"add {effect.noise:.0f} times as much rounding noise to the outputs as the fine-tune changes them"
    else:
        finding = (
            f"keep only {_percent(effect.kept)} of the fine-tune's effect on the outputs, and must keep "
            f"{_LEAST_EFFECT_KEPT:.0%}"
        )
    raise CheckFailed(f"Verification failed. The {check.subject} {finding}. {_advice(fine_tune, dtype)}")


def _passes(effect: Effect) -> bool:
    return effect.kept >= _LEAST_EFFECT_KEPT and effect.noise <= MOST_NOISE


def _percent(share: float) -> str:
    return f"{math.floor(100 * max(0.0, share))}%"


def _advice(fine_tune: FineTune, dtype: str) -> str:
    passing = fine_tune.first_type_that_passes(dtype)
    if passing != dtype:
        return (
            f"The adapter's changes are too small for {dtype}. Publish it again with --dtype {passing}, which passes."
        )
    return (
        "Rounding to the nearest value undoes small changes, and that is how peft and hubtool before 0.4.0 round a "
        f"merge. Publish it again from the adapter, with this version of hubtool, where --dtype {dtype} passes."
    )


def _with_rounding_error(check: Check, exact: Outputs, outputs: Outputs, inputs: Outputs) -> Check:
    shared = {name: values for name, values in exact.items() if name in outputs}
    error = max(relative_errors(shared, outputs, inputs).values())
    if error > _LARGEST_ROUNDING_ERROR:
        raise CheckFailed(
            f"Verification failed. Rounding to {check.subject} moves the outputs by {error:.0%}, over the limit of "
            f"{_LARGEST_ROUNDING_ERROR:.0%}. Publish it with --dtype float32."
        )
    return replace(check, metric=RELATIVE_ERROR, value=error, limit=_LARGEST_ROUNDING_ERROR)
