"""Xet, through which the Hub moves large files: its memory, its cache, and its errors, which are only text."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from hubtool.runtime.cache import scratch_folder

# Its own defaults grow with the machine's memory, to several gigabytes.
_DOWNLOAD_BOUNDS = {
    f"HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_{name}": "128mb" for name in ("SIZE", "PERFILE_SIZE", "LIMIT")
}
_UPLOAD_BOUNDS = {"HF_XET_CLIENT_AC_MAX_UPLOAD_CONCURRENCY": "3"}


def bound_memory(timeout: float | None) -> None:
    """Takes effect if it runs before the first transfer. Where the user has set a size, the rest are left alone too."""
    if timeout:
        os.environ.setdefault("HF_XET_CLIENT_READ_TIMEOUT", f"{round(timeout * 1000)}ms")
    for subject, bounds in (("DOWNLOAD_BUFFER", _DOWNLOAD_BOUNDS), ("UPLOAD_CONCURRENCY", _UPLOAD_BOUNDS)):
        if not any(re.match(f"HF_XET_(HP$|HIGH_PERFORMANCE|.*{subject})", name) for name in os.environ):
            os.environ.update(bounds)


def is_failure(error: BaseException) -> bool:
    """Classes must match exactly: the client's offline switch is a subclass of ConnectionError."""
    is_its_wording = str(error).startswith(("Task error:", "Internal error:", "I/O error:", "Data integrity error:"))
    return type(error) in (ConnectionError, TimeoutError) or (type(error) in (RuntimeError, OSError) and is_its_wording)


def status_of(error: BaseException) -> int | None:
    found = re.search(r"HTTP status \w+ error \((\d{3})", str(error))
    return int(found[1]) if found else None


def system_error(error: BaseException) -> OSError | None:
    """A failure of this machine's disk, which no retry mends."""
    for number in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        if is_failure(error) and f"(os error {number})" in str(error):
            return OSError(number, os.strerror(number))
    return None


def was_rejected(error: BaseException) -> bool:
    """Whether the store turned down an upload's list of chunks, as it does if it no longer has one of them."""
    is_internal = str(error).startswith("Internal error:") and status_of(error) is None
    return is_failure(error) and (is_internal or status_of(error) == 400)


@contextmanager
def empty_cache() -> Iterator[None]:
    """Xet remembers what it sent for longer than the Hub keeps what was never committed."""
    usual = os.environ.get("HF_XET_CACHE")
    with scratch_folder() as folder:
        os.environ["HF_XET_CACHE"] = str(folder)
        try:
            yield
        finally:
            if usual is None:
                del os.environ["HF_XET_CACHE"]
            else:
                os.environ["HF_XET_CACHE"] = usual
