"""Measures how much CPU time only one core can spend, in a verified build and in the usual script."""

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
from hubtool.runtime.cores import core_count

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
    with _running(command, log) as clocks:
        first = _phase(clocks, folder, lambda: _FIRST_STEP_AFTER_WRITING in log.read_text())
        second = _phase(clocks, folder, lambda: False)
    return [first, second]


def cpu_and_serial_seconds(script: Command, folder: Path) -> tuple[float, float]:
    """Runs a torch script. Its main thread does the serial work, and as much of the rest as each other thread."""
    with _running(script, folder / "script.log") as clocks:
        clocks.follow_until(lambda: False)
    whole, main_thread = clocks.whole.total(), clocks.main_thread.total()
    each_other_thread = (whole - main_thread) / max(1, core_count() - 1)
    return whole, max(0, main_thread - each_other_thread)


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

    def follow_until(self, has_ended: Callable[[], bool]) -> None:
        while self.build.poll() is None and not has_ended():
            self.update()
            time.sleep(0.1)


@contextmanager
def _running(command: Command, log: Path) -> Iterator[_Clocks]:
    with log.open("w") as output, psutil.Popen(command, stdout=output, stderr=output) as process:
        time.sleep(0.1)  # until there is an interpreter to sample
        yield _Clocks(process)
    if process.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{log.read_text()[-2000:]}")


def _phase(clocks: _Clocks, folder: Path, has_ended: Callable[[], bool]) -> Phase:
    whole_before, main_thread_before = clocks.whole.copy(), clocks.main_thread.copy()
    running, with_gil = folder / "running.txt", folder / "gil.txt"
    with _sampling(clocks.build.pid, running), _sampling(clocks.build.pid, with_gil, "--gil"):
        clocks.follow_until(has_ended)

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
