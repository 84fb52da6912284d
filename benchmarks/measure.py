"""Runs commands in turn, and measures each as a whole process with its children."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

Command = Sequence[str | Path]
_SAMPLE_SECONDS = 0.005


@dataclass(frozen=True)
class Cost:
    seconds: float
    mebibytes: float


def measure_in_turn(commands: dict[str, Command], out: Path, rounds: int) -> dict[str, Cost]:
    """Sampling memory takes time from the process, so it gets a round of its own, which also warms the caches."""
    memory = {name: run_once(command, out, sampling=True).mebibytes for name, command in commands.items()}
    timed = [{name: run_once(command, out).seconds for name, command in commands.items()} for _ in range(rounds)]
    shutil.rmtree(out, ignore_errors=True)
    return {name: Cost(statistics.median(one[name] for one in timed), memory[name]) for name in commands}


def run_once(command: Command, out: Path, *, sampling: bool = False) -> Cost:
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    peak, start = 0, time.perf_counter()
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        while sampling and process.poll() is None:
            peak = max(peak, _resident_bytes(process.pid))
            time.sleep(_SAMPLE_SECONDS)
        if process.wait():
            log.seek(0)
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{log.read().decode(errors='replace')[-2000:]}")
        return Cost(time.perf_counter() - start, peak / 2**20)


def _resident_bytes(pid: int) -> int:
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        return sum(process.memory_info().rss for process in (parent, *parent.children(recursive=True)))
    return 0
