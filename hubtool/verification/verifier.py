"""Compares each runtime of an artifact with the reference model, on the same samples, and returns the checks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar

from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.progress import log, step
from hubtool.common.resources import available_memory, require_memory
from hubtool.common.workers import FrameworkError
from hubtool.release.checks import RELATIVE_ERROR, Check, Level, Measure
from hubtool.tensors.lazy import Tensors
from hubtool.verification import stored
from hubtool.verification.base import TOLERANCE, Artifact, Expected, Reference, Run, Runtime, Samples
from hubtool.verification.compare import LAYERS_ALONE, faults_in, measures_of
from hubtool.verification.coverage import Coverage, compared_parts, identical_settings

T = TypeVar("T")

VERIFY_LOAD_ADVICE = "Or pass --verify load, which checks names and shapes without running the model."
IN_FLOAT32 = "float32 weights"
BYTES_PER_PARAMETER_HELD = 5  # in float32, with room to work
_FRAMEWORKS_BYTES = 1_300_000_000
_NEAR_THE_TOLERANCE = 0.1


class ReferenceRun:
    """The reference model, which runs once in a worker. Its results serve every format."""

    def __init__(self, reference: Reference, description: str) -> None:
        self._reference, self._description = reference, description
        self.pending = reference.worker.submit(reference.run)

    def expected(self, meanwhile: Iterator[object] | None = None) -> Expected:
        try:
            return self.pending.result() if self.pending.done() else self.pending.watch(self._description, meanwhile)
        except FrameworkError as error:
            raise InputError(
                f"The checkpoint does not run in its own framework: {error}. {VERIFY_LOAD_ADVICE}"
            ) from None

    @cached_property
    def refined(self) -> Expected:
        pending = self._reference.worker.submit(self._reference.refined, self.expected())
        return pending.watch("Running the reference model without its adapter")


@dataclass(frozen=True)
class Verifier:
    """What a release is compared with: the reference model's results, and the converted tensors."""

    level: Level
    reference: Reference
    planned: Tensors
    """The tensors that hubtool computes from the source, before rounding."""
    before_merge: Tensors = field(default_factory=dict)
    """The base's version of each tensor that an adapter changes."""
    run: ReferenceRun | None = None

    def expected(self, meanwhile: Iterator[object] | None = None) -> Expected:
        assert self.run, "the reference model runs only at the level `forward`"
        return self.run.expected(meanwhile)

    def is_running(self) -> bool:
        return bool(self.run and not self.run.pending.done())

    def raise_if_source_failed(self) -> None:
        """Raises if the reference model's run has already failed. Does not wait for it."""
        if self.run and not self.is_running():
            self.expected()

    def on_other_samples(
        self, title: str, compute: Callable[[], Expected], *, tolerance: float = TOLERANCE
    ) -> "Verifier":
        """Returns a verifier for a runtime that cannot take the reference model's samples.

        `compute` runs in torch's worker. It makes samples that the runtime takes, and gets the results to expect from
        the converted model, which has been verified by then.
        """
        reference = _Computed(title, compute, tolerance)
        return Verifier(self.level, reference, {}, run=ReferenceRun(reference, "Computing the outputs to expect"))


@dataclass(frozen=True)
class _Computed(Reference):
    description: str
    compute: Callable[[], Expected]
    tolerance: float = TOLERANCE  # type: ignore[misc]

    @property
    def title(self) -> str:
        return self.description

    def run(self) -> Expected:
        return self.compute()


def memory_to_verify(level: Level, reference: Reference) -> int:
    if level == "none":
        return 0
    return _FRAMEWORKS_BYTES + (reference.memory() if level == "forward" else 0)


def start_verifier(level: Level, reference: Reference, planned: Tensors, before: Tensors) -> Verifier:
    """Starts the reference model, which then runs while the release is written."""
    if level != "forward":
        return Verifier(level, reference, planned, before)
    require_memory(memory_to_verify(level, reference), "Comparing this model's outputs", VERIFY_LOAD_ADVICE)
    run = ReferenceRun(reference, "Running the reference model")
    verifier = Verifier(level, reference, planned, before, run)
    whole = _FRAMEWORKS_BYTES + BYTES_PER_PARAMETER_HELD * sum(tensor.size for tensor in planned.values())
    if whole > available_memory():  # then a model that needs all its weights at once is refused before any work
        with step("Checking that the model supports lazy loading"):
            run.pending.wait_for_first_layer()
        verifier.raise_if_source_failed()
    return verifier


def verify_artifact(
    verifier: Verifier, artifact: Artifact, runtimes: Sequence[Runtime], *, allow_gaps: bool = False
) -> list[Check]:
    """Raises CheckFailed if a runtime differs from the reference or, unless `allow_gaps`, lacks a part of it."""
    runtimes = [runtime for runtime in runtimes if runtime.applies_to(artifact)]
    if not runtimes:
        raise CheckFailed("No runtime can load these files, so nothing could be compared.")
    compared = stored.paired(artifact.tensors, verifier.planned, verifier.before_merge)
    # A runtime's run reads these anyway, so they are compared then, and not computed or fetched twice.
    as_read = {name: each for name, each in compared.items() if each.is_rounded or artifact.is_slow_to_read}
    meanwhile = _comparing(verifier, [each for name, each in compared.items() if name not in as_read])
    if verifier.level == "forward":
        verifier.expected(meanwhile)  # a source that does not run is reported before any fault of the release
    libraries = list(dict.fromkeys(runtime.library for runtime in runtimes))
    with step(f"Checking names and shapes in {', '.join(libraries)}"):
        for runtime in runtimes:
            in_worker(runtime, partial(runtime.check_names, artifact))
    if verifier.level == "load":
        return []

    expected = verifier.expected()
    checks: list[Check] = []
    faults, by_runtime = [], []
    for runtime in runtimes:
        run, seen = in_worker(runtime, partial(_run, runtime, artifact, as_read, expected.samples), meanwhile)
        for name, found in seen.items():
            compared[name].findings = found
        expected, own_measures = _measured(verifier, runtime.library, run)
        by_runtime.append(compared_parts(run, expected))
        checks += _output_checks(runtime, verifier.reference, own_measures, by_runtime[-1].outputs)
        if faults := list(faults_in(own_measures, expected, run)):
            break
    _compare_tensors(compared)
    _raise_faults([*faults, *stored.faults_in_tensors(compared)])
    coverage = Coverage(expected, by_runtime, verifier.planned, compared)
    for gap in coverage.gaps():
        if not allow_gaps:
            raise CheckFailed(f"Verification failed. {gap}")
        log.warning(gap)
    return [*checks, *coverage.checks()]


def verify_outputs(verifier: Verifier, artifact: Artifact, runtime: Runtime) -> list[Check]:
    """Compares the outputs and facts of a runtime that shows no weights or layers. Raises if they differ."""
    with step(f"Running the published files in {runtime.library}"):
        in_worker(runtime, partial(runtime.check_names, artifact))
        if verifier.level != "forward":
            return []
        run = in_worker(runtime, partial(runtime.run, artifact, verifier.expected().samples))
    expected, measures = _measured(verifier, runtime.library, run)
    _raise_faults(list(faults_in(measures, expected, run)))
    parts = compared_parts(run, expected)
    checks = list(_output_checks(runtime, verifier.reference, measures, parts.outputs))
    return [*checks, identical_settings(parts.facts)] if parts.facts else checks


def _raise_faults(faults: list[str]) -> None:
    if faults:
        raise CheckFailed(" ".join(["Verification failed.", *filter(None, faults)]))


def _output_checks(
    runtime: Runtime, reference: Reference, measures: list[Measure], outputs: list[str]
) -> Iterator[Check]:
    of_model = f"{runtime.title} against {reference.title}, in float32: {', '.join(f'`{name}`' for name in outputs)}."
    of_layers = "Each adapted layer was also run alone, and its error compared with the adapter's effect on it."
    version = runtime.version()
    for measure in measures:
        yield Check(
            kind="outputs",
            text=of_layers if measure.name == LAYERS_ALONE else of_model,
            name=measure.name,
            subject=IN_FLOAT32,
            runtime=runtime.library,
            runtime_version=version,
            against=reference.title,
            metric=RELATIVE_ERROR,
            value=measure.error,
            limit=measure.tolerance,
        )


def _comparing(verifier: Verifier, compared: list[stored.Compared]) -> Iterator[None]:
    """Compares one more tensor at each step."""
    for each in compared:
        if reader := verifier.reference.source_reader:
            each.findings = reader.call(stored.Compared.finish, each)
        else:
            each.finish()
        yield


def in_worker(runtime: Runtime, task: Callable[[], T], meanwhile: Iterator[object] | None = None) -> T:
    """Returns the result of a task in the runtime's worker. With work to do `meanwhile`, its progress is shown."""
    if runtime.worker is None:
        return task()
    try:
        pending = runtime.worker.submit(task)
        return (
            pending.watch(f"Running the converted model in {runtime.library}", meanwhile)
            if meanwhile
            else pending.result()
        )
    except FrameworkError as error:
        raise CheckFailed(f"The release does not load or run in {runtime.library}: {error}") from None


def _run(
    runtime: Runtime, artifact: Artifact, as_read: Mapping[str, stored.Compared], samples: Samples
) -> tuple[Run, dict[str, stored.Findings]]:
    """In the runtime's worker: runs the runtime, and compares the `as_read` tensors as it reads them."""
    tensors = {**artifact.tensors, **{name: each.planned_while_comparing() for name, each in as_read.items()}}
    run = runtime.run(replace(artifact, tensors=tensors), samples)
    return run, {name: each.findings for name, each in as_read.items()}


def _compare_tensors(compared: Mapping[str, stored.Compared]) -> None:
    if unfinished := [each for each in compared.values() if not each.findings.spans.issuperset(each.stored.spans())]:
        with step("Comparing tensors", sum(each.stored.nbytes for each in unfinished)) as advance:
            for each in unfinished:
                each.finish()
                advance(each.stored.nbytes)
    stored.refuse_not_finite(compared)


def _measured(verifier: Verifier, library: str, run: Run) -> tuple[Expected, list[Measure]]:
    assert verifier.run
    expected, tolerance = verifier.expected(), verifier.reference.tolerance
    measures = measures_of(library, expected, run, tolerance)
    errors = [measure.error for measure in measures if measure.name != LAYERS_ALONE]
    if expected.output_scales and max(errors, default=0) > _NEAR_THE_TOLERANCE * tolerance:
        expected = verifier.run.refined
        measures = measures_of(library, expected, run, tolerance)
    return expected, measures
