"""Refuses work that the disk or the memory cannot hold, before it starts."""

import os
import shutil
from pathlib import Path

from hubtool.runtime.errors import InputError
from hubtool.runtime.sizes import format_size, parse_size

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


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
