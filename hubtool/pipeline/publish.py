"""`publish`: builds if needed, and makes one commit or fills a folder."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hubtool.cards.metadata import words
from hubtool.common.errors import InputError
from hubtool.common.progress import log
from hubtool.destinations.base import Destination
from hubtool.destinations.listing import Change, Release, checked_manifest, is_release_folder
from hubtool.destinations.target import Target
from hubtool.formats.base import commands_for
from hubtool.hub.names import as_hub_id
from hubtool.pipeline import replacing
from hubtool.pipeline.build import build
from hubtool.pipeline.committing import BuildResult, Finished
from hubtool.pipeline.job import ReleaseJob, job_for, linked, recipe_file, workspace
from hubtool.pipeline.needs import Needs
from hubtool.pipeline.options import DEFAULTS, Options, overrides_in
from hubtool.pipeline.relatives import Relatives
from hubtool.pipeline.releases import OpenedRelease, find_release, on_the_hub
from hubtool.pipeline.scoring import confirm_if_no_gain, warn_if_no_gain
from hubtool.release.checks import Verification
from hubtool.release.file_kinds import holds_weights
from hubtool.release.manifest import MANIFEST_NAME, Manifest
from hubtool.release.scores import Evaluation, joined
from hubtool.routes.base import Route

if TYPE_CHECKING:
    from hubtool.hub.client import Hub


@dataclass(frozen=True)
class Published(Evaluation):
    """With several formats, the first release has the scores of all."""

    destination: str
    """The repo's id, or the folder."""
    url: str
    changed: bool
    """False when the destination, or an open pull request, already held this release, and for a dry run."""
    built: bool
    changes: list[Change]
    verification: Verification
    load: str
    dry_run: bool
    commit: str | None = None
    pull_request: str | None = None
    tag: str | None = None
    needs: Needs | None = None
    """The resources that the build needs. None if nothing had to be built, and for a folder without `max_disk`."""
    commands: list[str] = field(default_factory=list)
    """Shell commands that run the release, for GGUF."""
    others: list["Published"] = field(default_factory=list)
    """The releases in the other formats, if several were asked for."""


def publish(
    what: str | Path,
    to: str | Path | None = None,
    *,
    options: Options = DEFAULTS,
    private: bool = False,
    public: bool = False,
    tag: str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    dry_run: bool = False,
    force: bool = False,
    endpoint: str | None = None,
) -> Published:
    """Publishes a recipe, a checkpoint or a finished release to `NS/NAME`, or to a folder if `to` is spelt as one."""
    target = Target(
        to=to,
        revision=revision,
        tag=tag,
        private=private,
        public=public,
        create_pr=create_pr,
        force=force,
        dry_run=dry_run,
        endpoint=endpoint,
        offline=options.offline,
    )
    finished = _finished_release(what, options, target)
    if finished:
        return _publish_finished(finished, target)
    with workspace(options, endpoint, limits_disk=target.limits_disk_by_default) as fetcher, ExitStack() as opened:
        job = job_for(what, to, options, fetcher)
        releases, targets = [], []
        for own_job in job.by_format():
            targets.append(target.for_format(own_job.recipe.format, job.formats))
            destination = opened.enter_context(targets[-1].open(own_job.name, own_job.recipe.repo, is_finished=False))
            releases.append(ReleaseJob(own_job, destination))
        named_repos = {each.destination.name: each.job.recipe.repo for each in releases}
        results = build(
            job, linked(releases), check_sources=partial(_check, named_repos), check_scores=partial(_confirm, target)
        )
        first, *others = map(_published, results, (release.destination for release in releases), targets)
        return replace(first, others=others, **vars(joined([first, *others])))


def _check(named_repos: Mapping[str, str | None], release: ReleaseJob, route: Route) -> None:
    """Refuses what would lose work at the destination, and decides whether a new repo is private."""
    job, destination = release
    replacing.refuse_to_replace_the_base(job, route, destination)
    if len(named_repos) > 1:
        replacing.refuse_to_replace_the_source(route, destination)
    replacing.refuse_dropped_flags(job, route, destination)

    def private_relative(hub: "Hub") -> str | None:
        relatives = Relatives(
            siblings_of=words([named_repos[destination.name], destination.repo, *job.recipe.related.values()])
        )
        relatives.add_route(route)
        return relatives.first_private(job.fetcher.hub, hub)

    destination.choose_visibility(job.recipe.private, private_relative)


def _confirm(target: Target, evaluation: Evaluation | None) -> None:
    if not target.dry_run:
        confirm_if_no_gain(evaluation)


def _finished_release(what: str | Path, options: Options, target: Target) -> OpenedRelease | None:
    """Returns the release that `what` names, unless the options ask for a new build from its weights."""
    if recipe_file(what) or "format" in overrides_in(options):
        return None
    has_build_options = overrides_in(options) or options.source or options.base
    if is_release_folder(Path(what).expanduser()):
        if has_build_options:
            raise InputError(f"{what} is a finished release, so build options cannot change it. Convert it again.")
        return find_release(what, None, offline=options.offline)
    hub_id = as_hub_id(what)
    if not hub_id or has_build_options:
        return None
    from hubtool.hub.client import connect, connect_for_sources
    from hubtool.hub.snapshot import open_snapshot

    is_own = str(target.to).lower() == hub_id[0].lower()
    hub = (connect if is_own else connect_for_sources)(target.endpoint, offline=options.offline)
    snapshot = open_snapshot(hub, *hub_id)
    return on_the_hub(snapshot) if MANIFEST_NAME in snapshot.files else None


def _publish_finished(found: OpenedRelease, target: Target) -> Published:
    listing, copied_repo = found.listing, found.snapshot.repo if found.snapshot else None
    log.info(f"{listing.label} is a finished release, so its hashes are checked and it is not verified again")
    remedy = "Build or pull the release again."
    if copied_repo:
        remedy = "Name an earlier commit or, to build from the files that are there now, add --format safetensors."
    manifest = checked_manifest(listing, remedy)
    recipe = manifest.to_recipe()
    # The recipe of a release on the Hub names that very repo, which may be someone else's.
    name, repo = (found.name, None) if copied_repo else (recipe.name or found.name, recipe.repo)
    with target.open(name, repo, is_finished=True) as destination:
        is_rollback = bool(copied_repo) and str(destination.repo).lower() == str(copied_repo).lower()
        origin = replacing.recalled(manifest)
        if origin and not is_rollback:
            is_default = origin.has_default_name and target.to is None
            replacing.refuse_another_run(replace(origin, has_default_name=is_default), manifest.sources, destination)
            replacing.refuse_finished_without_flags(manifest, origin, destination)

        def private_relative(hub: "Hub") -> str | None:
            from hubtool.hub.client import connect_for_sources

            relatives = Relatives(sources=words(copied_repo), siblings_of=words(destination.repo))
            relatives.add_release(manifest)
            return relatives.first_private(connect_for_sources(target.endpoint, offline=False), hub)

        destination.choose_visibility(recipe.private, private_relative)
        warn_if_no_gain(manifest.evaluation)
        _confirm(target, manifest.evaluation)
        release = Release(found.local_folder([MANIFEST_NAME, *_files_to_read(manifest, destination)]), manifest)
        return _published(Finished(destination, release, is_rollback).commit(), destination, target)


def _files_to_read(manifest: Manifest, destination: Destination) -> list[str]:
    """Weights are read only to be sent. Every other file is also searched for tokens."""
    return [
        name
        for name, record in manifest.files.items()
        if not holds_weights(name)
        or name in manifest.included
        or not (destination.dry_run or destination.listing.has(name, record))
    ]


def _published(result: BuildResult, destination: Destination, target: Target) -> Published:
    if result.manifest:
        _warn_if_unverified_or_unlicensed(result.manifest)
    return Published(
        destination=destination.name,
        url=destination.url,
        changed=result.commit.is_new,
        built=result.built,
        changes=result.commit.changes,
        verification=result.verification,
        load=destination.load_line(result.loader, result.commit),
        dry_run=target.dry_run,
        commit=result.commit.commit,
        pull_request=result.commit.pull_request,
        tag=target.tag,
        needs=result.needs,
        **vars(result.evaluation),
        commands=commands_for(
            result.manifest, destination.repo, Path(str(target.to)).expanduser(), is_private=destination.is_private
        ),
    )


def _warn_if_unverified_or_unlicensed(manifest: Manifest) -> None:
    if manifest.verification.level != "forward":
        log.warning(f"This release is unverified (--verify {manifest.verification.level}), and its card says so.")
    if not manifest.license:
        log.warning("No licence is known. Build with --set license=ID, or state one in the recipe or on the card.")
