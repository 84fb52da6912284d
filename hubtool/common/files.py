"""Reads, hashes and names files that other people made, and notices one that changes during a build."""

import hashlib
import json
import mmap
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError
from hubtool.common.nesting import parse_json
from hubtool.common.progress import Advance
from hubtool.common.resources import memory_for
from hubtool.common.text import format_size

MAX_TEXT_BYTES = 100_000_000
CHUNK_BYTES = 1 << 20
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_COARSEST_CLOCK_SECONDS = 2


def sha256_of(path: Path, advance: Advance = lambda count: None) -> str:
    # A bytearray this large starts 16 bytes into a page, and AMD's Zen 3 copies to such an address five times slower.
    digest, chunk = hashlib.sha256(), memoryview(mmap.mmap(-1, CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(chunk):
            digest.update(chunk[:count])
            advance(count)
    return digest.hexdigest()


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repo.")


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Reads a whole file, such as a vocabulary. Raises if it is over `limit` or is an LFS pointer."""
    with _reading(path, limit):
        return path.read_bytes()


@contextmanager
def _reading(path: Path, limit: int) -> Iterator[None]:
    if path.stat().st_size > limit:
        raise InputError(f"{path} is over the limit of {format_size(limit)} for such a file. Check that it is right.")
    refuse_lfs_pointer(path)
    with memory_for(f"reading {path}"):
        yield


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Returns the file's text, with any kind of line end read as a newline."""
    try:
        with _reading(path, limit):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None


def read_json(path: Path, limit: int = MAX_TEXT_BYTES) -> dict[str, Any]:
    try:
        with memory_for(f"reading {path}"):
            value = parse_json(read_text(path, limit))
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Fix it, or fetch it again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, in braces. Check that it is the right file.")
    return value


def json_among(files: Mapping[str, Path], name: str) -> dict[str, Any]:
    """Returns the values in the JSON file of this name, or none if there is no such file."""
    return read_json(files[name]) if name in files else {}


def json_bytes(value: object, *, sort_keys: bool = True) -> bytes:
    # ASCII only, because some loaders open configs in the locale's encoding.
    return (json.dumps(value, indent=2, sort_keys=sort_keys) + "\n").encode()


def stays_inside(name: str) -> bool:
    """Returns whether a relative name from a manifest, index or archive stays in its folder on every system."""
    parts = name.split("/")
    return not re.search(r"[\\:\x00-\x1f]", name) and all(part.rstrip(". ") not in ("", ".git") for part in parts)


def write_file(folder: Path, name: str, content: bytes) -> None:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        write_file(folder, name, content)


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(uuid.uuid4().hex)
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class Stamp:
    status: tuple[int, ...] | None
    is_recent: bool
    """Whether another write could fall in the same tick of the file system's clock, and so leave no trace."""

    def still_holds(self, path: Path, sha256: str) -> bool:
        return stamp_of(path).status == self.status and not (self.is_recent and sha256_of(path) != sha256)


def stamp_of(path: Path) -> Stamp:
    try:
        status = path.stat()
    except FileNotFoundError:
        return Stamp(None, is_recent=False)
    is_recent = abs(time.time() - status.st_mtime) < _COARSEST_CLOCK_SECONDS
    return Stamp((status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns), is_recent)


def stamps_of(paths: Iterable[Path]) -> dict[Path, Stamp]:
    return {path: stamp_of(path) for path in paths}
