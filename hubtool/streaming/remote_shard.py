"""A safetensors file on the Hub: downloads its byte ranges, and checks them against the file's hash.

The first time, ranges are downloaded in the file's order and hashed as one. Each range's own digest is kept, and checks
it when it is downloaded again.
"""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import httpx2
from huggingface_hub import HfFileMetadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from hubtool.checkpoints.safetensors_reader import Entry, header_length, parse_header
from hubtool.common.errors import HubError, InputError
from hubtool.common.files import CHUNK_BYTES
from hubtool.common.progress import log
from hubtool.hub import client_internals
from hubtool.hub.snapshot import DOWNLOAD_ATTEMPTS, Snapshot, keeps_arriving_corrupt


@dataclass(eq=False)
class ByteRange:
    """A part of one tensor, by its offsets in the file."""

    shard: "RemoteShard" = field(repr=False)
    number: int
    tensor: str
    start: int
    stop: int
    is_vector: bool
    """Whether it is a small vector. Models read those of every shard on loading, before the shard is checked."""
    digest: bytes | None = None
    was_readable: bool = False
    downloads: int = 0
    position: int = 0
    """The number of bytes before this range, with all tensors in the order of their names."""

    @property
    def size(self) -> int:
        return self.stop - self.start


class RemoteShard:
    def __init__(self, snapshot: Snapshot, name: str) -> None:
        """Downloads only the file's header."""
        self.name, self.size, self.label = name, snapshot.files[name].size, f"{name} of {snapshot.repo}"
        self._hub, self._sha256 = snapshot.hub, snapshot.files[name].sha256
        self._url = hf_hub_url(snapshot.repo, name, revision=snapshot.commit, endpoint=snapshot.hub.endpoint)
        self._from_xet: client_internals.XetRanges | None = None
        self._header, self.entries = self._read_header()
        self.ranges: list[ByteRange] = []
        self.is_checked = False
        self._hashed, self._digest, self._failures = 0, hashlib.sha256(self._header), 0

    def download(self, part: ByteRange, path: Path) -> None:
        """Downloads a range to `path`, and checks it against its digest if it has one. Calls may overlap."""

        def transfer() -> bytes:
            digest = hashlib.sha256()
            with path.open("wb") as file:
                for chunk in self._chunks(part.start, part.stop):
                    digest.update(chunk)
                    file.write(chunk)
                if file.tell() != part.size:
                    raise httpx2.ReadError("the reply has the wrong length")
            return digest.digest()

        for _ in range(DOWNLOAD_ATTEMPTS):
            digest = self._hub.call(f"download {self.label}", transfer)
            if part.digest in (None, digest):
                part.digest = digest
                return
            log.warning(f"A part of {self.label} did not match its hash, and is downloaded again.")
        raise keeps_arriving_corrupt(self.label)

    def next_to_hash(self, count: int) -> list[ByteRange]:
        return self.ranges[self._hashed : self._hashed + count]

    def hash_next(self, path: Path) -> None:
        """Adds the first range of `next_to_hash`, which is in `path`, to the file's hash."""
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                self._digest.update(chunk)
        self._hashed += 1

    def finish_check(self) -> bool:
        """Returns whether the hash of all ranges matches the file's. If it does not, hashing starts again."""
        self.is_checked = self._digest.hexdigest() == self._sha256
        if not self.is_checked:
            self._failures += 1
            if self._failures == DOWNLOAD_ATTEMPTS:
                raise keeps_arriving_corrupt(self.label)
            log.warning(f"{self.label} did not match the Hub's hash, and is downloaded again.")
            self._hashed, self._digest = 0, hashlib.sha256(self._header)
        return self.is_checked

    def _read_header(self) -> tuple[bytes, dict[str, Entry]]:
        def read(start: int, stop: int) -> bytes:
            return self._hub.call(f"read {self.label}", lambda: b"".join(self._chunks(start, stop)))

        def attempt() -> tuple[bytes, dict[str, Entry]]:
            length = read(0, min(8, self.size))
            text = read(8, 8 + header_length(length, self.size, self.label))
            return length + text, parse_header(text, self.size, self.label)

        with suppress(InputError):  # it may have been corrupted on the way
            return attempt()
        return attempt()

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        """Makes one request, through Xet or HTTP. `Hub.call` retries it."""
        headers = build_hf_headers(token=self._hub.api.token, library_name="hubtool")
        if client_internals.uses_xet() and (file := self._metadata.xet_file_data):
            read = self._from_xet = self._from_xet or client_internals.xet_ranges(file, self.size, headers)
            try:
                yield from read(start, stop)
            except Exception:
                self._from_xet = None  # its token may have run out
                raise
            return
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", self._url, headers=headers) as response:
            hf_raise_for_status(response)
            if response.status_code != 206:
                raise HubError(f"{self._hub.endpoint} sends only whole files, so it cannot stream. Allow more disk.")
            yield from response.iter_bytes(CHUNK_BYTES)

    @cached_property
    def _metadata(self) -> HfFileMetadata:
        return self._hub.api.get_hf_file_metadata(url=self._url)
