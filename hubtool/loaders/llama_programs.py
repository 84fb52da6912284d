"""Finds llama.cpp's programs, and starts them so that they cannot outlive hubtool, even a hubtool that is killed."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hubtool.runtime.errors import InputError

LIBRARY, SERVER, QUANTIZER = "llama.cpp", "llama-server", "llama-quantize"
# A script that kills the given processes when its stdin closes, which happens however hubtool exits.
_WATCHER = "import os, sys\nfor pid in sys.stdin.read().split(): os.kill(int(pid), 9)"


def require_program(name: str, purpose: str, alternative: str = "") -> str:
    if path := shutil.which(name):
        return path
    raise InputError(
        f"{purpose} needs llama.cpp's {name}, which is not on PATH. Install it with `conda install -c conda-forge "
        f"llama.cpp`, `brew install llama.cpp` or `winget install llama.cpp`. {alternative}".strip()
    )


@dataclass(frozen=True)
class Running:
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def output(self) -> str:
        """Returns what the process printed. Call it only after the process has ended."""
        self.log.seek(0)
        return self.log.read().decode(errors="replace")

    def failure(self) -> str:
        status = self.process.wait()
        lines = (re.search(r"(?i)(?:error|failed|GGML_ASSERT).*", line) for line in self.output().splitlines())
        return next((line[0] for line in lines if line), f"it stopped with status {status}")


@contextmanager
def started(name: str, *arguments: str | Path, **settings: str) -> Iterator[Running]:
    """Starts a program, with `settings` in its environment in place of the user's, which could change its results."""
    inherited = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("LLAMA_", "AIP_")) and "TOKEN" not in key.split("_")
    }
    inherited.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # on a busy machine, threads that spin hold each other up
    command = [require_program(name, "This"), *arguments]
    with (
        tempfile.TemporaryFile() as log,
        _killed_with_hubtool(command, environment=inherited | settings, output=log) as process,
    ):
        yield Running(process, log)


@contextmanager
def _killed_with_hubtool(
    command: Sequence[str | Path], *, environment: Mapping[str, str], output: IO[bytes]
) -> Iterator[subprocess.Popen[bytes]]:
    with ExitStack() as stack:
        # In a session of its own, so that a signal to the whole job does not take it away first.
        watch = [sys.executable, "-I", "-S", "-c", _WATCHER]
        quiet = subprocess.DEVNULL
        watcher = subprocess.Popen(watch, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
        stack.enter_context(watcher)
        stack.callback(watcher.kill)
        process = stack.enter_context(
            subprocess.Popen(command, stdin=quiet, stdout=output, stderr=output, env=environment)
        )
        stack.callback(process.kill)
        assert watcher.stdin
        watcher.stdin.write(b"%d\n" % process.pid)
        watcher.stdin.flush()
        yield process
