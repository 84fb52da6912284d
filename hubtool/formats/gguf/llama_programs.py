"""Finds llama.cpp's programs, and starts them so that they cannot outlive hubtool, even a hubtool that is killed."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from hubtool.common.errors import InputError

LIBRARY, SERVER, QUANTIZER = "llama.cpp", "llama-server", "llama-quantize"
IMATRIX = "llama-imatrix"
_BUILD_IN_VERSION = r"(?:^|build |\bb)(\d{4,})\b"
# A script that kills the given processes when its stdin closes, which happens however hubtool exits.
_WATCHER = "import os, sys\nfor pid in sys.stdin.read().split(): getattr(os, 'killpg', os.kill)(int(pid), 9)"

OLDEST_BUILD, _FLAG_OF_OLDEST = 9222, "--no-ui"


def require_program(name: str, purpose: str, alternative: str = "") -> str:
    if path := shutil.which(name):
        return path
    raise InputError(
        f"{purpose} needs llama.cpp's {name}, which is not on PATH. Install it with `conda install -c conda-forge "
        f"llama.cpp`, `brew install llama.cpp` or `winget install llama.cpp`. {alternative}".strip()
    )


def version_of_server() -> str:
    """Returns llama-server's version. Raises if it is too old to tell a right file from a wrong one."""
    version = _stated_version()
    build = re.search(_BUILD_IN_VERSION, version)
    # conda-forge's builds state no real number, so they are known by a flag that came with that build.
    if not (int(build[1]) >= OLDEST_BUILD if build else _FLAG_OF_OLDEST in output_of(SERVER, "--help")):
        raise InputError(
            f"This llama.cpp, version {version}, is older than build {OLDEST_BUILD}, and would fail correct files. "
            f"Get a newer one: `conda install -c conda-forge 'llama.cpp>={OLDEST_BUILD}'`, `brew upgrade llama.cpp` "
            "or `winget upgrade llama.cpp`."
        )
    return version


def installed_build() -> int | None:
    """Returns the number of llama.cpp's build, which conda-forge's programs have only in their package's name."""
    server = shutil.which(SERVER)
    if server is None:
        return None
    stated = re.search(_BUILD_IN_VERSION, _stated_version())
    records = (path for folder in Path(server).resolve().parents for path in folder.glob("conda-meta/llama.cpp-*.json"))
    found = stated or re.match(r"llama\.cpp-(\d+)-", next(records, Path()).name)
    return int(found[1]) if found else None


def _stated_version() -> str:
    found = re.search(r"version: (.+)", output_of(SERVER, "--version"))
    return found[1].strip() if found else "unknown"


def output_of(name: str, flag: str, **settings: str) -> str:
    with started(name, flag, settings=settings) as running:
        running.process.wait()
        return running.output()


@dataclass(frozen=True)
class Running:
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def output(self) -> str:
        """Returns what the process printed. Call it only after the process has ended."""
        self.log.seek(0)
        return self.log.read().decode(errors="replace")

    def address(self) -> str | None:
        """Returns where the process listens, if it does yet. So no other program can be taken for it."""
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            launched = psutil.Process(self.process.pid)
            for process in (launched, *launched.children(recursive=True)):
                for socket in process.net_connections("tcp4"):
                    if socket.status == psutil.CONN_LISTEN:
                        return f"{socket.laddr.ip}:{socket.laddr.port}"
        return None

    def failure(self) -> str:
        status = self.process.wait()
        lines = (re.search(r"(?i)(?:error|failed|GGML_ASSERT).*", line) for line in self.output().splitlines())
        return next((line[0] for line in lines if line), f"it stopped with status {status}")


@contextmanager
def started(
    name: str, *arguments: str | Path, cwd: Path | None = None, settings: Mapping[str, str] | None = None
) -> Iterator[Running]:
    """Starts a program, with `settings` in its environment in place of the user's, which could change its results."""
    inherited = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("LLAMA_", "AIP_", "OLLAMA_")) and "TOKEN" not in key.split("_")
    }
    inherited.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # on a busy machine, threads that spin hold each other up
    command = [Path(require_program(name, "This")).absolute(), *arguments]
    with (
        tempfile.TemporaryFile() as log,
        tempfile.TemporaryDirectory() as empty,  # newer builds read a config.ini from the user's folder of settings
        _killed_with_hubtool(
            command,
            environment=inherited | {"XDG_CONFIG_HOME": empty, "APPDATA": empty} | dict(settings or {}),
            output=log,
            cwd=cwd,
        ) as process,
    ):
        yield Running(process, log)


@contextmanager
def _killed_with_hubtool(
    command: Sequence[str | Path], *, environment: Mapping[str, str], output: IO[bytes], cwd: Path | None
) -> Iterator[subprocess.Popen[bytes]]:
    with ExitStack() as stack:
        # In a session of its own, so that a signal to the whole job does not take it away first.
        watch = [sys.executable, "-I", "-S", "-c", _WATCHER]
        quiet = subprocess.DEVNULL
        watcher = subprocess.Popen(watch, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
        stack.enter_context(watcher)
        stack.callback(watcher.kill)
        process = stack.enter_context(
            subprocess.Popen(
                command, stdin=quiet, stdout=output, stderr=output, env=environment, cwd=cwd, start_new_session=True
            )
        )
        stack.callback(_kill_with_children, process)
        assert watcher.stdin
        watcher.stdin.write(b"%d\n" % process.pid)
        watcher.stdin.flush()
        yield process


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    """Kills a program, and any that it started, as Ollama starts one for each model."""
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
    process.kill()
