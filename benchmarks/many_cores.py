"""Estimates a verified merge of the 7B Llama on 16 cores, and the usual script's, from their serial work."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import inputs
from benchmarks.jobs import OUT, converting, usual_merge
from benchmarks.measure import EMPTY_CACHE, run_once
from benchmarks.serial_time import Phase, cpu_and_serial_seconds, phases_of
from benchmarks.targets import MANY_CORES, Target
from hubtool.release.manifest import MANIFEST_NAME

_SCRIPT_SECONDS_ELSEWHERE = 40  # measured on a machine with 16 cores, which has another processor
_PRETEND = f"import psutil\npsutil.Process.cpu_affinity = lambda self: list(range({MANY_CORES}))\n"


def _on_many_cores(cpu_seconds: float, serial_seconds: float) -> float:
    return serial_seconds + (cpu_seconds - serial_seconds) / MANY_CORES


@dataclass(frozen=True)
class ManyCores:
    phases: list[Phase]
    mebibytes: float
    """Measured with as many threads as on that machine."""
    has_same_bytes: bool
    largest_shard: float
    """Its share of the weights. That machine writes all four shards side by side."""
    script_cpu_seconds: float
    script_serial_seconds: float

    @property
    def script_seconds(self) -> float:
        return _on_many_cores(self.script_cpu_seconds, self.script_serial_seconds)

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
        return _on_many_cores(self.cpu_seconds, self.serial_seconds(share_of_shards))


def measure() -> ManyCores:
    adapter, _ = inputs.llama("7B")
    build = converting(adapter)["verified"]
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

    script_cpu, script_serial = cpu_and_serial_seconds(usual_merge(adapter), OUT.parent)
    shutil.rmtree(OUT)
    return ManyCores(phases, cost.mebibytes, has_same_bytes, max(shards) / sum(shards), script_cpu, script_serial)


def summary(result: ManyCores) -> str:
    seconds = result.seconds(result.largest_shard)
    return (
        f"Of the 7B Llama's {result.cpu_seconds:.0f} s of CPU time, verified, the longest serial chain takes "
        f"{result.serial_seconds(result.largest_shard):.0f} s. That gives an estimate of {seconds:.0f} s on "
        f"{MANY_CORES} such cores, or {result.seconds(1):.0f} s if the release were one file. Of the usual script's "
        f"{result.script_cpu_seconds:.0f} s, {result.script_serial_seconds:.0f} s are serial, which gives "
        f"{result.script_seconds:.0f} s. On {MANY_CORES} cores of another processor the script was timed at "
        f"{_SCRIPT_SECONDS_ELSEWHERE} s, and hubtool's estimate is {seconds / _SCRIPT_SECONDS_ELSEWHERE:.2f} times "
        f"that. With {MANY_CORES} cores' threads, the build took {result.mebibytes:,.0f} MiB."
    )


def targets(result: ManyCores) -> Iterator[Target]:
    over_the_script = result.seconds(result.largest_shard) / result.script_seconds
    yield Target("16 cores: verified time over the script's, estimated", over_the_script, 0.8, 0.4)
    yield Target("16 cores' threads: verified memory, MiB", result.mebibytes, 3000)
    yield Target("16 cores' threads: manifests that differ", int(not result.has_same_bytes), 0)
