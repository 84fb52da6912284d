"""Runs the gate: compares each loader of a candidate with the truth on the same inputs, and returns the checks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from hubtool.gate import stored
from hubtool.gate.base import Candidate, Expected, Loader, Run, Trial, Truth
from hubtool.gate.compare import LAYERS_ALONE, faults_in, measures_of
from hubtool.gate.coverage import Coverage, compared_parts
from hubtool.release.verification import RELATIVE_ERROR, Check, Level, Measure
from hubtool.runtime.errors import CheckFailed, InputError
from hubtool.runtime.progress import log, step
from hubtool.runtime.resources import available_memory, require_memory
from hubtool.runtime.workers import FrameworkError, Pending
from hubtool.tensors.lazy import Tensors

T = TypeVar("T")

VERIFY_LOAD_ADVICE = "Or pass --verify load, which checks names and shapes without running the model."
IN_FLOAT32 = "float32 weights"
BYTES_PER_PARAMETER_HELD = 5  # in float32, with room to work
_FRAMEWORKS_BYTES = 1_300_000_000
_NEAR_THE_TOLERANCE = 0.1


@dataclass(frozen=True)
class Gate:
    """The truth and the planned tensors. `open_gate` starts the truth, which runs while the release is written."""

    level: Level
    truth: Truth
    planned: Tensors
    """The tensors that hubtool computes from the source, before rounding."""
    before_merge: Tensors = field(default_factory=dict)
    """The base's version of each tensor that an adapter changes."""
    running: Pending[Expected] | None = None
    step_name: str = "Running the original model"

    def expected(self, meanwhile: Iterator[object] | None = None) -> Expected:
        assert self.running, "the truth runs only at the level `forward`"
        try:
            return self.running.result() if self.running.done() else self.running.watch(self.step_name, meanwhile)
        except FrameworkError as error:
            raise _source_fails(error) from None

    def is_running(self) -> bool:
        return bool(self.running and not self.running.done())

    def raise_if_source_failed(self) -> None:
        """Raises if the truth's run has already failed. Does not wait for it."""
        if self.running and self.running.done():
            self.expected()


def memory_to_verify(level: Level, truth: Truth) -> int:
    if level == "none":
        return 0
    return _FRAMEWORKS_BYTES + (truth.memory() if level == "forward" else 0)


def open_gate(level: Level, truth: Truth, planned: Tensors, before: Tensors) -> Gate:
    if level != "forward":
        return Gate(level, truth, planned, before)
    require_memory(memory_to_verify(level, truth), "Comparing this model's outputs", VERIFY_LOAD_ADVICE)
    running = truth.worker.submit(truth.run)
    gate = Gate(level, truth, planned, before, running)
    whole = _FRAMEWORKS_BYTES + BYTES_PER_PARAMETER_HELD * sum(tensor.size for tensor in planned.values())
    if whole > available_memory():  # then a model that needs all its weights at once is refused before any work
        with step("Checking that the model runs without being held in memory"):
            running.wait_for_first_layer()
        gate.raise_if_source_failed()
    return gate


def prove(gate: Gate, candidate: Candidate, loaders: Sequence[Loader], *, allow_gaps: bool = False) -> list[Check]:
    """Raises CheckFailed if a loader differs from the truth or, unless `allow_gaps`, lacks a part of the source."""
    loaders = [loader for loader in loaders if loader.applies_to(candidate)]
    if not loaders:
        raise CheckFailed("No loader can open it, so nothing was compared.")
    compared = stored.paired(candidate.tensors, gate.planned, gate.before_merge)
    # A loader's run reads these anyway, so they are compared then, and not computed or fetched twice.
    as_read = {name: each for name, each in compared.items() if each.is_rounded or candidate.is_slow_to_read}
    meanwhile = _comparing(gate, [each for name, each in compared.items() if name not in as_read])
    if gate.level == "forward":
        gate.expected(meanwhile)  # a source that does not run is reported before any fault of the release
    libraries = list(dict.fromkeys(loader.library for loader in loaders))
    with step(f"Checking names and shapes in {', '.join(libraries)}"):
        for loader in loaders:
            in_worker(loader, partial(loader.check_names, candidate))
    if gate.level == "load":
        return []

    expected = gate.expected()
    checks: list[Check] = []
    faults, by_loader = [], []
    for loader in loaders:
        run, seen = in_worker(loader, partial(_run, loader, candidate, as_read, expected.trial), meanwhile)
        for name, found in seen.items():
            compared[name].findings = found
        expected, own_measures = _measured(gate.truth, expected, loader.library, run)
        by_loader.append(compared_parts(run, expected))
        checks += _output_checks(loader, gate.truth, own_measures, by_loader[-1].outputs)
        if faults := list(faults_in(own_measures, expected, run)):
            break
    _compare_tensors(compared)
    if faults := [*faults, *stored.faults_in_tensors(compared)]:
        raise CheckFailed(" ".join(["Verification failed.", *filter(None, faults)]))
    coverage = Coverage(expected, by_loader, gate.planned, compared)
    for gap in coverage.gaps():
        if not allow_gaps:
            raise CheckFailed(f"Verification failed. {gap}")
        log.warning(gap)
    return [*checks, *coverage.checks()]


def _output_checks(loader: Loader, truth: Truth, measures: list[Measure], outputs: list[str]) -> Iterator[Check]:
    of_model = f"{loader.title} against {truth.title}, in float32: {', '.join(f'`{name}`' for name in outputs)}."
    of_layers = "Each adapted layer was also run alone, and judged by the adapter's own effect on it."
    version = loader.version()
    for measure in measures:
        yield Check(
            kind="outputs",
            text=of_layers if measure.name == LAYERS_ALONE else of_model,
            name=measure.name,
            subject=IN_FLOAT32,
            runtime=loader.library,
            runtime_version=version,
            against=truth.title,
            metric=RELATIVE_ERROR,
            value=measure.error,
            limit=measure.tolerance,
        )


def _comparing(gate: Gate, compared: list[stored.Compared]) -> Iterator[None]:
    """Compares one more tensor at each step."""
    for each in compared:
        if reader := gate.truth.source_reader:
            each.findings = reader.call(stored.Compared.finish, each)
        else:
            each.finish()
        yield


def _source_fails(error: FrameworkError) -> InputError:
    return InputError(f"The source does not run in its own framework: {error}. {VERIFY_LOAD_ADVICE}")


def in_worker(loader: Loader, task: Callable[[], T], meanwhile: Iterator[object] | None = None) -> T:
    """Returns the result of a task in the loader's worker. With work to do `meanwhile`, its progress is shown."""
    if loader.worker is None:
        return task()
    try:
        pending = loader.worker.submit(task)
        return (
            pending.watch(f"Running the converted model in {loader.library}", meanwhile)
            if meanwhile
            else pending.result()
        )
    except FrameworkError as error:
        raise CheckFailed(f"The release does not load or run in {loader.library}: {error}") from None


def _run(
    loader: Loader, candidate: Candidate, as_read: Mapping[str, stored.Compared], trial: Trial
) -> tuple[Run, dict[str, stored.Findings]]:
    """In the loader's worker: runs the loader, and compares the `as_read` tensors as it reads them."""
    tensors = {**candidate.tensors, **{name: each.planned_while_comparing() for name, each in as_read.items()}}
    run = loader.run(replace(candidate, tensors=tensors), trial)
    return run, {name: each.findings for name, each in as_read.items()}


def _compare_tensors(compared: Mapping[str, stored.Compared]) -> None:
    if unfinished := [each for each in compared.values() if not each.findings.spans.issuperset(each.stored.spans())]:
        with step("Comparing tensors", sum(each.stored.nbytes for each in unfinished)) as advance:
            for each in unfinished:
                each.finish()
                advance(each.stored.nbytes)
    stored.refuse_not_finite(compared)


def _measured(truth: Truth, expected: Expected, library: str, run: Run) -> tuple[Expected, list[Measure]]:
    measures = measures_of(library, expected, run, truth.tolerance)
    errors = [measure.error for measure in measures if measure.name != LAYERS_ALONE]
    if expected.output_scales and max(errors, default=0) > _NEAR_THE_TOLERANCE * truth.tolerance:
        expected = truth.worker.submit(truth.refined, expected).watch("Measuring the source's own effect")
        measures = measures_of(library, expected, run, truth.tolerance)
    return expected, measures
