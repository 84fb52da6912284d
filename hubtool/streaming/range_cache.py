"""A folder of bounded size that holds some byte ranges of weights on the Hub.

A thread downloads the ranges that readers wait for or will want next, and evicts the others. There are two readers: the
writer of the release, in this process, and a model in a worker. Both go through the layers in order, which is nearly
the order of the tensors' names, so the range to evict is the one that a reader would come to last.

While both read, the one that is ahead waits for the other, so that they share each download. A range that either has
yet to read is evicted only when both are blocked.
"""

import itertools
import os
import queue
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from hubtool.common.errors import HubtoolError
from hubtool.common.progress import step
from hubtool.common.text import natural_order
from hubtool.hub.snapshot import Snapshot
from hubtool.streaming.cached_rows import REQUESTS_FOLDER, CachedRows, polling_interval, take_requests
from hubtool.streaming.remote_shard import ByteRange, RemoteShard
from hubtool.tensors.lazy import LazyTensor, Tensors

_SMALLEST_RANGE_BYTES, _LARGEST_RANGE_BYTES, _RANGES_IN_A_SHARD = 16_384, 64_000_000, 32
_DOWNLOADS_AT_ONCE, _RANGES_READ_AHEAD = 3, 4
# Verification reads each block twice, and where shards are small a block spans several ranges.
_RANGES_IN_USE = 4
# The order within a layer is the model's own, so a reader may still want what lies this share of the cache behind it.
_LOOK_BACK = 0.25
_SECONDS_BETWEEN_PLANS, _SECONDS_TO_STOP, _SECONDS_TO_DELETE = 0.1, 2, 5


@dataclass
class _Reader:
    waiting_for: set[ByteRange] = field(default_factory=set)
    unread: set[ByteRange] = field(default_factory=set)
    """The ranges that the reader is known to need."""
    in_use: deque[ByteRange] = field(default_factory=lambda: deque(maxlen=_RANGES_IN_USE))
    """The last few ranges that the reader requested."""


class RangeCache:
    def __init__(self, snapshot: Snapshot, names: Collection[str], folder: Path) -> None:
        """Downloads only the headers of these safetensors files."""
        with step(f"Reading the headers of {snapshot.repo}"):
            self._shards = [RemoteShard(snapshot, name) for name in names]
        self._label, self._folder = snapshot.repo, folder
        self.size, largest = sum(shard.size for shard in self._shards), max(shard.size for shard in self._shards)
        range_bytes = min(_LARGEST_RANGE_BYTES, max(largest // _RANGES_IN_A_SHARD, _SMALLEST_RANGE_BYTES))
        self._ranges: list[ByteRange] = []
        self.tensors: dict[str, Tensors] = {shard.name: self._split(shard, range_bytes) for shard in self._shards}
        """The tensors of each file."""

        matrices = (part for part in self._ranges if not part.is_vector)
        self._in_order = sorted(matrices, key=lambda part: (natural_order(part.tensor), part.start))
        self._index = {part: index for index, part in enumerate(self._in_order)}
        self._matrix_bytes = 0
        for part in self._in_order:
            part.position = self._matrix_bytes
            self._matrix_bytes += part.size
        # Vectors are small, so their space is reserved from the start and they are never evicted.
        self._used = sum(part.size for part in self._ranges if part.is_vector)
        # A shard is checked whole before it is read, and the layer that it ends in goes on in the next.
        self._capacity = self.min_capacity = min(self.size, self._used + largest + largest // 4)

        self._held: set[ByteRange] = set()  # on the disk, or on the way
        self._downloading: dict[ByteRange, threading.Thread] = {}
        self._readable: set[ByteRange] = set()
        self._finished_downloads: queue.SimpleQueue[ByteRange | Exception] = queue.SimpleQueue()
        self._writer, self._model = _Reader(), _Reader()
        self._model_is_running: Callable[[], bool] | None = None  # set while a release is written
        self._read_in_worker: set[ByteRange] = set()  # the model may start before the writer does
        self._must_check_all = False
        self._failure: Exception | None = None
        self._lock, self._stopping = threading.Lock(), threading.Event()
        (folder / REQUESTS_FOLDER).mkdir(parents=True)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stopping.set()
        self._thread.join()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for download in self._downloading.values():
            download.join(max(0, deadline - time.monotonic()))
        if self._failure and isinstance(error, HubtoolError):  # a reader learns only that downloads stopped
            raise self._failure from None

    def resize(self, capacity: int) -> None:
        with self._lock:
            self._capacity = capacity

    @contextmanager
    def shared_by_writer(self, tensors: Collection[str], model_is_running: Callable[[], bool]) -> Iterator[None]:
        """Shares downloads between this process, which reads `tensors` in order, and a model in a worker."""
        needed = {part for part in self._ranges if part.tensor in tensors}
        with self._lock:
            self._model_is_running, self._writer.unread = model_is_running, needed
            self._model.unread = needed - self._read_in_worker if model_is_running() else set()
        try:
            yield
        finally:
            with self._lock:
                self._model_is_running = None
                self._writer.unread.clear()
                self._writer.in_use.clear()

    def check_remaining(self) -> None:
        """Checks the hashes of the shards of which nothing, or only vectors, was read."""
        if all(shard.is_checked for shard in self._shards):
            return
        self._must_check_all = True
        with step(f"Checking the hashes of {self._label}"):
            while not all(shard.is_checked for shard in self._shards):
                self._thread.join(_SECONDS_BETWEEN_PLANS)
                if self._failure:
                    raise self._failure

    def _split(self, shard: RemoteShard, range_bytes: int) -> dict[str, LazyTensor]:
        """Cuts each tensor into ranges."""
        tensors = {}
        for name, entry in sorted(shard.entries.items(), key=lambda item: item[1].offset):
            boundaries = (*range(0, entry.size, range_bytes), entry.size)
            rows = CachedRows(self._folder, len(self._ranges), boundaries, entry.dtype, entry.width)
            tensors[name] = entry.tensor(name, rows)
            is_vector = len(entry.shape) < 2 and entry.size <= range_bytes // 8
            for start, stop in itertools.pairwise(boundaries):
                part = ByteRange(shard, len(self._ranges), name, entry.offset + start, entry.offset + stop, is_vector)
                shard.ranges.append(part)
                self._ranges.append(part)
        return tensors

    # All that follows runs in the cache's own thread.

    def _serve(self) -> None:
        last_plan = last_event = 0.0
        try:
            for shard in self._shards:
                self._hash_downloaded(shard)
            while not self._stopping.wait(polling_interval(time.monotonic() - last_event)):
                with self._lock:
                    if self._take_requests() or not self._finished_downloads.empty():
                        last_event = time.monotonic()
                    if last_event > last_plan or time.monotonic() - last_plan > _SECONDS_BETWEEN_PLANS:
                        self._take_finished_downloads()
                        self._start_downloads()
                        last_plan = time.monotonic()
        except Exception as error:
            self._failure = error
        finally:
            with suppress(OSError):
                (self._folder / REQUESTS_FOLDER).rename(self._folder / "closed")  # which ends every reader's wait

    def _take_requests(self) -> bool:
        """Records the readers' new requests, and returns whether any reader has moved on to another range."""
        has_moved = False
        for number, process in take_requests(self._folder):
            part = self._ranges[number]
            reader = self._writer if self._model_is_running and process == os.getpid() else self._model
            reader.unread.discard(part)
            if process != os.getpid():
                self._read_in_worker.add(part)
            if not part.is_vector and part not in reader.in_use:
                reader.in_use.append(part)
                has_moved = True
            if part not in self._readable and part not in reader.waiting_for:
                reader.waiting_for.add(part)
                self._make_readable(part)
                has_moved = True
        return has_moved

    def _take_finished_downloads(self) -> None:
        while not self._finished_downloads.empty():
            if isinstance(part := self._finished_downloads.get(), Exception):
                raise part
            del self._downloading[part]
            self._make_readable(part)
            self._hash_downloaded(part.shard)

    def _hash_downloaded(self, shard: RemoteShard) -> None:
        while not shard.is_checked:
            if unhashed := shard.next_to_hash(1):
                if not self._is_on_disk(unhashed[0]):
                    return
                shard.hash_next(self._path(unhashed[0]))
            elif shard.finish_check():
                for part in shard.ranges:
                    self._make_readable(part)
            else:
                for part in shard.ranges:
                    if not part.was_readable:  # one that was read must keep its digest
                        part.digest = None
                    if part in self._held:
                        self._evict(part)

    def _make_readable(self, part: ByteRange) -> None:
        """Gives a range the file name that readers look for, if it has passed its check."""
        is_awaited = part in self._writer.waiting_for or part in self._model.waiting_for
        may_be_read = part.shard.is_checked or (part.is_vector and is_awaited)
        if may_be_read and self._is_on_disk(part) and part not in self._readable:
            self._path(part).replace(self._folder / str(part.number))
            self._readable.add(part)
            part.was_readable = True
            self._writer.waiting_for.discard(part)
            self._model.waiting_for.discard(part)

    def _start_downloads(self) -> None:
        if self._model_is_running and not self._model_is_running():
            self._model.unread.clear()
        awaited = self._writer.waiting_for | self._model.waiting_for
        for wanted, may_evict_any in self._wanted(awaited):
            shard = wanted.shard
            needed = [wanted] if shard.is_checked or wanted.is_vector else shard.next_to_hash(_DOWNLOADS_AT_ONCE)
            for part in [part for part in needed if part not in self._held]:
                if len(self._downloading) >= _DOWNLOADS_AT_ONCE or not self._make_space(part, may_evict_any):
                    return
                self._download(part, is_awaited=part in awaited)

    def _wanted(self, awaited: set[ByteRange]) -> Iterator[tuple[ByteRange, bool]]:
        """Yields ranges to download, the most urgent first, each with whether it may evict one that is still needed."""
        is_running, writer, model = self._model_is_running, self._writer, self._model
        # A reader whose range is on its way will soon go on, and may then free some space.
        writer_is_blocked, model_is_blocked = (
            each.waiting_for.difference(self._downloading) for each in (writer, model)
        )
        all_are_blocked = is_running is None or bool(writer_is_blocked and (model_is_blocked or not is_running()))
        for index, part in enumerate(sorted(awaited, key=lambda part: (not part.is_vector, part.position))):
            yield part, all_are_blocked and index == 0
        if self._must_check_all and (shard := next((each for each in self._shards if not each.is_checked), None)):
            yield from ((part, True) for part in shard.next_to_hash(_DOWNLOADS_AT_ONCE))

        if is_running:
            start = self._index[writer.in_use[-1]] if writer.in_use else 0
            ahead = (part for part in self._in_order[start:] if part in writer.unread and part not in self._readable)
            yield from ((part, False) for part in itertools.islice(ahead, _RANGES_READ_AHEAD))
        elif model.in_use:
            last = model.in_use[-1]
            following = self._in_order[self._index[last] + 1 :][:_RANGES_READ_AHEAD]
            # A range with as many downloads as the one in use was already read in this pass.
            yield from ((part, False) for part in following if part.downloads < last.downloads)

    def _make_space(self, part: ByteRange, may_evict_any: bool) -> bool:
        """Evicts ranges until `part` fits. Returns False, and evicts none, if that cannot be done yet."""
        lacking = self._used + part.size - self._capacity
        if lacking <= 0 or part.is_vector:
            return True
        unhashed = (each for shard in self._shards for each in shard.next_to_hash(_DOWNLOADS_AT_ONCE))
        busy = {*self._downloading, *unhashed}
        priority = {held: self._priority(held) for held in self._held if not (held.is_vector or held in busy)}
        candidates = [held for held in priority if may_evict_any or not priority[held]]
        candidates.sort(key=lambda held: (priority[held], -self._bytes_ahead(held)))
        for count, candidate in enumerate(candidates, 1):
            lacking -= candidate.size
            if lacking <= 0:
                for evicted in candidates[:count]:
                    self._evict(evicted)
                return True
        return False

    def _bytes_ahead(self, part: ByteRange) -> int:
        """Returns how far the reader that wants this range has to go. After the last range, it starts again."""
        is_only_for_model = part in self._model.unread and part not in self._writer.unread
        in_use = self._model.in_use if is_only_for_model else self._writer.in_use or self._model.in_use
        look_back = min(int(self._capacity * _LOOK_BACK), self._matrix_bytes // 4)
        return (part.position - (in_use[-1].position if in_use else 0) + look_back) % self._matrix_bytes

    def _priority(self, part: ByteRange) -> int:
        """Returns how much a range is worth keeping. Zero means that no reader is known to need it."""
        if part in self._writer.in_use or part in self._model.in_use:
            return 3
        # What is outside the numbered layers, such as an embedding that is tied to the head, is read at both ends.
        if part.downloads > 1 and not re.search(r"\.\d+\.", part.tensor):
            return 2
        # The readers rank alike, so that what one needs next outlasts what the other needs much later.
        return 1 if part in self._writer.unread or part in self._model.unread else 0

    def _download(self, part: ByteRange, *, is_awaited: bool) -> None:
        def download(path: Path) -> None:
            try:
                part.shard.download(part, path)
                self._finished_downloads.put(part)
            except Exception as error:
                self._finished_downloads.put(error)

        part.downloads += 1
        self._held.add(part)
        self._used += 0 if part.is_vector else part.size
        if not (self._model_is_running or is_awaited):
            self._model.unread.add(part)
        self._downloading[part] = threading.Thread(target=download, args=(self._path(part),), daemon=True)
        self._downloading[part].start()

    def _evict(self, part: ByteRange) -> None:
        deadline = time.monotonic() + _SECONDS_TO_DELETE
        while self._path(part).exists():
            try:
                self._path(part).unlink()
            except PermissionError:  # Windows cannot delete a file until a reader has finished its block
                if time.monotonic() > deadline:
                    raise
                time.sleep(polling_interval(0))
        self._readable.discard(part)
        self._held.remove(part)
        self._used -= 0 if part.is_vector else part.size

    def _is_on_disk(self, part: ByteRange) -> bool:
        return part in self._held and part not in self._downloading

    def _path(self, part: ByteRange) -> Path:
        return self._folder / (str(part.number) if part in self._readable else f"{part.number}.unchecked")
