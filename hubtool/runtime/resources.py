"""Refuses work that the disk or the memory cannot hold, and reports running out of memory as one clear error."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hubtool.runtime.errors import HubtoolError, InputError
from hubtool.runtime.text import format_size, parse_size

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
# Libraries that raise an error of another kind: torch's allocator, C++, TensorFlow, the dynamic loader and threading.
_IN_OTHER_WORDS = re.compile(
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


def require_memory(size: int, purpose: str, way_out: str) -> None:
    if size > (available := available_memory()):
        raise InputError(
            f"{purpose} needs about {format_size(size)} of memory, and {format_size(available)} is available. "
            f"Use a larger machine. {way_out}".strip()
        )


class OutOfMemory(InputError):
    pass


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Looks at what led to the error too, since libraries wrap one in their own."""
    while error is not None:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return True
        if not isinstance(error, HubtoolError) and _IN_OTHER_WORDS.search(str(error)):
            return True
        error = error.__context__
    return False


@contextmanager
def memory_for(doing: str, *, at_least: int = 0) -> Iterator[None]:
    """Names the true cause, also where the code inside took it for a fault of the input.

    Rust ends the whole process when it gets no memory, so before calling it, state what it may need as `at_least`.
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
