"""The build: plan and verify the model once, export it in each format, and commit once all have passed."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from hubtool.common.errors import InputError, first_few
from hubtool.common.files import json_among
from hubtool.common.progress import log, user_agrees
from hubtool.common.resources import require_disk
from hubtool.destinations.base import Destination, ScratchDestination
from hubtool.destinations.listing import Release
from hubtool.pipeline import replacing
from hubtool.pipeline.base_license import with_base_license
from hubtool.pipeline.committing import BuildResult, Built, Finished, InPlace, Ready, Skipped, commit_all
from hubtool.pipeline.describe import describe
from hubtool.pipeline.inherit import model_of
from hubtool.pipeline.job import Job, ReleaseJob, all_fetched, fetch, paths_of, pins_of, require_tools
from hubtool.pipeline.needs import Needs, estimate_needs, plan_shared_disk
from hubtool.pipeline.planning import PlannedRelease, plan_release
from hubtool.pipeline.quantizations import is_same_model, with_published_types
from hubtool.pipeline.reuse import earlier_build, is_in_place
from hubtool.pipeline.scoring import ModelScorer, warn_if_no_gain
from hubtool.pipeline.verdict import ModelVerifier, recording_of
from hubtool.pipeline.writing import write_release
from hubtool.recipes.settings import refuse_misspelt_config
from hubtool.release.manifest import CARD_NAME, Manifest
from hubtool.release.scores import Evaluation
from hubtool.routes.base import ConvertedModel, Route
from hubtool.streaming.disk_plan import DiskPlan

_LEFT_OUT_SHOWN = 40


def build(
    job: Job,
    releases: Sequence[ReleaseJob],
    *,
    reuse: bool = True,
    copied: Manifest | None = None,
    check_sources: Callable[[ReleaseJob, Route], None] = lambda release, route: None,
    check_scores: Callable[[Evaluation | None], None] = lambda evaluation: None,
) -> list[BuildResult]:
    """Builds and commits the job's releases. With `copied`, nothing is run, and its checks and scores are written.

    `check_sources` is called for each release once the sources are open, and `check_scores` before any is committed.
    Either may raise.
    """
    route = _open_sources(job, releases)
    model = cache(partial(_plan_model, route))
    for release in releases:
        check_sources(release, route)

    ready: dict[str, Ready] = {}
    planned = []
    for own_job, destination in releases:
        own_job = with_base_license(own_job, route, destination.listing.manifest)
        own_job = with_published_types(_with_earlier_links(own_job, route, destination), route, destination, model)
        if reuse and is_in_place(own_job, route, destination):
            log.info(f"{destination.name} is up to date")
            ready[destination.name] = InPlace(destination)
        elif reuse and (earlier := earlier_build(own_job, route, destination)):
            ready[destination.name] = Finished(destination, earlier)
        else:
            level = "none" if copied else job.options.verify
            planned.append(plan_release(ReleaseJob(own_job, destination), route, model(), level, reuse=reuse))

    with ExitStack() as open_folders:
        if planned:
            built = _make(planned, route, model(), open_folders, copied)
            ready |= {each.destination.name: each for each in built}
        scores = next(filter(None, (each.new_scores for each in ready.values())), None)
        warn_if_no_gain(scores)
        check_scores(scores)
        return commit_all([ready[release.destination.name] for release in releases])


def build_in_scratch(job: Job, copied: Manifest | None = None) -> Release:
    """Builds the job's first release in the scratch folder, for a command that only reads it."""
    first, destination = job.by_format()[0], ScratchDestination(job.fetcher.scratch / "release")
    (result,) = build(first, [ReleaseJob(first, destination)], reuse=False, copied=copied)
    assert result.manifest, "only a dry run has none"
    return Release(destination.folder, result.manifest)


def _open_sources(job: Job, releases: Sequence[ReleaseJob]) -> Route:
    """The sources may be a large download, so what can be refused without them is refused first."""
    for own_job, destination in releases:
        destination.refuse_other_format(own_job.recipe.format)
        destination.refuse_to_lose_work()
    require_tools(job)
    route = fetch(job)
    origin = replacing.origin_of(job, route)
    for _, destination in releases:
        destination.refuse_to_overwrite_sources(paths_of(route))
        if destination.listing.manifest and origin.has_default_name:  # only then must the build wait for the hashes
            replacing.refuse_another_run(origin, pins_of(route), destination)
    if job.recipe.config and not job.fetcher.from_manifest:
        configs = (json_among(taken.paths, "config.json") for taken in all_fetched(route))
        refuse_misspelt_config(job.recipe.config, {key: value for config in configs for key, value in config.items()})
    return route


def _with_earlier_links(job: Job, route: Route, destination: Destination) -> Job:
    """Keeps the card's links to the model's other formats, when this build makes only some of them."""
    old = destination.listing.manifest
    if not old or not old.recipe.get("related") or not is_same_model(old, job, route):
        return job
    return job.with_recipe(related=old.to_recipe().related | job.recipe.related)


def _plan_model(route: Route) -> ConvertedModel:
    recording_of(route)  # a broken one is refused before any work
    model = model_of(route)
    names = (name.partition("/") for name in route.fetched["source"].left_out)
    left_out = dict.fromkeys(folder + slash for folder, slash, _ in names)
    if left_out:
        log.info(f"Leaving out files that no loader reads: {first_few(left_out, _LEFT_OUT_SHOWN)}")
    for rule in sorted(set(model.skipped.values())):
        log.info(f"Leaving out ({rule}): {first_few((name for name, why in model.skipped.items() if why == rule), 2)}")
    return model


def _make(
    planned: Sequence[PlannedRelease],
    route: Route,
    model: ConvertedModel,
    open_folders: ExitStack,
    copied: Manifest | None,
) -> list[Ready]:
    """Writes, verifies and describes each release. Their folders stay open until they are committed."""
    for question in model.questions:
        if not user_agrees(question.facts, question.text):
            raise InputError(question.advice)
    fetcher = planned[0].job.fetcher
    disks = plan_shared_disk(planned, fetcher.downloads)
    needs = estimate_needs(planned, disks, model, has_recording=recording_of(route) is not None)
    scorer = _scorer(planned[0].job, route, model, needs)
    if planned[0].destination.dry_run and any(disk.dropped for disk in disks):
        return [Skipped(release.destination, release, needs) for release in planned]
    for release in planned:
        release.destination.confirm({**release.sizes, CARD_NAME: release.card_size})

    fetcher.downloads.size_caches(disks[0])
    verifier = ModelVerifier(route, planned[0].exporter.level, fetcher.scratch)
    built: list[Ready] = []
    for release, disk in zip(planned, disks, strict=True):
        started = verifier.start(release.exporter.model)  # the reference model now runs in a worker
        folder = open_folders.enter_context(release.destination.begin(disk))
        _require_scratch(release, disk, folder)
        written, stored = write_release(release, folder, disk, started)
        checks = verifier.check_files(release.exporter, stored, release.kept.checks)
        if copied:
            verification, evaluation = copied.verification, copied.evaluation
        else:
            verification = verifier.summarize(release.exporter.model, checks)
            evaluation = scorer.score(release.exporter, stored, release.kept.scores) if scorer else None
        shutil.rmtree(release.exporter.scratch)
        fetcher.downloads.check_remaining()
        finished = describe(
            release.job, route, release.exporter, release.plan.loader, folder, written, verification, evaluation
        )
        if not copied:
            replacing.remember(finished.manifest, replacing.origin_of(release.job, route))
        built.append(Built(release.destination, finished, verification, needs, evaluation))
    return built


def _scorer(job: Job, route: Route, model: ConvertedModel, needs: Needs | None) -> ModelScorer | None:
    if job.samples and needs and needs.streams:
        raise InputError(
            "--samples runs each model many times, so the source and the release must both be on the disk, and they do "
            "not fit. Free some space or raise --max-disk, or leave out --samples."
        )
    return ModelScorer(route, model, job.samples, job.fetcher.scratch) if job.samples else None


def _require_scratch(release: PlannedRelease, disk: DiskPlan, folder: Path) -> None:
    size, scratch = release.plan.scratch_size, release.exporter.scratch
    if size:
        size += disk.folder_size if folder.stat().st_dev == scratch.stat().st_dev else 0
        require_disk(scratch, size, f"The {release.exporter.spec.title} release, with its temporary files,")
