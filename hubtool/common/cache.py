"""hubtool's own cache folder: downloads, locks and scratch space."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from hubtool.common.progress import log


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hubtool"
    folder = Path(os.environ.get("HUBTOOL_CACHE") or default).expanduser().resolve() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_key(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


@contextmanager
def exclusive(subject: str) -> Iterator[None]:
    """Locks `subject` against every other hubtool that uses this cache."""
    with _locked(cache_folder("locks") / cache_key(subject), subject):
        yield


@contextmanager
def exclusive_beside(path: Path) -> Iterator[None]:
    """Locks `path` against every other hubtool, whatever its cache, with a lock file beside it."""
    lock_file = path.with_name(f".{path.name}.hubtool-lock")
    with _locked(lock_file, str(path)) as lock:
        try:
            yield
        finally:
            # Removed while it is held: filelock tries again if the file that it locked has been unlinked.
            # Windows cannot remove an open file, and there filelock does it on release.
            if lock.lock_counter == 1:
                with suppress(OSError):
                    lock_file.unlink()


@contextmanager
def _locked(lock_file: Path, subject: str) -> Iterator[BaseFileLock]:
    """Waits for the lock and holds it. The operating system frees the lock of a killed process."""
    lock = FileLock(lock_file, is_singleton=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info(f"Waiting for another hubtool that is working on {subject}")
        while not lock.is_locked:
            with suppress(FileNotFoundError):  # the other run failed, and took away the folders that it had made
                lock.acquire()
    try:
        yield lock
    finally:
        lock.release()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a temporary folder on the cache's disk, after deleting those that killed runs left."""
    root = cache_folder("scratch")
    folder = root / uuid.uuid4().hex
    owner = FileLock(folder.with_suffix(".lock"))
    with FileLock(cache_folder("locks") / "scratch"):
        for lock_file in root.glob("*.lock"):
            with suppress(Timeout):
                with FileLock(lock_file, timeout=0):
                    pass
                _discard(lock_file.with_suffix(""))
        owner.acquire()
    try:
        folder.mkdir()
        yield folder
    finally:
        owner.release()
        _discard(folder)


def _discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():  # on Windows an open file keeps it, and the lock file marks it for a later sweep
        with suppress(OSError):
            folder.with_suffix(".lock").unlink()
