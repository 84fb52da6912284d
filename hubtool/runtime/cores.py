"""Spreads small jobs over the machine's cores, and gives their results in order."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from os import cpu_count
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREAD_NAME = "hubtool-core"


@cache
def core_count() -> int:
    """Returns how many cores this process may use, which in a container can be far fewer than the machine has."""
    import psutil

    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else cpu_count() or 1


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), _THREAD_NAME)


def on_every_core(job: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Maps `job` over `items` in threads. It works only a little ahead of the caller, so memory stays bounded."""
    # A job that waited for jobs of its own could hold up the whole pool.
    if len(items) < 2 or threading.current_thread().name.startswith(_THREAD_NAME):
        yield from map(job, items)
        return
    ahead: deque[Future[Result]] = deque()
    try:
        for item in items:
            ahead.append(_pool().submit(job, item))
            if len(ahead) > 2 * core_count():
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        running = [future for future in ahead if not future.cancel()]
        if not isinstance(sys.exception(), KeyboardInterrupt):  # a job may be waiting for a download
            wait(running)
