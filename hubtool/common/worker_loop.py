"""The child's side of `workers`: reads calls from the parent, and writes back their results."""

import gc
import logging
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from hubtool.common.errors import HubtoolError, summary_of
from hubtool.common.progress import Advance, Display, ShowLayers, displayed_by, log
from hubtool.common.resources import memory_for
from hubtool.common.workers import FrameworkError, WorkerBug

_OUR_CODE = Path(__file__).parents[1]


def _listen(requests: BinaryIO, inbox: "queue.Queue[bytes]") -> None:
    try:
        while True:
            inbox.put(pickle.load(requests))
    finally:
        os._exit(0)  # the parent is gone, perhaps killed, so the current call's result is not needed


def _answer(request: bytes) -> tuple[Any, ...]:
    try:
        folder, os.environ["HUBTOOL_MEMORY"], function, args, kwargs = pickle.loads(request)
        with chdir(folder), memory_for("a framework was running"):
            return "result", function(*args, **kwargs)
    except Exception as error:
        return "error", _portable_error(error), traceback.format_exc()


def _portable_error(error: Exception) -> Exception:
    """Returns an error that the parent can unpickle without importing the library that raised it."""
    if isinstance(error, HubtoolError):
        return error
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, error.filename)
    place, cause = traceback.extract_tb(error.__traceback__)[-1], f"{type(error).__name__}: {summary_of(error)}"
    if Path(place.filename).is_relative_to(_OUR_CODE):
        return WorkerBug(f"{cause}, at {Path(place.filename).name}:{place.lineno}")
    return FrameworkError(cause)


class _ParentPipe(Display, logging.Handler):
    """Sends results, log records and progress to the parent process."""

    def __init__(self, replies: BinaryIO) -> None:
        logging.Handler.__init__(self)
        self._replies, self._sending = replies, threading.Lock()

    def send(self, *message: object) -> None:
        with self._sending:
            pickle.dump(message, self._replies, protocol=5)
            self._replies.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.levelno, record.getMessage())

    @contextmanager
    def bytes_step(self, description: str, total_bytes: int | None) -> Iterator[Advance]:
        yield partial(self.send, "bytes")

    @contextmanager
    def layers_step(self, description: str, unit: str) -> Iterator[ShowLayers]:
        yield partial(self.send, "layers", unit)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.chdir(sys.prefix)
    sys.modules.update(dict.fromkeys(sys.argv[1:]))  # type: ignore[arg-type]  # importing these now fails
    gc.set_threshold(1_000_000)  # importing a framework makes millions of objects, and none is garbage
    inbox: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    parent = _ParentPipe(replies)
    log.addHandler(parent)
    log.setLevel(logging.INFO)
    with displayed_by(parent):
        while True:
            parent.send(*_answer(inbox.get()))


if __name__ == "__main__":
    _serve()
