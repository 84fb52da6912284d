"""Weights that stay on the Hub, read through a folder of bounded size."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType

from hubtool.checkpoints.window_reader import InPieces
from hubtool.hub.keeper import Keeper
from hubtool.hub.shard import Piece, Shard
from hubtool.hub.snapshot import Snapshot
from hubtool.runtime.errors import HubtoolError
from hubtool.runtime.progress import step
from hubtool.tensors.lazy import LazyTensor

_SMALLEST_PIECE_BYTES, _LARGEST_PIECE_BYTES = 16_384, 64_000_000
_PIECES_IN_A_SHARD = 32


class Window:
    def __init__(self, snapshot: Snapshot, names: Collection[str], folder: Path) -> None:
        """Downloads only the headers of these safetensors files."""
        with step(f"Reading the headers of {snapshot.repo}"):
            self._shards = [Shard(snapshot, name) for name in names]
        self.label, self._folder = snapshot.repo, folder
        self.size, largest = sum(shard.size for shard in self._shards), max(shard.size for shard in self._shards)
        self._piece_bytes = min(_LARGEST_PIECE_BYTES, max(largest // _PIECES_IN_A_SHARD, _SMALLEST_PIECE_BYTES))
        self._pieces: list[Piece] = []
        self.tensors = {shard.name: self._cut(shard) for shard in self._shards}
        """By file."""
        vectors = sum(piece.size for piece in self._pieces if piece.is_vector)
        # A shard is checked whole before it is read, and the layer that it ends in goes on in the next.
        self.least_room = min(self.size, vectors + largest + largest // 4)
        self._keeper = Keeper(folder, self._shards, self._pieces, self.least_room)

    def _cut(self, shard: Shard) -> dict[str, LazyTensor]:
        """A tensor's first piece is small, so that its first rows can be kept as a sample."""
        tensors, first_bytes = {}, self._piece_bytes // 8
        for name, entry in sorted(shard.entries.items(), key=lambda item: item[1].offset):
            cuts = [0, *range(first_bytes, entry.size, self._piece_bytes), entry.size] if entry.size else [0]
            tensors[name] = entry.tensor(
                name, InPieces(self._folder, len(self._pieces), tuple(cuts), entry.dtype, entry.width)
            )
            is_vector = len(entry.shape) < 2 and entry.size <= first_bytes
            for start, stop in itertools.pairwise(cuts):
                piece = Piece(shard, len(self._pieces), name, entry.offset + start, entry.offset + stop, is_vector)
                shard.pieces.append(piece)
                self._pieces.append(piece)
        return tensors

    def __enter__(self) -> "Window":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._keeper.stop()
        if self._keeper.failure and isinstance(error, HubtoolError):  # a reader learns only that downloads stopped
            raise self._keeper.failure from None

    def allow(self, room: int) -> None:
        self._keeper.allow(room)

    def keep_first(self, sizes: Mapping[str, int]) -> None:
        """Keeps so many of the first bytes of each of these tensors on disk, once they are there."""
        self._keeper.keep(
            piece
            for piece in self._pieces
            if piece.start - piece.shard.entries[piece.tensor].offset < sizes.get(piece.tensor, 0)
        )

    @contextmanager
    def read_in_step(self, tensors: Collection[str], model_runs: Callable[[], bool]) -> Iterator[None]:
        """Meanwhile this process reads these tensors in order, and shares their download with a model in a worker."""
        self._keeper.start_writing([piece for piece in self._pieces if piece.tensor in tensors], model_runs)
        try:
            yield
        finally:
            self._keeper.stop_writing()

    def check_the_rest(self) -> None:
        """Holds the shards of which nothing, or only vectors, was read to their hashes too."""
        if not all(shard.is_checked for shard in self._shards):
            with step(f"Checking the hashes of {self.label}"):
                self._keeper.check_every_shard()
