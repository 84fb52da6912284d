"""The thread behind a window: downloads the pieces that readers wait for or will want next, and drops the others.

While a release is written and a model is run, the one that is ahead waits for the other, so that both use one download.
A piece that either is yet to read is dropped only when both are stuck.
"""

import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from hubtool.checkpoints.window_reader import NOTES, pause_after, take_notes
from hubtool.hub.shard import Piece, Shard
from hubtool.hub.shelf import Shelf

_DOWNLOADS_AT_ONCE = 3
_PIECES_READ_AHEAD = 4
_SECONDS_BETWEEN_PLANS = 0.1
_SECONDS_TO_STOP = 2


class Keeper:
    def __init__(self, folder: Path, shards: list[Shard], pieces: list[Piece], room: int) -> None:
        (folder / NOTES).mkdir(parents=True)
        self._folder, self._shards, self._pieces, self._shelf = folder, shards, pieces, Shelf(pieces, room)
        self._coming: dict[Piece, threading.Thread] = {}
        self._arrivals: queue.SimpleQueue[Piece | Exception] = queue.SimpleQueue()
        self._ready: set[Piece] = set()
        self._writer_awaits: set[Piece] = set()
        self._model_awaits: set[Piece] = set()
        self._model_runs: Callable[[], bool] | None = None  # set while a release is written
        self._checks_all = False
        self.failure: Exception | None = None
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def allow(self, room: int) -> None:
        with self._lock:
            self._shelf.room = room

    def keep(self, pieces: Iterable[Piece]) -> None:
        with self._lock:
            self._shelf.kept.update(pieces)

    def start_writing(self, pieces: list[Piece], model_runs: Callable[[], bool]) -> None:
        with self._lock:
            self._model_runs, self._shelf.owed_to_writer = model_runs, set(pieces)
            self._shelf.owed_to_model = set(pieces) if model_runs() else set()

    def stop_writing(self) -> None:
        with self._lock:
            self._model_runs = None
            self._shelf.stop_writing()

    def check_every_shard(self) -> None:
        self._checks_all = True
        while not all(shard.is_checked for shard in self._shards):
            self._thread.join(_SECONDS_BETWEEN_PLANS)
            if self.failure:
                raise self.failure

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for download in self._coming.values():
            download.join(max(0, deadline - time.monotonic()))

    def _run(self) -> None:
        last_plan = last_news = 0.0
        try:
            for shard in self._shards:
                self._hash_what_has_arrived(shard)
            while not self._stopping.wait(pause_after(time.monotonic() - last_news)):
                with self._lock:
                    if self._hear_readers() or not self._arrivals.empty():
                        last_news = time.monotonic()
                    if last_news > last_plan or time.monotonic() - last_plan > _SECONDS_BETWEEN_PLANS:
                        self._take_arrivals()
                        self._start_downloads()
                        last_plan = time.monotonic()
        except Exception as error:
            self.failure = error
        finally:
            with suppress(OSError):
                (self._folder / NOTES).rename(self._folder / "closed")  # which ends every reader's wait

    def _hear_readers(self) -> bool:
        """Whether any has turned to another piece."""
        has_news = False
        for number, process in take_notes(self._folder):
            piece, is_writer = self._pieces[number], self._model_runs is not None and process == os.getpid()
            has_news |= self._shelf.note_use(piece, by_writer=is_writer)
            awaits = self._writer_awaits if is_writer else self._model_awaits
            if piece not in self._ready and piece not in awaits:
                awaits.add(piece)
                self._give_out(piece)
                has_news = True
        return has_news

    def _take_arrivals(self) -> None:
        while not self._arrivals.empty():
            if isinstance(piece := self._arrivals.get(), Exception):
                raise piece
            del self._coming[piece]
            self._give_out(piece)
            self._hash_what_has_arrived(piece.shard)

    def _hash_what_has_arrived(self, shard: Shard) -> None:
        while not shard.is_checked:
            if shard.hashed < len(shard.pieces):
                if not self._is_on_disk(piece := shard.pieces[shard.hashed]):
                    return
                shard.hash_next(self._path(piece))
            elif shard.passes():
                for piece in shard.pieces:
                    self._give_out(piece)
            else:
                for piece in shard.pieces:
                    if piece not in self._ready:  # or it has been read, and must come the same again
                        piece.digest = None
                    if piece in self._shelf.held:
                        self._drop(piece)

    def _give_out(self, piece: Piece) -> None:
        is_awaited = piece in self._writer_awaits or piece in self._model_awaits
        may_be_read = piece.shard.is_checked or (piece.is_vector and is_awaited)
        if may_be_read and self._is_on_disk(piece) and piece not in self._ready:
            self._path(piece).replace(self._folder / str(piece.number))
            self._ready.add(piece)
            self._writer_awaits.discard(piece)
            self._model_awaits.discard(piece)

    def _start_downloads(self) -> None:
        if self._model_runs and not self._model_runs():
            self._shelf.owed_to_model.clear()
        awaited = self._writer_awaits | self._model_awaits
        for wanted, by_force in self._wishes(awaited):
            for piece in self._needed_for(wanted):
                if len(self._coming) >= _DOWNLOADS_AT_ONCE:
                    return
                unhashed = (held for shard in self._shards for held in shard.next_to_hash(_DOWNLOADS_AT_ONCE))
                victims = self._shelf.victims(piece, {*self._coming, *unhashed}, by_force=by_force)
                if victims is None:
                    return
                for victim in victims:
                    self._drop(victim)
                self._download(piece, is_awaited=piece in awaited)

    def _wishes(self, awaited: set[Piece]) -> Iterator[tuple[Piece, bool]]:
        """The most urgent first, each with whether to make room for it by force."""
        runs = self._model_runs
        all_are_stuck = runs is None or bool(self._writer_awaits and (self._model_awaits or not runs()))
        in_turn = sorted(awaited, key=lambda piece: (not piece.is_vector, piece.position))
        for index, piece in enumerate(in_turn):
            yield piece, all_are_stuck and index == 0
        if self._checks_all and (shard := next((shard for shard in self._shards if not shard.is_checked), None)):
            yield from ((piece, True) for piece in shard.next_to_hash(_DOWNLOADS_AT_ONCE))
        if runs:
            ahead = (piece for piece in self._shelf.ahead_of_writer() if piece not in self._ready)
            yield from ((piece, False) for piece in itertools.islice(ahead, _PIECES_READ_AHEAD))
        else:
            yield from ((piece, False) for piece in self._shelf.ahead_of_model(_PIECES_READ_AHEAD))

    def _needed_for(self, piece: Piece) -> list[Piece]:
        shard = piece.shard
        needed = [piece] if shard.is_checked or piece.is_vector else shard.next_to_hash(_DOWNLOADS_AT_ONCE)
        return [piece for piece in needed if piece not in self._shelf.held]

    def _download(self, piece: Piece, *, is_awaited: bool) -> None:
        def download(path: Path) -> None:
            try:
                piece.shard.download(piece, path)
                self._arrivals.put(piece)
            except Exception as error:
                self._arrivals.put(error)

        self._shelf.add(piece)
        if not (self._model_runs or is_awaited):
            self._shelf.owed_to_model.add(piece)
        self._coming[piece] = threading.Thread(target=download, args=(self._path(piece),), daemon=True)
        self._coming[piece].start()

    def _drop(self, piece: Piece) -> None:
        while self._path(piece).exists():
            with suppress(PermissionError):  # Windows waits for a reader to finish its block
                self._path(piece).unlink()
        self._ready.discard(piece)
        self._shelf.remove(piece)

    def _is_on_disk(self, piece: Piece) -> bool:
        return piece in self._shelf.held and piece not in self._coming

    def _path(self, piece: Piece) -> Path:
        return self._folder / (str(piece.number) if piece in self._ready else f"{piece.number}.unchecked")
