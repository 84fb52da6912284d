"""Spreads small jobs over the machine's cores."""

import math
import os
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

_BACKGROUND_NICENESS = 5
_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")
# A file is hashed by one thread, which keeps about this many cores busy with making and writing its blocks.
_CORES_FOR_A_FILE, _MOST_FILES_AT_ONCE = 4, 4

_is_in_job = ContextVar("is_in_job", default=False)


@cache
def core_count() -> int:
    """Returns how many cores this process may use, which in a container can be far fewer than the machine has."""
    import psutil

    process = psutil.Process()
    count = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    return min(count, cpu_quota() or count)


def cpu_quota() -> int | None:
    """Returns the container's limit in cores, as `docker run --cpus` sets it, if it has one."""
    quota, _, period = (_CGROUP_QUOTA.read_text() if _CGROUP_QUOTA.exists() else "").partition(" ")
    return math.ceil(int(quota) / int(period)) if quota.isdigit() else None


def files_at_once() -> int:
    """Returns how many large files to write side by side."""
    return max(1, min(core_count() // _CORES_FOR_A_FILE, _MOST_FILES_AT_ONCE))


def _lower_thread_priority() -> None:
    """Lets work that only one core can do, such as a framework's import, go before this thread's."""
    if sys.platform == "linux":  # elsewhere it would apply to the whole process
        os.nice(_BACKGROUND_NICENESS)


@cache
def _pool() -> ThreadPoolExecutor:
    """The thread that hands out jobs runs them too, so the pool leaves a core for it."""
    return ThreadPoolExecutor(max(1, core_count() - 1), "hubtool-core", _lower_thread_priority)


def on_every_core(job: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result, None, None]:
    """Maps `job` over `items` in threads. It works only a little ahead of the caller, so memory stays bounded."""
    if _runs_in_turn(items):
        yield from map(job, items)
        return
    ahead: list[tuple[Item, Future[Result]]] = []

    def take_oldest() -> Result:
        """Runs jobs that have not started instead of sleeping, as a core idles while a thread is being woken."""
        for place, (item, future) in enumerate(ahead):
            if ahead[0][1].done():
                break
            if future.cancel():
                ahead[place] = item, _run_here(job, item)
        _, oldest = ahead.pop(0)
        return oldest.result()

    try:
        for item in items:
            ahead.append((item, _pool().submit(_run_job, job, item)))
            if len(ahead) > 2 * core_count():
                yield take_oldest()
        while ahead:
            yield take_oldest()
    finally:
        for _, future in ahead:  # a job that has started only reads, and may be waiting for a download
            future.cancel()


def for_each(job: Callable[[Item], object], items: Sequence[Item]) -> None:
    """Runs `job` on each item, on every core. It is quicker than `on_every_core`, as it keeps no results."""
    if _runs_in_turn(items):
        for item in items:
            job(item)
        return
    waiting = deque(items)

    def take_jobs() -> None:
        try:
            while True:
                try:
                    item = waiting.popleft()
                except IndexError:
                    return
                _run_job(job, item)
        finally:
            waiting.clear()  # after an error, the other threads stop too

    others = [_pool().submit(take_jobs) for _ in range(min(core_count(), len(items)) - 1)]
    try:
        take_jobs()
    finally:
        started = _cancel_or_wait(others)
    for future in started:
        future.result()


def _runs_in_turn(items: Sequence[object]) -> bool:
    """A job that waited for jobs of its own could hold up the whole pool, so it runs them itself."""
    return len(items) < 2 or _is_in_job.get()


def _run_job(job: Callable[[Item], Result], item: Item) -> Result:
    before = _is_in_job.set(True)
    try:
        return job(item)
    finally:
        _is_in_job.reset(before)


def _run_here(job: Callable[[Item], Result], item: Item) -> Future[Result]:
    """An error is kept for its turn, so that the first in order is raised, whichever thread met it."""
    finished = Future[Result]()
    try:
        finished.set_result(_run_job(job, item))
    except Exception as error:
        finished.set_exception(error)
    return finished


def _cancel_or_wait(futures: Iterable[Future[Result]]) -> list[Future[Result]]:
    """Returns the jobs that had already started."""
    started = [future for future in futures if not future.cancel()]
    if not isinstance(sys.exception(), KeyboardInterrupt):  # a job may be waiting for a download
        wait(started)
    return started


def cached_for_threads(per_file: int) -> Callable[[Callable[[Key], Result]], Callable[[Key], Result]]:
    """Caches what each block of a tensor needs. Threads that ask for the same result wait for the first to make it.

    Only the last `per_file` results for each file being written are kept, or memory would grow with the model. The
    oldest is dropped before a new one is made.
    """

    def decorate(function: Callable[[Key], Result]) -> Callable[[Key], Result]:
        finding_slot = threading.Lock()
        slots: OrderedDict[Key, tuple[threading.Lock, list[Result]]] = OrderedDict()

        @wraps(function)
        def cached(key: Key) -> Result:
            with finding_slot:
                making, made = slots.setdefault(key, (threading.Lock(), []))
                slots.move_to_end(key)
                if len(slots) > per_file * files_at_once():
                    slots.popitem(last=False)
            with making:
                if not made:
                    made.append(function(key))
            return made[0]

        return cached

    return decorate
