"""Decides what may be on the disk at once, from sizes alone. Nothing here reads or writes a file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hubtool.common.errors import InputError
from hubtool.common.text import as_flag, format_size

# For what is not counted file by file: Xet's record of what it has sent, locks, and the file system's rounding.
_UNCOUNTED_SHARE = 0.02
_CARD_AND_MANIFEST_BYTES = 50_000


@dataclass(frozen=True)
class DiskLimit:
    size: int
    is_stated: bool
    """False if the limit is what the disk has free, and not `--max-disk`."""

    @property
    def usable(self) -> int:
        return int(self.size * (1 - _UNCOUNTED_SHARE))

    def require(self, size: int, purpose: str, other_remedy: str = "") -> None:
        """Raises if `size` bytes do not fit, naming a limit under which they would."""
        if size > self.usable:
            needed = as_flag(size / (1 - _UNCOUNTED_SHARE) * 1.01 + 1000)
            has = "--max-disk allows" if self.is_stated else "the disk has free"
            remedy = f"Allow that with --max-disk {needed}" if self.is_stated else "Free some space"
            raise InputError(
                f"{purpose} needs {needed} of disk, and {has} {format_size(self.size)}. {remedy}"
                + (f", or {other_remedy}." if other_remedy else ".")
            )


@dataclass(frozen=True, kw_only=True)
class SourceSizes:
    on_disk: int = 0
    """The bytes that this command has downloaded whole or unpacked."""
    remote: int = 0
    """The bytes of the weights that stay on the Hub, and are read through a range cache."""
    min_cache: int = 0
    """The size of the smallest cache through which the remote weights can be read."""


@dataclass(frozen=True, kw_only=True)
class SizedFile:
    name: str
    size: int
    """The exact size, or an upper bound."""
    can_drop: bool = False
    """Whether the file may be deleted once it has been sent, before the release is verified."""


@dataclass(frozen=True, kw_only=True)
class DiskPlan:
    dropped: frozenset[str] = frozenset()
    """The files that the destination must send and delete one by one."""
    sends_while_writing: bool = False
    """Whether two dropped files fit at once, so that one can be sent while the next is written."""
    allows_any_order: bool = False
    """Whether files may be written side by side. A range cache and dropped files both need them one by one."""
    folder_size: int
    """The most bytes that the release's folder holds at once."""
    cache_size: int
    """The most bytes that the range caches may hold."""
    total: int


def plan_disk(
    sources: SourceSizes,
    files: Sequence[SizedFile],
    limit: DiskLimit | None,
    *,
    can_stream: bool = False,
    scratch: int = 0,
    advise_smaller_files: Callable[[int], str] = lambda largest: "",
    releases: int = 1,
) -> DiskPlan:
    """Returns a plan that keeps every file if all fit, and else one that drops what it can. Raises if neither fits.

    `scratch` is what the format needs beside its files. `advise_smaller_files` says how to keep each file under a size.
    """
    whole = sum(file.size for file in files) + (releases * _CARD_AND_MANIFEST_BYTES if files else 0)
    fixed = sources.on_disk + scratch
    if limit is None or fixed + whole + sources.remote <= limit.usable:
        total = fixed + whole + sources.remote
        return DiskPlan(allows_any_order=not sources.remote, folder_size=whole, cache_size=sources.remote, total=total)

    dropped = {file.name: file.size for file in files if file.can_drop and can_stream}
    kept, largest = whole - sum(dropped.values()), max(dropped.values(), default=0)
    spare = limit.usable - fixed - sources.min_cache - kept
    needed = fixed + sources.min_cache + kept + largest
    if dropped and largest > spare:
        limit.require(needed, "Streaming this release", advise_smaller_files(spare))
    limit.require(needed, "This build" if files else "Streaming these weights, one shard at a time,")

    # Sending beside writing saves time, but is not worth the space of a cache that would hold the whole source.
    cache_beside_one = sources.min_cache + spare - largest
    costs_a_download = cache_beside_one - largest < sources.remote <= cache_beside_one
    # Each release waits only for its own uploads, so with several, a third file could be on the disk.
    sends_while_writing = releases == 1 and len(dropped) > 1 and 2 * largest <= spare and not costs_a_download
    folder_size = kept + (2 * largest if sends_while_writing else largest)
    cache_size = min(limit.usable - fixed - folder_size, sources.remote)
    return DiskPlan(
        dropped=frozenset(dropped),
        sends_while_writing=sends_while_writing,
        folder_size=folder_size,
        cache_size=cache_size,
        total=fixed + folder_size + cache_size,
    )
