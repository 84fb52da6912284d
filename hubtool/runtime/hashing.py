"""Hashes files in the background, several at a time, and shows the progress to whoever has to wait."""

import queue
import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

from hubtool.runtime.cores import core_count, files_at_once, lower_thread_priority
from hubtool.runtime.files import sha256_of
from hubtool.runtime.progress import step

_MOST_THREADS = 4  # more would only make a disk seek
_SECONDS_UNANNOUNCED, _SECONDS_BETWEEN_UPDATES = 1, 0.1


class Hashing:
    """The sha256 of each file, by name. The work starts at once, and never delays the program's exit."""

    def __init__(self, paths: Mapping[str, Path], label: str) -> None:
        self._paths, self._label = paths, label
        self._sizes = {name: path.stat().st_size for name, path in paths.items()}
        self._bytes_done = dict.fromkeys(paths, 0)
        self._hashes = {name: Future[str]() for name in paths}
        self._waiting: queue.SimpleQueue[str] = queue.SimpleQueue()
        for name in sorted(paths, key=self._sizes.__getitem__, reverse=True):  # so that the threads end together
            self._waiting.put(name)
        self._start_threads(files_at_once())

    def result(self) -> dict[str, str]:
        if not self._waiting.empty():  # the cores have nothing else to do now
            self._start_threads(min(core_count(), _MOST_THREADS) - files_at_once())
        if wait(self._hashes.values(), _SECONDS_UNANNOUNCED).not_done:
            shown = sum(self._bytes_done.values())
            with step(f"Hashing {self._label}", sum(self._sizes.values()) - shown) as advance:
                while wait(self._hashes.values(), _SECONDS_BETWEEN_UPDATES).not_done:
                    done = sum(self._bytes_done.values())
                    advance(done - shown)
                    shown = done
        return {name: future.result() for name, future in self._hashes.items()}

    def _start_threads(self, count: int) -> None:
        for _ in range(count):
            threading.Thread(target=self._hash_waiting_files, daemon=True).start()

    def _hash_waiting_files(self) -> None:
        lower_thread_priority()
        with suppress(queue.Empty):
            while True:
                name = self._waiting.get_nowait()
                try:
                    self._hashes[name].set_result(sha256_of(self._paths[name], partial(self._count, name)))
                except Exception as error:
                    self._hashes[name].set_exception(error)

    def _count(self, name: str, size: int) -> None:
        self._bytes_done[name] += size
