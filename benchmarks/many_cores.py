"""Estimates a verified merge of the 7B Llama on 16 cores, from the share of its work that is serial."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import inputs
from benchmarks.jobs import OUT, converting
from benchmarks.measure import EMPTY_CACHE, run_once
from benchmarks.serial_time import Phase, phases_of
from benchmarks.targets import MANY_CORES, Target
from hubtool.release.manifest import MANIFEST_NAME

_SCRIPT_SECONDS = 40  # measured on a machine with 16 cores, which has another processor
_PRETEND = f"import psutil\npsutil.Process.cpu_affinity = lambda self: list(range({MANY_CORES}))\n"


@dataclass(frozen=True)
class ManyCores:
    phases: list[Phase]
    mebibytes: float
    """Measured with as many threads as on that machine."""
    has_same_bytes: bool

    @property
    def cpu_seconds(self) -> float:
        return sum(phase.cpu_seconds for phase in self.phases)

    @property
    def serial_seconds(self) -> float:
        """The longest chain of work that one core must do: in each phase, that of the slowest process."""
        return sum(max(phase.serial_seconds) for phase in self.phases)

    @property
    def seconds(self) -> float:
        return self.serial_seconds + (self.cpu_seconds - self.serial_seconds) / MANY_CORES


def measure() -> ManyCores:
    build = converting(inputs.llama("7B")[0])["verified"]
    for folder in (OUT, OUT.parent / EMPTY_CACHE):
        shutil.rmtree(folder, ignore_errors=True)
    (site := OUT.parent / "site").mkdir(parents=True, exist_ok=True)
    phases = phases_of(build, OUT.parent)
    manifest = (OUT / MANIFEST_NAME).read_bytes()

    (site / "sitecustomize.py").write_text(_PRETEND)
    pretending = ["env", f"PYTHONPATH={site}:{Path.cwd()}", f"OMP_NUM_THREADS={MANY_CORES}"]
    cost = run_once([*pretending, *build], OUT, sampling=True)
    has_same_bytes = (OUT / MANIFEST_NAME).read_bytes() == manifest
    shutil.rmtree(OUT)
    return ManyCores(phases, cost.mebibytes, has_same_bytes)


def summary(result: ManyCores) -> str:
    added = sum(sum(phase.serial_seconds) for phase in result.phases)
    return (
        f"Of the 7B Llama's {result.cpu_seconds:.0f} s of CPU time, verified, {added:.0f} s are serial, or "
        f"{result.serial_seconds:.0f} s with its two processes side by side. That gives an estimate of "
        f"{result.seconds:.0f} s on {MANY_CORES} cores, where the usual script takes {_SCRIPT_SECONDS} s. "
        f"With that machine's number of threads, the build took {result.mebibytes:,.0f} MiB."
    )


def targets(result: ManyCores) -> Iterator[Target]:
    yield Target("16 cores: verified time over the script's, estimated", result.seconds / _SCRIPT_SECONDS, 0.8, 0.4)
    yield Target("16 cores' threads: verified memory, MiB", result.mebibytes, 3000)
    yield Target("16 cores' threads: manifests that differ", int(not result.has_same_bytes), 0)
