"""Decides what a release that passed the gate may claim: it is held to recorded outputs, and assumptions are listed."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

from hubtool.checkpoints.recording import Recording, recording_in
from hubtool.gate.base import Candidate
from hubtool.gate.prove import IN_FLOAT32, Gate, open_gate, prove
from hubtool.gate.recorded import Comparison, Replay, compare_with_recording, drift_between, relative_errors
from hubtool.models.behaviour import prose_in_place_of
from hubtool.release.verification import RELATIVE_ERROR, Check, Distance, Verification, summarize
from hubtool.routes.base import Plan, Route
from hubtool.runtime.errors import CheckFailed
from hubtool.runtime.files import write_files
from hubtool.runtime.progress import log
from hubtool.runtime.workers import TORCH

_EARLIER = "the earlier adapter in peft"


def summarized(
    checks: list[Check], route: Route, plan: Plan, gate: Gate, recording: Recording | None, scratch: Path
) -> Verification:
    """Returns the record of the checks. Raises CheckFailed if the plan does not give the recorded outputs.

    The gate has shown that the files hold the plan's values, so running the plan serves for every format.
    """
    is_run = gate.level == "forward"
    if is_run and plan.earlier:
        checks = [*_checks_of_earlier(plan.earlier, scratch), *checks]
    if is_run and recording and not plan.is_merged_into_original:
        checks = [*checks, _recording_check(route, plan, recording, scratch)]
    is_settled = any(check.kind == "recording" and check.outcome == "passed" for check in checks)
    assumptions = [*([] if is_settled else plan.assumptions), *plan.caveats]
    result = summarize(gate.level, checks, assumptions, is_merged_into_original=plan.is_merged_into_original)
    if is_run and plan.is_merged_into_original and plan.before_merge:
        return replace(result, distance=_distance(route, plan, gate, recording, scratch))
    return result


def _checks_of_earlier(earlier: Plan, scratch: Path) -> list[Check]:
    """Checks the merge of each adapter below the last, which the last one's truth takes on trust."""
    below = _checks_of_earlier(earlier.earlier, scratch) if earlier.earlier else []
    gate = open_gate("forward", earlier.truth, earlier.tensors, earlier.before_merge)
    checks = prove(gate, _replay(earlier, scratch).candidate, earlier.loaders)
    text = "Each earlier adapter's merge was compared with that adapter, unmerged, in the same way."
    own = [check for check in checks if check.kind == "outputs"]
    return [*below, *(replace(c, text=text, name=f"earlier adapter: {c.name}", against=_EARLIER) for c in own)]


def _recording_check(route: Route, plan: Plan, recording: Recording, scratch: Path) -> Check:
    found = compare_with_recording(recording, _replay(plan, scratch), plan.allowance, "Running the recorded inputs")
    if not found.matches and not found.is_explained:
        raise CheckFailed(
            f"Verification failed. {_seen(found, recording.name)} {_likely_cause(route, recording, scratch)}"
        )
    loader = plan.loaders[0]
    check = Check(
        kind="recording",
        text=f"In {loader.library}, the float32 weights give the outputs that the live model gave in training.",
        name=found.measure.name,
        subject=IN_FLOAT32,
        runtime=loader.library,
        runtime_version=loader.version(),
        against="the outputs recorded in training",
        metric=RELATIVE_ERROR,
        value=found.measure.error,
        limit=found.measure.tolerance,
    )
    if found.matches:
        return check
    seen = _seen(found, recording.name)
    log.warning(f"{seen} Rounding or quantizing may explain that, so it passes, but claims no match with them.")
    text = "The outputs recorded in training are rounded too coarsely to confirm or rule out this model."
    return replace(check, text=text, outcome="inconclusive")


def recording_of(route: Route) -> Recording | None:
    return recording_in(route.fetched["source"].paths)


def _replay(plan: Plan, scratch: Path) -> Replay:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    write_files(folder, plan.files)
    return Replay(plan.loaders[0], Candidate(folder, plan.tensors))


def _seen(found: Comparison, file: str) -> str:
    measure = found.measure
    if math.isinf(measure.error):
        return f"The release does not give the {measure.name} of {file}, or gives another shape."
    return (
        f"The release is {measure.error:.1%} from the {measure.name} of {file}, where the tolerance for "
        f"{found.dtype} is {measure.tolerance:.1%}."
    )


def _likely_cause(route: Route, recording: Recording, scratch: Path) -> str:
    errors = {}
    for variant in route.variants():
        model = _replay(variant.plan, scratch)
        found = compare_with_recording(recording, model, variant.plan.allowance, f"Trying {variant.flags}")
        if found.matches:
            errors[variant.flags] = found.measure.error
        elif errors:  # variants that are alike come together, so the best has been seen
            break
    if errors:
        return f"They match with: {min(errors, key=errors.__getitem__)}"
    if (notes := recording.notes) and not notes.is_stock_class:
        return (
            f"The live model was a {notes.class_name}, whose forward pass is not the stock class's. Save it with its "
            "code (register_for_auto_class), and pass --trust-remote-code."
        )
    return (
        "So training ran with a forward pass of its own, another class (--set config.architectures=CLASS), another "
        "base or an earlier adapter that was merged into it (--base), or a setting that no file holds, such as RoPE "
        f"scaling (--set config.KEY=VALUE). If the recording is from another step or run: --set ignore={recording.name}"
    )


def _distance(route: Route, plan: Plan, gate: Gate, recording: Recording | None, scratch: Path) -> Distance | None:
    """Returns how far a merge into the original weights is from the recording, or else from the quantized model."""
    release = _replay(plan, scratch)
    if recording:
        inputs, trained, against = recording.input_arrays(), recording.output_arrays(), "the recorded outputs"
    elif variant := next(route.variants(), None):
        inputs = TORCH.call(prose_in_place_of, dict(gate.expected().trial.inputs), release.candidate.folder)
        against = f"the model of {variant.flags}"
        trained = dict(_replay(variant.plan, scratch).outputs(inputs, "Running the model on a quantized base"))
    else:
        return None
    outputs = release.outputs(inputs, "Measuring the distance from the trained model")
    error = max(relative_errors(trained, outputs, inputs).values())
    return Distance(error, drift_between(trained, outputs, inputs), against) if math.isfinite(error) else None
