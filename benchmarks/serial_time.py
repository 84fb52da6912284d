"""Measures how much of a verified build's CPU time only one core can spend, with py-spy."""

import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.measure import Command

_SAMPLES_PER_SECOND = 25
_FIRST_STEP_AFTER_WRITING = "Checking names and shapes"
_JOB_FRAME = "_run_job"  # the frame in which a main thread does its share of what every core works on
_WRITER_FRAME = "write_shard"


@dataclass(frozen=True)
class Phase:
    """A part of the build that has to end before the next starts. Its processes run side by side."""

    cpu_seconds: float
    serial_seconds: list[float]
    """For each process: what its main thread does alone, and what all its other work spends holding the GIL."""
    shard_seconds: list[float]
    """For each process: what its main thread spends hashing and writing shards, which is serial within each shard."""


def phases_of(command: Command, folder: Path) -> list[Phase]:
    """Runs the build. Its first phase writes the release and runs the source, and its second runs the release."""
    log = folder / "build.log"
    with log.open("w") as output, psutil.Popen(command, stdout=output, stderr=output) as build:
        time.sleep(0.1)  # until there is an interpreter to sample
        clocks = _Clocks(build)
        first = _phase(clocks, folder, lambda: _FIRST_STEP_AFTER_WRITING in log.read_text())
        second = _phase(clocks, folder, lambda: False)
    if build.returncode:
        raise SystemExit(f"The profiled build failed:\n{log.read_text()[-2000:]}")
    return [first, second]


class _Clocks:
    """The CPU seconds of each process, and of its main thread, as last seen."""

    def __init__(self, build: psutil.Popen) -> None:
        self.build, self.whole, self.main_thread = build, Counter(), Counter()

    def update(self) -> None:
        with suppress(psutil.Error):
            for process in (self.build, *self.build.children(recursive=True)):
                main = next(thread for thread in process.threads() if thread.id == process.pid)
                self.main_thread[process.pid] = main.user_time + main.system_time
                self.whole[process.pid] = sum(process.cpu_times()[:2])


def _phase(clocks: _Clocks, folder: Path, has_ended: Callable[[], bool]) -> Phase:
    whole_before, main_thread_before = clocks.whole.copy(), clocks.main_thread.copy()
    running, with_gil = folder / "running.txt", folder / "gil.txt"
    with _sampling(clocks.build.pid, running), _sampling(clocks.build.pid, with_gil, "--gil"):
        while clocks.build.poll() is None and not has_ended():
            clocks.update()
            time.sleep(0.1)

    in_main_thread = _samples(running, lambda stack: "MainThread" in stack)
    alone = _samples(running, _is_main_thread_alone)
    on_shards = _samples(running, _is_main_thread_on_shard)
    holding_gil = _samples(with_gil, lambda stack: not _is_main_thread_alone(stack))
    serial, shards = [], []
    for process, seconds in (clocks.main_thread - main_thread_before).items():
        samples = in_main_thread[process]
        share_alone, share_on_shards = (alone[process] / samples, on_shards[process] / samples) if samples else (1, 0)
        serial.append(seconds * share_alone + holding_gil[process] / _SAMPLES_PER_SECOND)
        shards.append(seconds * share_on_shards)
    return Phase((clocks.whole - whole_before).total(), serial, shards)


def _is_main_thread_alone(stack: str) -> bool:
    return "MainThread" in stack and _JOB_FRAME not in stack and _WRITER_FRAME not in stack


def _is_main_thread_on_shard(stack: str) -> bool:
    return "MainThread" in stack and _JOB_FRAME not in stack and _WRITER_FRAME in stack


@contextmanager
def _sampling(process: int, stacks: Path, *flags: str) -> Iterator[None]:
    stacks.unlink(missing_ok=True)
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--pid", str(process), "--output", stacks, *flags]
    spy += ["--threads", "--subprocesses", "--nonblocking", "--rate", str(_SAMPLES_PER_SECOND), "--format", "raw"]
    with subprocess.Popen(spy, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as profiler:
        try:
            yield
        finally:
            profiler.send_signal(signal.SIGINT)


def _samples(stacks: Path, is_counted: Callable[[str], bool]) -> Counter[int]:
    """The number of samples, by the id of their process."""
    counts = Counter()
    for line in stacks.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        if is_counted(stack):
            counts[int(re.findall(r"process (\d+)", stack)[-1])] += int(count)
    return counts
