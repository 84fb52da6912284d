"""Refuses work that the disk or the memory cannot hold, and reports running out of memory as one clear error."""

import ctypes
import errno
import gc
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hubtool.common.errors import HubtoolError, InputError
from hubtool.common.text import format_size, parse_size

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
# From libraries that raise no MemoryError: torch's allocator, C++, TensorFlow, the dynamic loader and threading.
_OUT_OF_MEMORY_MESSAGE = re.compile(
    r"can't allocate memory|Cannot allocate memory|not enough memory|std::bad_alloc|OOM when allocating"
    r"|failed to map segment|can't start new thread"
)


def require_disk(folder: Path, size: int, purpose: str) -> None:
    existing = next(parent for parent in (folder, *folder.resolve().parents) if parent.exists())
    free = shutil.disk_usage(existing).free
    if free < size:
        raise InputError(
            f"{purpose} needs {format_size(size)}, and the disk of {folder} has {format_size(free)} free. "
            "Free some space, or use another disk."
        )


def release_freed_memory() -> None:
    """Has glibc give back the freed blocks that it keeps, before something large is read."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def release_earlier_models() -> None:
    """A torch model refers to itself, so it stays in memory until the collector runs."""
    gc.collect()
    release_freed_memory()


def available_memory() -> int:
    import psutil

    if stated := os.environ.get("HUBTOOL_MEMORY"):
        try:
            return parse_size(stated)
        except ValueError as error:
            raise InputError(f"HUBTOOL_MEMORY: {error}.") from None
    available = int(psutil.virtual_memory().available)
    container = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    return min(available, int(container)) if container.isdigit() else available


def require_memory(size: int, purpose: str, alternative: str) -> None:
    if size > (available := available_memory()):
        raise InputError(
            f"{purpose} needs about {format_size(size)} of memory, and {format_size(available)} is available. "
            f"Use a larger machine. {alternative}".strip()
        )


class OutOfMemory(InputError):
    pass


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Returns whether the error, or one that led to it, is a lack of memory. Libraries wrap such errors."""
    while error is not None:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return True
        if not isinstance(error, HubtoolError) and _OUT_OF_MEMORY_MESSAGE.search(str(error)):
            return True
        error = error.__context__
    return False


@contextmanager
def memory_for(doing: str, *, at_least: int = 0) -> Iterator[None]:
    """Raises OutOfMemory if memory runs out inside, even where that code reported it as bad input.

    Rust aborts the process when an allocation fails, so before calling Rust code, pass what it may need as `at_least`.
    """
    try:
        bytes(at_least)  # reserved, never touched, and given back
        yield
    except OutOfMemory:
        raise
    except Exception as error:
        if not _is_out_of_memory(error):
            raise
        raise OutOfMemory(
            f"Memory ran out while {doing}. Free some, raise this process's limit, or use a larger machine."
        ) from None
