"""Runs several tasks in turns, so that they go through the same data together and can share its downloads."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_wait_for_the_others: ContextVar[Callable[[], None] | None] = ContextVar("wait_for_the_others", default=None)


def in_turns(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Returns each task's result. One task runs at a time, until it calls `end_turn` or returns."""
    running, round_ended = threading.Lock(), threading.Barrier(len(tasks))

    def wait_for_the_others() -> None:
        running.release()
        with suppress(threading.BrokenBarrierError):
            round_ended.wait()
        running.acquire()

    def run(task: Callable[[], T]) -> T:
        _wait_for_the_others.set(wait_for_the_others)
        try:
            with running:
                return task()
        finally:
            round_ended.abort()  # the others must not wait for a task that has ended

    with ThreadPoolExecutor(len(tasks)) as threads:
        return list(threads.map(run, tasks))


def end_turn() -> None:
    """Lets the other tasks of `in_turns` catch up. Anywhere else it does nothing."""
    wait = _wait_for_the_others.get()
    if wait:
        wait()
