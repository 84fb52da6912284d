"""Unpacks untrusted zip and tar files. Only plain files are ever written, and only inside one folder."""

import gzip
import io
import posixpath
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Self

from hubtool.common.errors import InputError, summary_of
from hubtool.common.files import CHUNK_BYTES, refuse_lfs_pointer, stays_inside
from hubtool.common.progress import step
from hubtool.common.resources import require_disk
from hubtool.common.text import format_size

MAX_UNPACKED_BYTES = 200_000_000_000
MAX_ENTRIES = 100_000
# Weights barely compress, so an archive that grows this much holds something else.
MAX_GROWTH, GROWTH_ALLOWANCE_BYTES = 200, 2_000_000_000

_ARCHIVE_NAME = re.compile(r"\.(zip|tar\.gz|tgz)$|(?<!\.pth)\.tar$", re.IGNORECASE)
_MAX_LINK_HOPS = 8
_TORCH_STARTS = (b"PK\x03\x04", b"\x80")
_CONTROL_CODES, _NOT_ON_WINDOWS = re.compile(r"[\x00-\x1f]"), re.compile(r'[<>:"|?*]')
# Finder's own files. Hidden ones go too, but for the index of a distributed checkpoint.
_JUNK = re.compile(r"__MACOSX|Icon\r|\.(?!metadata$).*", re.DOTALL)


class CorruptArchive(InputError):
    pass


@dataclass(frozen=True)
class _Entry:
    size: int
    open: Callable[[], IO[bytes]]


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE_NAME.search(name))  # by name, because a torch pickle is a zip too


def is_archive_file(path: Path) -> bool:
    """Whether the path is an archive, and not a torch pickle with a name such as `checkpoint.tar`."""
    if not (path.is_file() and is_archive(path.name)):
        return False
    with path.open("rb") as file:
        return not (path.suffix.lower() == ".tar" and file.read(4).startswith(_TORCH_STARTS))


def unpack(archive: Path, folder: Path) -> Path:
    """Unpacks the archive and returns the folder of its contents, below any folders that only wrap them."""
    refuse_lfs_pointer(archive)
    try:
        with _zip_entries(archive) if archive.suffix.lower() == ".zip" else _tar_entries(archive, folder) as entries:
            _write(entries, archive, folder)
    except (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise CorruptArchive(f"{archive} is truncated or corrupt ({summary_of(error)}). Download it again.") from None
    except (RuntimeError, NotImplementedError) as error:  # a password, or a rare compression method
        raise InputError(f"Cannot unpack {archive}: {summary_of(error)}. Unpack it and pass the folder.") from None
    while len(inside := list(folder.iterdir())) == 1 and inside[0].is_dir():
        folder = inside[0]
    return folder


def _write(entries: dict[str, _Entry], archive: Path, folder: Path) -> None:
    total = sum(entry.size for entry in entries.values())
    _require_within_limits(archive, total, len(entries))
    require_disk(folder, total, f"Unpacking {archive.name}")
    folder.mkdir(parents=True, exist_ok=True)
    with step(f"Unpacking {archive.name}", total) as advance:
        for name, entry in entries.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with entry.open() as source, (folder / name).open("wb") as target:
                while chunk := source.read(CHUNK_BYTES):
                    advance(target.write(chunk))


def _size_limit(archive: Path) -> int:
    return min(MAX_UNPACKED_BYTES, GROWTH_ALLOWANCE_BYTES + MAX_GROWTH * archive.stat().st_size)


def _require_within_limits(archive: Path, size: int, count: int) -> None:
    if size > (limit := _size_limit(archive)) or count > MAX_ENTRIES:
        raise InputError(
            f"{archive} unpacks to at least {format_size(size)} in {count} files, past the limit of "
            f"{format_size(limit)} or {MAX_ENTRIES} files. If you trust it, unpack it and pass the folder."
        )


def _name_on_disk(stored: str, archive: Path) -> str | None:
    """Returns a safe path to unpack an entry to, or None for a folder or a junk file."""
    parts = [part for part in stored.replace("\\", "/").split("/") if part != "."]
    if ".." not in parts and (not parts or not parts[-1] or any(map(_JUNK.fullmatch, parts))):
        return None
    name = _CONTROL_CODES.sub("_", "/".join(parts))
    portable = _NOT_ON_WINDOWS.sub("_", name)
    if re.match(r"[A-Za-z]:/", name) or not stays_inside(portable):
        raise InputError(f"{archive} holds {stored!r}, which points outside its folder. Do not use it.")
    return portable if sys.platform == "win32" else name


@contextmanager
def _zip_entries(archive: Path) -> Iterator[dict[str, _Entry]]:
    with zipfile.ZipFile(archive) as packed:
        yield {
            name: _Entry(member.file_size, partial(packed.open, member))
            for member in packed.infolist()
            if (name := _name_on_disk(member.filename, archive))
        }


class _StrictHeader(tarfile.TarInfo):
    """Raises on a damaged or missing header. tarfile would take it for the end, and lose the files after it."""

    @classmethod
    def fromtarfile(cls, packed: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(packed)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from None


@contextmanager
def _tar_entries(archive: Path, folder: Path) -> Iterator[dict[str, _Entry]]:
    """Yields the tar's files. A link to a file becomes a copy; pipes, devices and links to folders are skipped."""
    with tarfile.open(archive, tarinfo=_StrictHeader) as packed:
        members = {posixpath.normpath(member.name): member for member in _members_within_limits(packed, archive)}
        files, copies = {}, {}
        for member in members.values():
            if member.isdir() or not (name := _name_on_disk(member.name, archive)):
                continue
            if member.isfile():
                files[name] = _Entry(member.size, partial(packed.extractfile, member))  # type: ignore[arg-type]
            elif (target := _link_target(member, members, archive)).isfile():
                original = folder / str(_name_on_disk(target.name, archive))
                copies[name] = _Entry(target.size, partial(io.FileIO, original))
        yield files | copies


def _members_within_limits(packed: tarfile.TarFile, archive: Path) -> Iterator[tarfile.TarInfo]:
    """Yields the members. A tar has no index, so the limits are checked at each header, before its data is read."""
    size = 0
    for count, member in enumerate(packed, 1):
        size += member.size
        _require_within_limits(archive, size, count)
        yield member
    if isinstance(packed.fileobj, gzip.GzipFile):
        packed.fileobj.seek(_size_limit(archive))  # gzip's checksum is at the very end, where tarfile never goes


def _link_target(link: tarfile.TarInfo, members: dict[str, tarfile.TarInfo], archive: Path) -> tarfile.TarInfo:
    member = link
    for _ in range(_MAX_LINK_HOPS):
        if not (member.issym() or member.islnk()):
            return member
        start = posixpath.dirname(member.name) if member.issym() else ""
        target = members.get(posixpath.normpath(posixpath.join(start, member.linkname)))
        if target is None or not _name_on_disk(target.name, archive):
            break
        member = target
    raise InputError(
        f"{archive} holds {link.name!r}, a link to {link.linkname!r}, which is not among its files. "
        "Pack it again with `tar --dereference`, or unpack it and pass the folder."
    )
