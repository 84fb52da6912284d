"""Unpacks zip files from strangers."""

import zipfile
import zlib
from pathlib import Path

from hubtool.runtime.errors import InputError, summary_of
from hubtool.runtime.files import CHUNK_BYTES, refuse_lfs_pointer, stays_inside
from hubtool.runtime.progress import step
from hubtool.runtime.resources import require_disk
from hubtool.runtime.sizes import format_size

MAX_UNPACKED_BYTES = 200_000_000_000
MAX_ENTRIES = 100_000
# Weights barely compress, so an archive that grows this much holds something else.
MAX_GROWTH, GROWTH_ALLOWANCE_BYTES = 200, 2_000_000_000


class CorruptArchive(InputError):
    pass


def is_archive(name: str) -> bool:
    return name.lower().endswith(".zip")  # by name, because a torch pickle is a zip too


def unpack(archive: Path, folder: Path) -> Path:
    """Returns the folder that holds the contents, below any folders that only wrap them."""
    refuse_lfs_pointer(archive)
    try:
        with zipfile.ZipFile(archive) as packed:
            entries = _files_of(packed, archive)
            total = sum(entry.file_size for entry in entries.values())
            limit = min(MAX_UNPACKED_BYTES, GROWTH_ALLOWANCE_BYTES + MAX_GROWTH * archive.stat().st_size)
            if total > limit or len(entries) > MAX_ENTRIES:
                raise InputError(
                    f"{archive} unpacks to {format_size(total)} in {len(entries)} files, past the limit of "
                    f"{format_size(limit)} or {MAX_ENTRIES} files. If you trust it, unpack it and pass the folder."
                )
            require_disk(folder, total, f"Unpacking {archive.name}")
            folder.mkdir(parents=True, exist_ok=True)
            with step(f"Unpacking {archive.name}", total) as advance:
                for name, entry in entries.items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with packed.open(entry) as source, (folder / name).open("wb") as target:
                        while chunk := source.read(CHUNK_BYTES):
                            advance(target.write(chunk))
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise CorruptArchive(f"{archive} is truncated or corrupt ({summary_of(error)}). Download it again.") from None
    except (RuntimeError, NotImplementedError) as error:  # a password, or a rare compression method
        raise InputError(f"Cannot unpack {archive}: {summary_of(error)}. Unpack it and pass the folder.") from None
    while len(inside := list(folder.iterdir())) == 1 and inside[0].is_dir():
        folder = inside[0]
    return folder


def _files_of(packed: zipfile.ZipFile, archive: Path) -> dict[str, zipfile.ZipInfo]:
    files = {}
    for entry in packed.infolist():
        name = entry.filename.replace("\\", "/").removeprefix("./")
        is_litter = any(part == "__MACOSX" or (part.startswith(".") and part != "..") for part in name.split("/"))
        if name.endswith("/") or not name or (is_litter and ".." not in name.split("/")):
            continue
        if not stays_inside(name):
            raise InputError(f"{archive} holds {entry.filename!r}, which points outside its folder. Do not use it.")
        files[name] = entry
    return files
