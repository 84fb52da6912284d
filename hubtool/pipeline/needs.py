"""Shares the disk between the releases of one build, and estimates what the build needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hubtool.common.progress import log
from hubtool.common.text import format_size
from hubtool.pipeline.planning import PlannedRelease
from hubtool.routes.base import ConvertedModel
from hubtool.streaming.disk_plan import DiskPlan, SizedFile, plan_disk
from hubtool.streaming.downloads import Downloads
from hubtool.verification.verifier import memory_to_verify

# The writer's blocks, and Xet's buffers as `hub.xet` bounds them.
_WORKING_BYTES = 900_000_000


@dataclass(frozen=True)
class Needs:
    """What a build takes, in bytes. Memory is an estimate; the others are bounds."""

    streams: bool
    disk: int
    memory: int
    download_at_least: int
    download_at_most: int
    upload: int


def plan_shared_disk(releases: Sequence[PlannedRelease], downloads: Downloads) -> list[DiskPlan]:
    """Returns each release's part of one disk plan. None is committed until all are written, so all must fit."""
    files = [
        SizedFile(name=f"{index}/{file.name}", size=file.size, can_drop=file.can_drop)
        for index, release in enumerate(releases)
        for file in release.sized_files
    ]

    def advise_smaller_files(largest: int) -> str:
        return max(releases, key=_largest_droppable).plan.advise_smaller_files(largest)

    whole = plan_disk(
        downloads.sizes(),
        files,
        downloads.limit,
        can_stream=all(release.destination.can_stream for release in releases),
        scratch=max(release.plan.scratch_size for release in releases),
        advise_smaller_files=advise_smaller_files,
        releases=len(releases),
    )
    parts, still_to_write = [], whole.folder_size
    for index, release in enumerate(releases):
        dropped = frozenset(file.name for file in release.sized_files if f"{index}/{file.name}" in whole.dropped)
        parts.append(replace(whole, dropped=dropped, folder_size=still_to_write))
        still_to_write -= sum(file.size for file in release.sized_files if file.name not in dropped)
    return parts


def _largest_droppable(release: PlannedRelease) -> int:
    return max((file.size for file in release.sized_files if file.can_drop), default=0)


def estimate_needs(
    releases: Sequence[PlannedRelease], disks: Sequence[DiskPlan], model: ConvertedModel, *, has_recording: bool
) -> Needs | None:
    """Returns None for a build whose disk has no limit."""
    downloads, disk = releases[0].job.fetcher.downloads, disks[0]
    if downloads.limit is None:
        return None
    remote = downloads.sizes().remote
    streams = bool(remote) or any(part.dropped for part in disks)
    if streams:
        log.info(
            "The sources and the release do not fit on the disk together, so they are streamed, using "
            f"{format_size(disk.total)}"
        )
    reads = sum(release.plan.source_reads for release in releases) + 3 * model.count_of_earlier
    if has_recording or model.is_merged_into_original:
        reads += 2
    if disk.cache_size == remote:
        reads = 1
    return Needs(
        streams=streams,
        disk=disk.total,
        memory=_WORKING_BYTES + memory_to_verify(releases[0].exporter.level, model.reference),
        download_at_least=downloads.downloaded + remote,
        download_at_most=downloads.downloaded + remote * reads,
        upload=sum(file.size for release in releases if release.destination.repo for file in release.sized_files),
    )
