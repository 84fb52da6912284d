"""Runs commands in turn, and measures each as a whole process with its children."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

Command = Sequence[str | Path]
EMPTY_CACHE = "empty-cache"
"""A folder beside the output that is removed before each run, for a command that must remember nothing."""
_SAMPLE_SECONDS, _SAMPLES_BETWEEN_LISTINGS = 0.01, 20


@dataclass(frozen=True)
class Cost:
    seconds: float
    mebibytes: float
    spare_megabytes: float = 0
    """The most disk that it held beyond what it left."""
    unmapped_mebibytes: float = 0


def measure_in_turn(commands: dict[str, Command], out: Path, rounds: int) -> dict[str, Cost]:
    """Sampling gets a round of its own, which also warms the caches. With no other round, it gives the time too."""
    costs = {name: run_once(command, out, sampling=True) for name, command in commands.items()}
    timed = [{name: run_once(command, out).seconds for name, command in commands.items()} for _ in range(rounds)]
    shutil.rmtree(out, ignore_errors=True)
    if not timed:
        return costs
    return {name: replace(cost, seconds=statistics.median(one[name] for one in timed)) for name, cost in costs.items()}


def run_once(command: Command, out: Path, *, sampling: bool = False) -> Cost:
    """Caches and temporary files go beside `out`, so that they are counted."""
    shutil.rmtree(out, ignore_errors=True)
    shutil.rmtree(out.parent / EMPTY_CACHE, ignore_errors=True)
    (temporary := out.parent / "temporary").mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"HUBTOOL_CACHE": str(out.parent / "cache"), "TMPDIR": str(temporary)}
    os.sync()
    memory = unmapped = disk = samples = 0
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
        while sampling and process.poll() is None:
            with suppress(psutil.Error):
                if samples % _SAMPLES_BETWEEN_LISTINGS == 0:
                    parent, disk = psutil.Process(process.pid), max(disk, _bytes_under(out.parent))
                    family = [parent, *parent.children(recursive=True)]
                resident, mapped = map(sum, zip(*map(_resident_bytes, family), strict=True))
                memory, unmapped = max(memory, resident), max(unmapped, resident - mapped)
            samples += 1
            time.sleep(_SAMPLE_SECONDS)
        if process.wait():
            log.seek(0)
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{log.read().decode(errors='replace')[-2000:]}")
        seconds = time.perf_counter() - start
    return Cost(seconds, memory / 2**20, max(disk - _bytes_under(out.parent), 0) / 1e6, unmapped / 2**20)


def _resident_bytes(process: psutil.Process) -> tuple[int, int]:
    """All that is resident, and the part that is mapped from files, which only Linux tells."""
    with suppress(psutil.Error):
        memory = process.memory_info()
        return memory.rss, getattr(memory, "shared", 0)
    return 0, 0


def _bytes_under(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total
