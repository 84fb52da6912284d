"""Decides which weights on the Hub are downloaded whole, and which are read through a window."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from hubtool.runtime.budget import DiskBudget
from hubtool.runtime.errors import first_few
from hubtool.tensors.lazy import Tensors

if TYPE_CHECKING:
    from hubtool.hub.snapshot import Snapshot
    from hubtool.hub.window import Window

_WINDOWS = "windows"


@dataclass
class Streams:
    """One command's disk, and the windows that share it."""

    budget: DiskBudget
    cache_budget: DiskBudget
    """For the Hub client's cache. It is the same one, unless that has a disk of its own and no limit is stated."""
    scratch: Path
    closing: ExitStack
    growth: int | None = 1
    """How many bytes the command goes on to need for each byte of these weights. None if it cannot stream them."""
    windows: list["Window"] = field(default_factory=list)
    downloaded: int = 0

    def leave_on_hub(self, snapshot: "Snapshot", weights: Collection[str]) -> dict[str, Tensors]:
        """The tensors of each of these files that is not to be downloaded whole. One in the cache is read there."""
        from hubtool.hub.window import Window

        shards = [name for name in weights if name.endswith(".safetensors") and snapshot.files[name].sha256]
        missing = snapshot.uncached(shards)
        if self.growth is None or snapshot.hub.offline or not missing:
            return {}
        needed = sum(missing.values())
        if self.cache_budget is self.budget:
            needed += self.least_room + self.growth * sum(snapshot.files[name].size for name in shards)
        if needed <= self.cache_budget.left:
            return {}
        window = Window(snapshot, missing, self.scratch / _WINDOWS / str(len(self.windows)))
        self.windows.append(self.closing.enter_context(window))
        return dict(window.tensors)

    def charge(self, snapshot: "Snapshot", names: Collection[str]) -> None:
        """For files that are about to be downloaded whole."""
        missing = snapshot.uncached(names)
        largest = sorted(missing, key=lambda name: -missing[name])
        self.cache_budget.spend(sum(missing.values()), f"Downloading {first_few(largest, 1)} of {snapshot.repo}")
        self.downloaded += sum(missing.values())

    def charge_for_scratch(self) -> None:
        """For what planning has left there, such as an unpacked archive."""
        folders = (folder for folder in self.scratch.iterdir() if folder.name != _WINDOWS)
        size = sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())
        self.budget.spend(size, "Preparing the source")

    @property
    def least_room(self) -> int:
        return sum(window.least_room for window in self.windows)

    @property
    def size(self) -> int:
        return sum(window.size for window in self.windows)

    def share_out(self, room: int) -> None:
        for window in self.windows:
            window.allow(window.least_room + (room - self.least_room) * window.size // self.size)

    def check_the_rest(self) -> None:
        for window in self.windows:
            window.check_the_rest()


@contextmanager
def streams_within(max_disk: int | None, scratch: Path) -> Iterator[Streams]:
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).absolute()
    cache = next(folder for folder in (cache, *cache.parents) if folder.exists())
    free, free_in_cache = shutil.disk_usage(scratch).free, shutil.disk_usage(cache).free
    if max_disk is None and cache.stat().st_dev != scratch.stat().st_dev:
        budget, cache_budget = DiskBudget(free, is_stated=False), DiskBudget(free_in_cache, is_stated=False)
    else:
        limit = min(free, free_in_cache, max_disk or free)
        budget = cache_budget = DiskBudget(limit, is_stated=limit == max_disk)
    with ExitStack() as closing:
        yield Streams(budget, cache_budget, scratch, closing)
