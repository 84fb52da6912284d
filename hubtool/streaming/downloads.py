"""Decides which of a source's files are downloaded whole, and which stay on the Hub behind a range cache."""

import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hubtool.common.errors import first_few
from hubtool.streaming.disk_plan import DiskLimit, DiskPlan, SourceSizes
from hubtool.tensors.lazy import Tensors

if TYPE_CHECKING:
    from hubtool.hub.snapshot import Snapshot
    from hubtool.streaming.range_cache import RangeCache

_CACHES_FOLDER = "range-caches"


class Downloads(ExitStack):
    """One command's downloads from the Hub. With no limit, every file is downloaded whole."""

    def __init__(self, scratch: Path, *, is_limited: bool = False, max_disk: int | None = None) -> None:
        super().__init__()
        self.limit: DiskLimit | None = None
        self._limit_of_hub_cache: DiskLimit | None = None
        if is_limited:
            self.limit, self._limit_of_hub_cache = _limits(scratch, max_disk)
        self.downloaded = 0
        """The bytes of the files that are downloaded whole."""
        self._scratch = scratch
        self._caches: list[RangeCache] = []

    def choose_remote_shards(
        self, snapshot: "Snapshot", names: Collection[str], weights: Collection[str] = (), release_ratio: int = 1
    ) -> dict[str, Tensors]:
        """Returns the tensors of each of `weights` that must stay on the Hub. Raises unless the other files fit.

        `release_ratio` is how many bytes the command goes on to need for each byte of these weights.
        """
        if not (limit := self._limit_of_hub_cache or self.limit):
            return {}
        shards = [name for name in weights if name.endswith(".safetensors") and snapshot.files[name].sha256]
        missing, remote = snapshot.uncached(shards), dict[str, Tensors]()
        needed = self.downloaded + sum(missing.values())
        if not self._limit_of_hub_cache:
            needed += self.sizes().min_cache + release_ratio * sum(snapshot.files[name].size for name in shards)
        if missing and needed > limit.usable and not snapshot.hub.offline:
            remote = self._open_cache(snapshot, missing).tensors

        whole = snapshot.uncached(name for name in names if name not in remote)
        largest_first = sorted(whole, key=lambda name: -whole[name])
        self.downloaded += sum(whole.values())
        limit.require(self.downloaded, f"Downloading {first_few(largest_first, 1)} of {snapshot.repo}")
        return remote

    def sizes(self) -> SourceSizes:
        """Returns the sources' sizes, including what planning left in scratch, such as an unpacked archive."""
        folders = (folder for folder in self._scratch.iterdir() if folder.name != _CACHES_FOLDER)
        unpacked = sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())
        return SourceSizes(
            on_disk=unpacked + (0 if self._limit_of_hub_cache else self.downloaded),
            remote=sum(cache.size for cache in self._caches),
            min_cache=sum(cache.min_capacity for cache in self._caches),
        )

    def size_caches(self, disk: DiskPlan) -> None:
        """Gives each range cache its share of the disk plan."""
        sizes = self.sizes()
        for cache in self._caches:
            cache.resize(cache.min_capacity + (disk.cache_size - sizes.min_cache) * cache.size // sizes.remote)

    def check_remaining(self) -> None:
        """Checks the hashes of the remote shards that nobody has read."""
        for cache in self._caches:
            cache.check_remaining()

    @contextmanager
    def shared_by_writer(self, tensors: Collection[str], model_is_running: Callable[[], bool]) -> Iterator[None]:
        """Shares downloads between this process, which reads `tensors` in order, and a model in a worker."""
        with ExitStack() as stack:
            for cache in self._caches if tensors else ():
                stack.enter_context(cache.shared_by_writer(tensors, model_is_running))
            yield

    def _open_cache(self, snapshot: "Snapshot", names: Collection[str]) -> "RangeCache":
        from hubtool.streaming.range_cache import RangeCache

        folder = self._scratch / _CACHES_FOLDER / str(len(self._caches))
        self._caches.append(self.enter_context(RangeCache(snapshot, names, folder)))
        return self._caches[-1]


def _limits(scratch: Path, max_disk: int | None) -> tuple[DiskLimit, DiskLimit | None]:
    """Returns the build's limit, and that of the Hub client's cache if it has a disk of its own."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).absolute()
    cache = next(folder for folder in (cache, *cache.parents) if folder.exists())
    free, free_in_cache = shutil.disk_usage(scratch).free, shutil.disk_usage(cache).free
    if max_disk is None and cache.stat().st_dev != scratch.stat().st_dev:
        return DiskLimit(free, is_stated=False), DiskLimit(free_in_cache, is_stated=False)
    size = min(free, free_in_cache, max_disk or free)
    return DiskLimit(size, is_stated=size == max_disk), None
