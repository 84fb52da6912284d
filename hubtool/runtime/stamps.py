"""Notices a file that is rewritten while a build reads it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hubtool.runtime.files import sha256_of

_COARSEST_CLOCK_SECONDS = 2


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
