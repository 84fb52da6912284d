"""`publish`: builds if needed, and makes one commit or fills a folder."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hubtool.hub.names import is_name, is_repo_id, spelled_as_path
from hubtool.pipeline.build import Built, as_found, build_in_place, is_up_to_date
from hubtool.pipeline.check import Report, unmeasured
from hubtool.pipeline.convert import DIST
from hubtool.pipeline.job import Job, recipe_file, recipe_for, workspace
from hubtool.pipeline.options import DEFAULTS, Options, overrides_in
from hubtool.release.finished import is_release_folder, open_checked
from hubtool.release.folder import FolderDestination
from hubtool.release.holdings import Change, of_folder
from hubtool.release.manifest import CARD_NAME, MANIFEST_NAME, Manifest, read_manifest
from hubtool.release.target import Target
from hubtool.runtime.cache import cache_folder, cache_key, exclusive
from hubtool.runtime.errors import HubError, InputError
from hubtool.runtime.progress import log
from hubtool.runtime.staging import staged

if TYPE_CHECKING:
    from hubtool.hub.client import Hub
    from hubtool.release.hub_commit import Landed
    from hubtool.release.hub_repo import HubDestination


@dataclass(frozen=True)
class Published:
    destination: str
    """The repo's id, or the folder."""
    url: str
    changed: bool
    """False when the destination, or an open pull request, already held this release, and for a dry run."""
    built: bool
    changes: list[Change]
    verification: Report
    load: str
    dry_run: bool
    commit: str | None = None
    pull_request: str | None = None
    tag: str | None = None


def publish(
    what: str | Path,
    to: str | Path | None = None,
    *,
    options: Options = DEFAULTS,
    private: bool = False,
    tag: str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    dry_run: bool = False,
    force: bool = False,
    endpoint: str | None = None,
) -> Published:
    """Publishes a recipe, a checkpoint or a finished release to `NS/NAME`, or to a folder if `to` is spelt as one."""
    target = Target("", revision, tag, private, create_pr, force)
    with workspace(options, endpoint) as fetcher:
        subject: Job | Path
        if not recipe_file(what) and is_release_folder(subject := Path(what).expanduser()):
            if overrides_in(options) or options.source or options.base:
                raise InputError(f"{what} is a finished release, so build options cannot change it. Convert it again.")
            log.info(f"{what} is a finished release, so its hashes are checked and it is not verified again")
        else:
            subject = Job(recipe_for(what, options), options, fetcher)
        if isinstance(to, Path) or (to and spelled_as_path(to)):
            if target != Target("", force=force):
                raise InputError("--private, --tag, --revision and --create-pr apply to the Hub, not to a folder.")
            return _to_folder(subject, Path(to).expanduser(), force=force, dry_run=dry_run)
        if to is not None and not is_repo_id(to):
            raise InputError(f"--to {to} is not a repo. Write NAMESPACE/NAME for the Hub, or ./{to} for a folder.")
        hub = _logged_in(endpoint, options)
        return _to_hub(subject, hub, replace(target, repo=to or _default_repo(subject, hub)), dry_run=dry_run)


def _to_folder(subject: Job | Path, folder: Path, *, force: bool, dry_run: bool) -> Published:
    if isinstance(subject, Job):
        built, changes = build_in_place(subject, folder, force=force, dry_run=dry_run)
    else:
        built = _finished(subject)
        with staged(folder) as stage:
            destination = FolderDestination(stage, force=force)
            changes = destination.changes(built.release.files)
            if not dry_run:
                destination.copy_in(built.release.files, subject.joinpath, changes)
                destination.commit(changes)
    manifest = built.release.manifest
    _warn_of_gaps(manifest)
    load, place = manifest.loader.line(folder.as_posix()), folder.resolve()
    return Published(
        str(place), place.as_uri(), bool(changes) and not dry_run, built.is_new, changes, built.report, load, dry_run
    )


def _logged_in(endpoint: str | None, options: Options) -> "Hub":
    from hubtool.hub.client import connect

    hub = connect(endpoint, offline=options.offline)
    if hub.offline:
        raise InputError(
            "Publishing to the Hub needs the network. Drop --offline and HF_HUB_OFFLINE, or use --to ./folder."
        )
    if not hub.has_token():
        raise HubError(
            f"There is no token for {hub.endpoint}. Run `hf auth login` or set HF_TOKEN, or publish without an "
            "account: --to ./folder" + (". An --endpoint gets only HF_TOKEN." if endpoint else "")
        )
    return hub


def _default_repo(subject: Job | Path, hub: "Hub") -> str:
    recipe = subject.recipe if isinstance(subject, Job) else read_manifest(subject / MANIFEST_NAME).to_recipe()
    if recipe.repo:
        return recipe.repo
    name = subject.name if isinstance(subject, Job) else recipe.name or subject.resolve().name
    if not is_name(name):
        raise InputError(f"The Hub does not take '{name}' as a name. Choose one with --to NAMESPACE/NAME.")
    return f"{hub.call('check the token', hub.api.whoami)['name']}/{name}"


def _to_hub(subject: Job | Path, hub: "Hub", target: Target, *, dry_run: bool) -> Published:
    from hubtool.release.hub_repo import HubDestination

    # A build stays here until it has landed, so that a run after a failed upload need not make it again.
    kept = cache_folder("builds") / cache_key(f"{hub.endpoint}/{target.repo}")
    with exclusive(str(kept)):
        destination = HubDestination(hub, target)
        if isinstance(subject, Path):
            result = _upload(_finished(subject), destination, dry_run=dry_run)
        else:
            subject.fill_in(repo=target.repo)
            subject.require_extras()
            if is_up_to_date(subject, destination.holdings):
                manifest = destination.holdings.require_manifest()
                landed = destination.leave_as_it_is(dry_run=dry_run)
                result = _result(destination, manifest, unmeasured(manifest.verification), [], landed, dry_run=dry_run)
            else:
                destination.check_tag(will_commit=True)
                result = _upload(_build_or_reuse(subject, kept), destination, dry_run=dry_run)
        if not dry_run:
            shutil.rmtree(kept, ignore_errors=True)
        return result


def _build_or_reuse(job: Job, kept: Path) -> Built:
    converted = DIST / job.name
    if is_release_folder(converted) and is_up_to_date(job, holdings := of_folder(converted)):
        log.info(f"Using {converted}, which is up to date")
        return as_found(converted, holdings.require_manifest())
    return build_in_place(job, kept, force=True)[0]


def _finished(folder: Path) -> Built:
    return as_found(folder, open_checked(folder).manifest)


def _upload(built: Built, destination: "HubDestination", *, dry_run: bool) -> Published:
    release, manifest = built.release, built.release.manifest
    if (named := manifest.recipe.get("repo")) != destination.repo:
        log.warning(
            f"The card's snippets name {named or 'no repo'}. Convert with --set repo={destination.repo} to mend that."
        )
    if (changes := destination.changes(release)) and CARD_NAME in release.files:
        destination.check_card(release)
    title = f"Publish {destination.repo.partition('/')[2]} with hubtool {manifest.hubtool}"
    lines = [f"Verification: {built.report.level}"]
    lines += [f"{m.name}: error {m.error:.2e}, tolerance {m.tolerance:g}" for m in built.report.measures]
    if built.report.delta_lost is not None:
        lines.append(f"Rounding lost {built.report.delta_lost:.1%} of the adapter's delta")
    landed = None if dry_run else destination.publish(release, title, "\n".join(lines))
    return replace(_result(destination, manifest, built.report, changes, landed, dry_run=dry_run), built=built.is_new)


def _result(
    destination: "HubDestination",
    manifest: Manifest,
    report: Report,
    changes: list[Change],
    landed: "Landed | None",
    *,
    dry_run: bool,
) -> Published:
    _warn_of_gaps(manifest)
    proposed = f"refs/pr/{landed.pull_request.rpartition('/')[2]}" if landed and landed.pull_request else None
    load = manifest.loader.line(destination.repo, revision=proposed or destination.target.revision)
    result = Published(
        destination.repo, destination.url, False, False, changes, report, load, dry_run, tag=destination.target.tag
    )
    return (
        replace(result, changed=landed.is_new, commit=landed.commit, pull_request=landed.pull_request)
        if landed
        else result
    )


def _warn_of_gaps(manifest: Manifest) -> None:
    if manifest.verification.level != "forward":
        log.warning(f"This release is unverified (--verify {manifest.verification.level}), and its card says so.")
    if not manifest.license:
        log.warning("No licence is known, so the card states none. Give one with --set license=ID, or in the recipe.")
