"""A safetensors file on the Hub, cut into pieces, and the check of those pieces against the file's hash.

The first time, pieces are downloaded in the file's order and hashed as one. Each piece's own digest is kept, and
vouches for it when it is downloaded again.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx2

from hubtool.checkpoints.safetensors_reader import Entry, header_length, parse_header
from hubtool.hub.ranges import Ranges
from hubtool.hub.snapshot import DOWNLOAD_ATTEMPTS, Snapshot, keeps_arriving_corrupt
from hubtool.runtime.errors import InputError
from hubtool.runtime.files import CHUNK_BYTES
from hubtool.runtime.progress import log


@dataclass(eq=False)
class Piece:
    shard: "Shard" = field(repr=False)
    number: int
    tensor: str
    start: int
    stop: int
    is_vector: bool
    """Models read these as they load, from every shard, so they are given out before their shard is checked."""
    digest: bytes | None = None
    downloads: int = 0
    position: int = 0
    """How many bytes come before it, with all tensors in the order of their names."""

    @property
    def size(self) -> int:
        return self.stop - self.start


class Shard:
    def __init__(self, snapshot: Snapshot, name: str) -> None:
        """Reads the header."""
        self.snapshot, self.name, self.size = snapshot, name, snapshot.files[name].size
        self.label = f"{name} of {snapshot.repo}"
        self._ranges = Ranges(snapshot, name)
        self._header, self.entries = self._read_header()
        self.pieces: list[Piece] = []
        self.hashed, self.is_checked, self._failures = 0, False, 0
        self._digest = hashlib.sha256(self._header)

    def _read_header(self) -> tuple[bytes, dict[str, Entry]]:
        def read(start: int, stop: int) -> bytes:
            return self.snapshot.hub.call(f"read {self.label}", lambda: b"".join(self._ranges.chunks(start, stop)))

        def attempt() -> tuple[bytes, dict[str, Entry]]:
            length = read(0, min(8, self.size))
            text = read(8, 8 + header_length(length, self.size, self.label))
            return length + text, parse_header(text, self.size, self.label)

        with suppress(InputError):  # it may have been spoilt on the way
            return attempt()
        return attempt()

    def download(self, piece: Piece, path: Path) -> None:
        """May run for several pieces at once."""

        def transfer() -> bytes:
            digest = hashlib.sha256()
            with path.open("wb") as file:
                for chunk in self._ranges.chunks(piece.start, piece.stop):
                    digest.update(chunk)
                    file.write(chunk)
                if file.tell() != piece.size:
                    raise httpx2.ReadError("the reply has the wrong length")
            return digest.digest()

        for _ in range(DOWNLOAD_ATTEMPTS):
            digest = self.snapshot.hub.call(f"download {self.label}", transfer)
            if piece.digest in (None, digest):
                piece.digest = digest
                return
            log.warning(f"A part of {self.label} did not match its hash, and is downloaded again.")
        raise keeps_arriving_corrupt(self.label)

    def next_to_hash(self, count: int) -> list[Piece]:
        return self.pieces[self.hashed : self.hashed + count]

    def hash_next(self, path: Path) -> None:
        """`path` holds `pieces[hashed]`."""
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                self._digest.update(chunk)
        self.hashed += 1

    def passes(self) -> bool:
        """To be asked once every piece is hashed. If it does not, the hashing starts again."""
        self.is_checked = self._digest.hexdigest() == self.snapshot.files[self.name].sha256
        if not self.is_checked:
            self._failures += 1
            if self._failures == DOWNLOAD_ATTEMPTS:
                raise keeps_arriving_corrupt(self.label)
            log.warning(f"{self.label} did not match the Hub's hash, and is downloaded again.")
            self.hashed, self._digest = 0, hashlib.sha256(self._header)
        return self.is_checked
