"""Estimates a verified merge of the 7B Llama on 16 cores, from the share of its work that is serial."""

import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import inputs
from benchmarks.jobs import HUBTOOL, OUT
from benchmarks.measure import EMPTY_CACHE, Command, run_once
from benchmarks.targets import MANY_CORES, Target
from hubtool.release.manifest import MANIFEST_NAME

_SCRIPT_SECONDS = 40  # measured on a machine with 16 cores, which has another processor
_SAMPLES_PER_SECOND = 50
_PRETEND = f"import psutil\npsutil.Process.cpu_affinity = lambda self: list(range({MANY_CORES}))\n"


@dataclass(frozen=True)
class ManyCores:
    cpu_seconds: float
    serial_seconds: float
    mebibytes: float
    """Measured with as many threads as on that machine."""
    has_same_bytes: bool

    @property
    def seconds(self) -> float:
        return self.serial_seconds + (self.cpu_seconds - self.serial_seconds) / MANY_CORES


def measure() -> ManyCores:
    cache = f"HUBTOOL_CACHE={OUT.parent / EMPTY_CACHE}"
    build = [HUBTOOL, "convert", inputs.llama("7B")[0], "--out", OUT]
    cpu_seconds, serial_seconds = _profiled(["env", cache, *build])
    manifest = (OUT / MANIFEST_NAME).read_bytes()

    (site := OUT.parent / "site").mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(_PRETEND)
    pretending = ["env", cache, f"PYTHONPATH={site}:{Path.cwd()}", f"OMP_NUM_THREADS={MANY_CORES}"]
    cost = run_once([*pretending, *build], OUT, sampling=True)
    has_same_bytes = (OUT / MANIFEST_NAME).read_bytes() == manifest
    shutil.rmtree(OUT)
    return ManyCores(cpu_seconds, serial_seconds, cost.mebibytes, has_same_bytes)


def _profiled(command: Command) -> tuple[float, float]:
    """All CPU time, and the serial part: each main thread's, and what other threads spend holding the GIL."""
    for folder in (OUT, OUT.parent / EMPTY_CACHE):
        shutil.rmtree(folder, ignore_errors=True)
    stacks = OUT.parent / "stacks.txt"
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--threads", "--subprocesses", "--nonblocking"]
    spy += ["--rate", str(_SAMPLES_PER_SECOND), "--format", "raw", "--output", stacks, "--"]
    whole, in_main_thread = Counter(), Counter()
    with psutil.Popen([*spy, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as profiler:
        while profiler.poll() is None:
            with suppress(psutil.Error):
                for process in profiler.children(recursive=True):
                    main = next(thread for thread in process.threads() if thread.id == process.pid)
                    in_main_thread[process.pid] = main.user_time + main.system_time
                    whole[process.pid] = sum(process.cpu_times()[:2])
            time.sleep(0.1)
    samples = [line.rpartition(" ") for line in stacks.read_text().splitlines()]
    holding_gil = sum(int(count) for stack, _, count in samples if "MainThread" not in stack) / _SAMPLES_PER_SECOND
    return whole.total(), in_main_thread.total() + holding_gil


def summary(result: ManyCores) -> str:
    return (
        f"Of the 7B Llama's {result.cpu_seconds:.0f} s of CPU time, verified, {result.serial_seconds:.0f} s are "
        f"serial. That gives an estimate of {result.seconds:.0f} s on {MANY_CORES} cores, where the usual script takes "
        f"{_SCRIPT_SECONDS} s. With that machine's number of threads, the build took {result.mebibytes:,.0f} MiB."
    )


def targets(result: ManyCores) -> Iterator[Target]:
    yield Target("16 cores: verified time over the script's, estimated", result.seconds / _SCRIPT_SECONDS, 0.8, 0.4)
    yield Target("16 cores' threads: verified memory, MiB", result.mebibytes, 3000)
    yield Target("16 cores' threads: manifests that differ", int(not result.has_same_bytes), 0)
