"""The child's side of `workers`: reads calls from the parent, and writes back their results."""

import gc
import os
import pickle
import queue
import signal
import sys
import threading
from contextlib import chdir
from typing import Any, BinaryIO

from hubtool.runtime.errors import HubtoolError, summary_of
from hubtool.runtime.workers import FrameworkError


def _listen(requests: BinaryIO, inbox: "queue.Queue[bytes]") -> None:
    try:
        while True:
            inbox.put(pickle.load(requests))
    finally:
        os._exit(0)  # the parent is gone, perhaps killed, so nobody wants the call in hand


def _answer(request: bytes) -> tuple[HubtoolError | None, Any]:
    try:
        folder, function, args, kwargs = pickle.loads(request)
        with chdir(folder):
            return None, function(*args, **kwargs)
    except HubtoolError as error:
        return error, None
    except Exception as error:
        return FrameworkError(f"{type(error).__name__}: {summary_of(error)}"), None


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.chdir(sys.prefix)
    # TensorFlow imports Keras when it can, which costs a second and is of no use here.
    sys.modules["keras"] = None  # type: ignore[assignment]
    gc.set_threshold(200_000)  # importing a framework makes millions of objects, and none is garbage
    inbox: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    while True:
        pickle.dump(_answer(inbox.get()), replies, protocol=5)
        replies.flush()


if __name__ == "__main__":
    _serve()
