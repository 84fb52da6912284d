"""Limits the memory of Xet, the Hub's transfer layer, and classifies its errors, which are only text."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from hubtool.common.cache import scratch_folder

# Xet's defaults grow with the machine's memory, to several gigabytes.
_DOWNLOAD_BOUNDS = {
    f"HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_{name}": "128mb" for name in ("SIZE", "PERFILE_SIZE", "LIMIT")
}
_UPLOAD_BOUNDS = {"HF_XET_CLIENT_AC_MAX_UPLOAD_CONCURRENCY": "3"}


def bound_memory(timeout: float | None) -> None:
    """Sets Xet's timeout, and each group of limits that the user has not set. Call it before the first transfer."""
    if timeout:
        os.environ.setdefault("HF_XET_CLIENT_READ_TIMEOUT", f"{round(timeout * 1000)}ms")
    for subject, bounds in (("DOWNLOAD_BUFFER", _DOWNLOAD_BOUNDS), ("UPLOAD_CONCURRENCY", _UPLOAD_BOUNDS)):
        if not any(re.match(f"HF_XET_(HP$|HIGH_PERFORMANCE|.*{subject})", name) for name in os.environ):
            os.environ.update(bounds)


def is_failure(error: BaseException) -> bool:
    """Returns whether Xet raised the error. Types match exactly: the offline error subclasses ConnectionError."""
    has_xet_prefix = str(error).startswith(("Task error:", "Internal error:", "I/O error:", "Data integrity error:"))
    return type(error) in (ConnectionError, TimeoutError) or (type(error) in (RuntimeError, OSError) and has_xet_prefix)


def status_of(error: BaseException) -> int | None:
    found = re.search(r"HTTP status \w+ error \((\d{3})", str(error))
    return int(found[1]) if found else None


def system_error(error: BaseException) -> OSError | None:
    """Returns the local disk error behind a Xet failure, if there is one. Retrying does not fix it."""
    for number in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        if is_failure(error) and f"(os error {number})" in str(error):
            return OSError(number, os.strerror(number))
    return None


def was_rejected(error: BaseException) -> bool:
    """Returns whether the store rejected an upload's list of chunks, as it does if it no longer has one."""
    is_internal = str(error).startswith("Internal error:") and status_of(error) is None
    return is_failure(error) and (is_internal or status_of(error) == 400)


@contextmanager
def empty_cache() -> Iterator[None]:
    """Gives Xet an empty cache. Its own remembers uploads for longer than the Hub keeps uncommitted chunks."""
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
