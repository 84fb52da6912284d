"""The build, from a resolved recipe to one commit. `build` has its steps in order."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hubtool.cards.edits import NewCard
from hubtool.destinations.base import CommitResult, Destination, ScratchDestination
from hubtool.destinations.listing import FileListing, Release, is_release_folder, list_folder, with_reasons
from hubtool.formats.base import Format, PlannedFile
from hubtool.gate.prove import memory_to_verify, open_gate
from hubtool.pipeline import replacing
from hubtool.pipeline.describe import describe, draft_card
from hubtool.pipeline.further_files import further_files
from hubtool.pipeline.inherit import plan_of
from hubtool.pipeline.job import Job, all_fetched, fetch, paths_of, pins_of, require_tools
from hubtool.pipeline.sizes import refuse_to_drop_sizes, with_published_sizes
from hubtool.pipeline.verdict import recording_of, summarized
from hubtool.pipeline.writing import write_files
from hubtool.recipes.settings import refuse_misspelt_config
from hubtool.release.manifest import CARD_NAME, LoaderRecord, Manifest
from hubtool.release.verification import Verification
from hubtool.routes.base import Plan, Route
from hubtool.runtime.errors import InputError, first_few
from hubtool.runtime.files import json_among
from hubtool.runtime.privacy import refuse_access_tokens
from hubtool.runtime.progress import log, user_agrees
from hubtool.runtime.resources import require_disk
from hubtool.runtime.text import format_size
from hubtool.runtime.version import __version__
from hubtool.streaming.disk_plan import DiskPlan, plan_disk
from hubtool.streaming.downloads import Downloads

# The writer's blocks, and Xet's buffers as `hub.xet` bounds them.
_WORKING_BYTES = 900_000_000

_LEFT_OUT_SHOWN = 40


@dataclass(frozen=True)
class Needs:
    """What a build takes, in bytes. Memory is an estimate; the others are bounds."""

    streams: bool
    disk: int
    memory: int
    download_at_least: int
    download_at_most: int
    upload: int


@dataclass(frozen=True)
class BuildResult:
    manifest: Manifest | None
    """None for the dry run of a streamed build, which is skipped: it would download everything and keep nothing."""
    loader: LoaderRecord
    verification: Verification
    commit: CommitResult
    built: bool = False
    needs: Needs | None = None


def build(
    job: Job,
    destination: Destination,
    *,
    reuse: bool = True,
    copied_record: Verification | None = None,
    check_sources: Callable[[Route], None] = lambda route: None,
) -> BuildResult:
    """Builds the job and commits it. With `copied_record`, nothing is verified, and that record is written instead.

    `check_sources` is called once the sources are open, and may raise.
    """
    level, downloads = "none" if copied_record else job.options.verify, job.fetcher.downloads

    # Open the sources. They may be a large download, so what can be refused without them is refused first.
    destination.refuse_other_format(job.recipe.format)
    destination.refuse_to_lose_work()
    require_tools(job)
    route = fetch(job)
    destination.refuse_to_overwrite_sources(paths_of(route))
    origin = replacing.origin_of(job, route)
    if destination.listing.manifest and origin.has_default_name:  # only then must the build wait for the hashes
        replacing.refuse_another_run(origin, pins_of(route), destination)
    if not job.fetcher.from_manifest:
        _refuse_misspelt_keys(job, route)
    check_sources(route)
    job = with_published_sizes(job, route, destination)
    if reuse and (result := _reuse_existing(job, route, destination)):
        return result

    recording = recording_of(route)  # a broken one is refused before any work
    plan = plan_of(route)
    _log_left_out(route, plan)
    for question in plan.questions:
        if not user_agrees(question.facts, question.text):
            raise InputError(question.advice)

    format = job.format(plan, job.recipe, level, job.fetcher.scratch)
    files = _list_files(job, route, format)
    card = draft_card(job, route, format, {file.name: file.size for file in files}, destination)
    for name, content in (plan.files | {CARD_NAME: card.text.encode()}).items():  # a format may embed any of these
        refuse_access_tokens(name, [content])
    destination.prepare(card)

    disk = plan_disk(
        downloads.sizes(),
        files,
        downloads.limit,
        can_stream=destination.can_stream,
        scratch=format.scratch_size(),
        advise_smaller_files=format.advise_smaller_files,
    )
    verdict_passes = (2 if recording or plan.is_merged_into_original else 0) + 3 * plan.count_of_earlier
    needs = _estimate_needs(downloads, disk, format, files if destination.repo else [], verdict_passes)
    if destination.dry_run and disk.dropped:
        changes = destination.listing.changes_by_name({file.name: file.size for file in files})
        changes = with_reasons(changes, job.recipe.included.files)
        return BuildResult(None, format.loader_record(), Verification("none"), CommitResult(changes), needs=needs)

    destination.confirm({file.name: file.size for file in files} | {CARD_NAME: len(card.text.encode())})

    downloads.size_caches(disk)
    gate = open_gate(level, plan.truth, plan.tensors, plan.before_merge)  # the original model now runs in a worker
    with destination.begin(disk) as folder:
        _require_scratch(format, disk, folder)
        with downloads.shared_by_writer(_sources_read_by(files), gate.is_running):
            written, stored = write_files(files, folder, disk, destination, gate)
        checks = [] if level == "none" else format.prove(gate, stored)
        verification = copied_record or summarized(checks, route, plan, gate, recording, job.fetcher.scratch)
        downloads.check_remaining()
        release = describe(job, route, format, folder, written, verification)
        if not copied_record:
            replacing.remember(release.manifest, origin)
        commit = destination.commit(release, verification)
    return BuildResult(release.manifest, release.manifest.loader, verification, commit, built=True, needs=needs)


def commit_finished(release: Release, destination: Destination) -> BuildResult:
    """Commits a release that exists already, without building."""
    manifest = release.manifest
    destination.refuse_other_format(manifest.release_format)
    refuse_to_drop_sizes(manifest, destination)
    commit = destination.commit(release, manifest.verification)
    return BuildResult(manifest, manifest.loader, manifest.verification, commit)


def build_in_scratch(job: Job, copied_record: Verification | None = None) -> Release:
    """Builds a release in the scratch folder, for a command that only reads it."""
    destination = ScratchDestination(job.fetcher.scratch / "release")
    manifest = build(job, destination, reuse=False, copied_record=copied_record).manifest
    assert manifest, "only a dry run has none"
    return Release(destination.folder, manifest)


def _refuse_misspelt_keys(job: Job, route: Route) -> None:
    if job.recipe.config:
        configs = (json_among(taken.paths, "config.json") for taken in all_fetched(route))
        saved = {key: value for config in configs for key, value in config.items()}
        refuse_misspelt_config(job.recipe.config, saved)


def _list_files(job: Job, route: Route, format: Format) -> list[PlannedFile]:
    files = {file.name: file for file in format.files()}
    further = further_files(job, route, files, format.loader_record().library)
    return list((files | {file.name: file for file in further}).values())  # an included licence replaces the source's


def _sources_read_by(files: list[PlannedFile]) -> set[str]:
    return {source for file in files for tensor in file.tensors.values() for source in tensor.sources}


def _estimate_needs(
    downloads: Downloads, disk: DiskPlan, format: Format, uploaded: list[PlannedFile], further_reads: int
) -> Needs | None:
    if downloads.limit is None:
        return None
    remote = downloads.sizes().remote
    if streams := bool(disk.dropped or remote):
        log.info(f"Sources and release do not fit together, so they are streamed through {format_size(disk.total)}")
    reads = 1 if disk.cache_size == remote else format.most_source_reads + further_reads
    return Needs(
        streams=streams,
        disk=disk.total,
        memory=_WORKING_BYTES + memory_to_verify(format.level, format.plan.truth),
        download_at_least=downloads.downloaded + remote,
        download_at_most=downloads.downloaded + remote * reads,
        upload=sum(file.size for file in uploaded),
    )


def _require_scratch(format: Format, disk: DiskPlan, folder: Path) -> None:
    if size := format.scratch_size():
        shares_disk = folder.stat().st_dev == format.scratch.stat().st_dev
        size += disk.folder_size if shares_disk else 0
        require_disk(format.scratch, size, "This format, with its temporary copy,")


def _log_left_out(route: Route, plan: Plan) -> None:
    names = (name.partition("/") for name in route.fetched["source"].left_out)
    if left_out := dict.fromkeys(folder + slash for folder, slash, _ in names):
        log.info(f"Leaving out files that no loader reads: {first_few(left_out, _LEFT_OUT_SHOWN)}")
    for rule in sorted(set(plan.skipped.values())):
        log.info(f"Leaving out ({rule}): {first_few((name for name, why in plan.skipped.items() if why == rule), 2)}")


def _reuse_existing(job: Job, route: Route, destination: Destination) -> BuildResult | None:
    """Reuses this release if the destination or an earlier build's folder holds it. Returns None otherwise."""
    present = destination.listing
    if (destination.has_trusted_manifest or _was_built_here(present)) and _is_up_to_date(job, route, present):
        manifest = present.require_manifest()
        card = NewCard(manifest.card or "", manifest.card, manifest.recipe, manifest.sources)
        if destination.card_with_edits(card) == present.card_text():
            log.info("The last build is up to date")
            return BuildResult(manifest, manifest.loader, manifest.verification, destination.commit_nothing())
    for folder in filter(is_release_folder, destination.earlier_builds):
        if _was_built_here(earlier := list_folder(folder)) and _is_up_to_date(job, route, earlier):
            log.info(f"Using {folder}, which is up to date")
            return commit_finished(Release(folder, earlier.require_manifest()), destination)
    return None


def _is_up_to_date(job: Job, route: Route, listing: FileListing) -> bool:
    """Returns whether the listing holds this job's release, by comparing all that determines its bytes."""
    manifest = listing.manifest
    if manifest is None or (manifest.hubtool, manifest.verification.level) != (__version__, job.options.verify):
        return False
    if manifest.recipe != job.recipe.stated() or bool(manifest.ran_source_code) != route.runs_source_code:
        return False
    sources = {role: source.model_dump() for role, source in pins_of(route).items()}
    return sources == manifest.model_dump()["sources"] and listing.is_whole(manifest)


def _was_built_here(listing: FileListing) -> bool:
    """Returns whether this user's hubtool built the release. Anyone can write a manifest that says "verified"."""
    return listing.manifest is not None and replacing.recalled(listing.manifest) is not None
