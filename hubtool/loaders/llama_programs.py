"""Finds and starts llama.cpp's programs."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hubtool.runtime.errors import InputError
from hubtool.runtime.tether import tethered

LIBRARY, SERVER, QUANTIZER = "llama.cpp", "llama-server", "llama-quantize"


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
        """Once the process has ended."""
        self.log.seek(0)
        return self.log.read().decode(errors="replace")

    def failure(self) -> str:
        status = self.process.wait()
        lines = (re.search(r"(?i)(?:error|failed|GGML_ASSERT).*", line) for line in self.output().splitlines())
        return next((line[0] for line in lines if line), f"it stopped with status {status}")


@contextmanager
def started(name: str, *arguments: str | Path, **settings: str) -> Iterator[Running]:
    """`settings` go into its environment, in place of the user's, which could change what it computes."""
    inherited = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("LLAMA_", "AIP_")) and "TOKEN" not in key.split("_")
    }
    inherited.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # on a busy machine, threads that spin hold each other up
    command = [require_program(name, "This"), *arguments]
    with tempfile.TemporaryFile() as log, tethered(command, environment=inherited | settings, output=log) as process:
        yield Running(process, log)
