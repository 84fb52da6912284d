"""Hashes files in the background, several at a time, and shows the progress to whoever has to wait."""

import queue
import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

from hubtool.common.cache import cache_folder, cache_key
from hubtool.common.cores import core_count
from hubtool.common.files import sha256_of, stamp_of, write_atomically
from hubtool.common.progress import Advance, follow, step

_WORTH_REMEMBERING_BYTES = 5_000_000
_MOST_THREADS = 4  # more would only make a disk seek
_SECONDS_UNANNOUNCED = 1


class Hashing:
    """The sha256 of each file, by name. The work starts at once, and never delays the program's exit."""

    def __init__(self, paths: Mapping[str, Path], label: str, *, may_remember: bool = False) -> None:
        """With `may_remember`, a large file is hashed again only if it has changed since an earlier run."""
        self._paths, self._label = paths, label
        self._hash_file = remembered_sha256 if may_remember else sha256_of
        self._sizes = {name: path.stat().st_size for name, path in paths.items()}
        self._bytes_done = dict.fromkeys(paths, 0)
        self._hashes = {name: Future[str]() for name in paths}
        self._waiting: queue.SimpleQueue[str] = queue.SimpleQueue()
        for name in sorted(paths, key=self._sizes.__getitem__, reverse=True):  # so that the threads end together
            self._waiting.put(name)
        for _ in range(min(core_count(), _MOST_THREADS, len(paths))):
            threading.Thread(target=self._hash_waiting_files, daemon=True).start()

    def result(self) -> dict[str, str]:
        if not self._has_ended(_SECONDS_UNANNOUNCED):
            with step(f"Hashing {self._label}", sum(self._sizes.values())) as advance:
                follow(advance, lambda: sum(self._bytes_done.values()), self._has_ended)
        return {name: future.result() for name, future in self._hashes.items()}

    def _has_ended(self, seconds: float) -> bool:
        return not wait(self._hashes.values(), seconds).not_done

    def _hash_waiting_files(self) -> None:
        with suppress(queue.Empty):
            while True:
                name = self._waiting.get_nowait()
                try:
                    self._hashes[name].set_result(self._hash_file(self._paths[name], partial(self._count, name)))
                except Exception as error:
                    self._hashes[name].set_exception(error)

    def _count(self, name: str, size: int) -> None:
        self._bytes_done[name] += size


def remembered_sha256(path: Path, advance: Advance = lambda count: None) -> str:
    """Returns the file's hash. A large file's is cached until its size, inode or either of its times changes."""
    if path.stat().st_size < _WORTH_REMEMBERING_BYTES:
        return sha256_of(path, advance)
    hash_file, stamp = cache_folder("hashes") / cache_key(str(path.resolve())), stamp_of(path)
    prefix = "".join(f"{number} " for number in stamp.status or ())
    if hash_file.exists() and (known := hash_file.read_text()).startswith(prefix):
        return known.removeprefix(prefix)
    sha256 = sha256_of(path, advance)
    if not stamp.is_recent:
        write_atomically(hash_file, (prefix + sha256).encode())
    return sha256
