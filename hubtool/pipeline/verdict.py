"""Verifies a converted model once for all its formats, and decides what each release may claim."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hubtool.checkpoints.recording import Recording, recording_in
from hubtool.common.errors import CheckFailed
from hubtool.common.files import write_files
from hubtool.common.progress import log
from hubtool.common.workers import TORCH
from hubtool.formats.base import Exporter, MultiTypeExporter
from hubtool.formats.files import StoredFiles
from hubtool.models.behaviour import prose_in_place_of
from hubtool.release.checks import RELATIVE_ERROR, Check, Distance, Level, Verification, summarize
from hubtool.routes.base import ConvertedModel, Route
from hubtool.verification.base import Artifact
from hubtool.verification.recorded import Comparison, Replay, compare_with_recording, drift_between, relative_errors
from hubtool.verification.verifier import IN_FLOAT32, Verifier, start_verifier, verify_artifact

_EARLIER = "the earlier adapter in peft"


@dataclass
class _State:
    """What is known so far of one model: the merged one, or the adapter itself."""

    model: ConvertedModel
    verifier: Verifier
    in_own_runtimes: list[Check] | None = None
    """The comparisons of its float32 outputs with the reference model's."""
    verdict: tuple[list[Check], list[Check], Distance | None] | None = None
    """The checks of earlier adapters, that of the recording, and the distance from the trained model."""


class ModelVerifier:
    def __init__(self, route: Route, level: Level, scratch: Path) -> None:
        self._route, self._level, self._scratch = route, level, scratch
        self._states: list[_State] = []

    def start(self, model: ConvertedModel) -> Verifier:
        """Starts the model's reference in a worker, unless that has been done."""
        return self._state_of(model).verifier

    def check_files(self, exporter: Exporter, stored: StoredFiles, of_kept_files: Sequence[Check] = ()) -> list[Check]:
        """Verifies a release's files and, if they are for another runtime, first the model that they come from.

        A runtime such as llama.cpp exposes only outputs. transformers also exposes layers, weights and settings.
        """
        if self._level == "none":
            return []
        state = self._state_of(exporter.model)
        if exporter.verifies_model:
            checks = exporter.verify(state.verifier, stored)
            state.in_own_runtimes = [check for check in checks if check.kind == "outputs"]
            return checks
        if state.in_own_runtimes is None:
            state.in_own_runtimes = self._check_model(state)
        before_export = [
            replace(check, kind="before export", text=f"Before conversion: {check.text}")
            for check in state.in_own_runtimes
        ]
        checks = [*before_export, *exporter.verify(state.verifier, stored), *of_kept_files]
        return _by_quantization(checks, exporter) if of_kept_files else checks

    def summarize(self, model: ConvertedModel, checks: list[Check]) -> Verification:
        """Returns the record of a release's checks. Raises if the model does not give the recorded outputs."""
        state = self._state_of(model)
        if state.verdict is None:
            state.verdict = self._judge(state) if self._level == "forward" else ([], [], None)
        of_earlier, of_recording, distance = state.verdict
        is_settled = any(check.outcome == "passed" for check in of_recording)
        assumptions = [*([] if is_settled else model.assumptions), *model.caveats]
        checks = [*of_earlier, *checks, *of_recording]
        result = summarize(self._level, checks, assumptions, is_merged_into_original=model.is_merged_into_original)
        return replace(result, distance=distance)

    def _state_of(self, model: ConvertedModel) -> _State:
        for state in self._states:
            if state.model is model:
                return state
        running = [state.verifier for state in self._states if state.model.reference is model.reference]
        if running:
            verifier = replace(running[0], planned=model.tensors, before_merge=model.before_merge)
        else:
            verifier = start_verifier(self._level, model.reference, model.tensors, model.before_merge)
        self._states.append(_State(model, verifier))
        return self._states[-1]

    def _check_model(self, state: _State) -> list[Check]:
        """Runs the model in its own runtimes, without writing its weights."""
        exact = state.model.stored("float32")
        artifact = replace(_replay(state.model, self._scratch).artifact, tensors=exact, is_slow_to_read=True)
        checks = verify_artifact(replace(state.verifier, planned=exact), artifact, state.model.runtimes)
        return [check for check in checks if check.kind == "outputs"]

    def _judge(self, state: _State) -> tuple[list[Check], list[Check], Distance | None]:
        """The files hold the model's values, so running the model serves for every format."""
        model, route, scratch = state.model, self._route, self._scratch
        of_earlier = _checks_of_earlier(model.earlier, scratch) if model.earlier else []
        recording = recording_of(route)
        if not model.is_merged_into_original:
            return of_earlier, [_recording_check(route, model, recording, scratch)] if recording else [], None
        return (
            of_earlier,
            [],
            _distance(route, model, state.verifier, recording, scratch) if model.before_merge else None,
        )


def _by_quantization(checks: list[Check], exporter: Exporter) -> list[Check]:
    """Puts the checks of single files last, in the order that one build of all the types would give them."""
    assert isinstance(exporter, MultiTypeExporter)
    by_type = exporter.files_by_type(check.subject or "" for check in checks)
    names = [name for of_type in by_type.values() for name in of_type]
    return sorted(checks, key=lambda check: names.index(check.subject) if check.subject in names else -1)


def _checks_of_earlier(earlier: ConvertedModel, scratch: Path) -> list[Check]:
    """Checks the merge of each adapter below the last, which the last one's reference model takes on trust."""
    below = _checks_of_earlier(earlier.earlier, scratch) if earlier.earlier else []
    verifier = start_verifier("forward", earlier.reference, earlier.tensors, earlier.before_merge)
    checks = verify_artifact(verifier, _replay(earlier, scratch).artifact, earlier.runtimes)
    text = "Each earlier adapter's merge was compared with that adapter, unmerged, in the same way."
    own = [check for check in checks if check.kind == "outputs"]
    return [*below, *(replace(c, text=text, name=f"earlier adapter: {c.name}", against=_EARLIER) for c in own)]


def _recording_check(route: Route, model: ConvertedModel, recording: Recording, scratch: Path) -> Check:
    found = compare_with_recording(recording, _replay(model, scratch), model.allowance, "Running the recorded inputs")
    if not found.matches and not found.is_explained:
        raise CheckFailed(
            f"Verification failed. {_seen(found, recording.name)} {_likely_cause(route, recording, scratch)}"
        )
    runtime = model.runtimes[0]
    check = Check(
        kind="recording",
        text=f"In {runtime.library}, the float32 weights give the outputs that the live model gave in training.",
        name=found.measure.name,
        subject=IN_FLOAT32,
        runtime=runtime.library,
        runtime_version=runtime.version(),
        against="the outputs recorded in training",
        metric=RELATIVE_ERROR,
        value=found.measure.error,
        limit=found.measure.tolerance,
    )
    if found.matches:
        return check
    seen = _seen(found, recording.name)
    log.warning(
        f"{seen} Rounding or quantization may explain that, so the build goes on. The card will not say that the "
        "recorded outputs match."
    )
    text = "The outputs recorded in training are rounded too coarsely to confirm or rule out this model."
    return replace(check, text=text, outcome="inconclusive")


def recording_of(route: Route) -> Recording | None:
    return recording_in(route.fetched["source"].paths)


def _replay(model: ConvertedModel, scratch: Path) -> Replay:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    write_files(folder, model.files)
    return Replay(model.runtimes[0], Artifact(folder, model.tensors))


def _seen(found: Comparison, file: str) -> str:
    measure = found.measure
    if math.isinf(measure.error):
        return f"The release's outputs lack the {measure.name} in {file}, or have another shape."
    return (
        f"The release differs by {measure.error:.1%} from the {measure.name} in {file}. The tolerance for "
        f"{found.dtype} is {measure.tolerance:.1%}."
    )


def _likely_cause(route: Route, recording: Recording, scratch: Path) -> str:
    errors = {}
    for variant in route.variants():
        model = _replay(variant.converted, scratch)
        found = compare_with_recording(recording, model, variant.converted.allowance, f"Trying {variant.flags}")
        if found.matches:
            errors[variant.flags] = found.measure.error
        elif errors:  # variants that are alike come together, so the best has been seen
            break
    if errors:
        return f"The outputs match with: {min(errors, key=errors.__getitem__)}"
    if (notes := recording.notes) and not notes.is_stock_class:
        return (
            f"The live model was a {notes.class_name}, whose forward pass is not the stock class's. Save it with its "
            "code (register_for_auto_class), and pass --trust-remote-code."
        )
    return (
        "The likely causes are a custom forward pass, another model class (--set config.architectures=CLASS), another "
        "base or an earlier adapter (--base), or a setting that was never saved, such as RoPE scaling (--set "
        f"config.KEY=VALUE). If the recording is from another step or run, pass --set ignore={recording.name}"
    )


def _distance(
    route: Route, model: ConvertedModel, verifier: Verifier, recording: Recording | None, scratch: Path
) -> Distance | None:
    """Returns how far a merge into the original weights is from the recording, or else from the quantized model."""
    release = _replay(model, scratch)
    if recording:
        inputs, trained, against = recording.input_arrays(), recording.output_arrays(), "the recorded outputs"
    elif variant := next(route.variants(), None):
        inputs = TORCH.call(prose_in_place_of, dict(verifier.expected().samples.inputs), release.artifact.folder)
        against = f"the model of {variant.flags}"
        trained = dict(_replay(variant.converted, scratch).outputs(inputs, "Running the model on a quantized base"))
    else:
        return None
    outputs = release.outputs(inputs, "Measuring the distance from the trained model")
    error = max(relative_errors(trained, outputs, inputs).values())
    return Distance(error, drift_between(trained, outputs, inputs), against) if math.isfinite(error) else None
