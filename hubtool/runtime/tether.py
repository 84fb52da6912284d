"""Runs another program so that it cannot outlive hubtool, even a hubtool that is killed."""

import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

# Its input ends when hubtool does, however that comes about.
_WATCHER = "import os, sys\nfor pid in sys.stdin.read().split(): os.kill(int(pid), 9)"


@contextmanager
def tethered(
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
