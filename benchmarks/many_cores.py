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
    largest_shard: float
    """Its share of the weights. That machine writes all four shards side by side."""

    @property
    def cpu_seconds(self) -> float:
        return sum(phase.cpu_seconds for phase in self.phases)

    def serial_seconds(self, share_of_shards: float) -> float:
        """The longest chain of work that one core must do: in each phase, that of the slowest process."""
        return sum(
            max(
                serial + shards * share_of_shards
                for serial, shards in zip(phase.serial_seconds, phase.shard_seconds, strict=True)
            )
            for phase in self.phases
        )

    def seconds(self, share_of_shards: float) -> float:
        serial = self.serial_seconds(share_of_shards)
        return serial + (self.cpu_seconds - serial) / MANY_CORES


def measure() -> ManyCores:
    build = converting(inputs.llama("7B")[0])["verified"]
    for folder in (OUT, OUT.parent / EMPTY_CACHE):
        shutil.rmtree(folder, ignore_errors=True)
    (site := OUT.parent / "site").mkdir(parents=True, exist_ok=True)
    phases = phases_of(build, OUT.parent)
    manifest = (OUT / MANIFEST_NAME).read_bytes()
    shards = [path.stat().st_size for path in OUT.glob("*.safetensors")]

    (site / "sitecustomize.py").write_text(_PRETEND)
    pretending = ["env", f"PYTHONPATH={site}:{Path.cwd()}", f"OMP_NUM_THREADS={MANY_CORES}"]
    cost = run_once([*pretending, *build], OUT, sampling=True)
    has_same_bytes = (OUT / MANIFEST_NAME).read_bytes() == manifest
    shutil.rmtree(OUT)
    return ManyCores(phases, cost.mebibytes, has_same_bytes, max(shards) / sum(shards))


def summary(result: ManyCores) -> str:
    return (
        f"Of the 7B Llama's {result.cpu_seconds:.0f} s of CPU time, verified, the longest serial chain takes "
        f"{result.serial_seconds(result.largest_shard):.0f} s. That gives an estimate of "
        f"{result.seconds(result.largest_shard):.0f} s on {MANY_CORES} cores, or {result.seconds(1):.0f} s if the "
        f"release were one file, where the usual script takes {_SCRIPT_SECONDS} s. "
        f"With that machine's number of threads, the build took {result.mebibytes:,.0f} MiB."
    )


def targets(result: ManyCores) -> Iterator[Target]:
    over_the_script = result.seconds(result.largest_shard) / _SCRIPT_SECONDS
    yield Target("16 cores: verified time over the script's, estimated", over_the_script, 0.8, 0.4)
    yield Target("16 cores' threads: verified memory, MiB", result.mebibytes, 3000)
    yield Target("16 cores' threads: manifests that differ", int(not result.has_same_bytes), 0)
