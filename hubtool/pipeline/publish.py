"""`publish`: builds if needed, and makes one commit or fills a folder."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hubtool.hub.names import is_name, is_repo_id, spelled_as_path
from hubtool.pipeline.build import Delivered, build, deliver
from hubtool.pipeline.job import recipe_file, recipe_for, resolve, workspace
from hubtool.pipeline.options import DEFAULTS, Options, overrides_in
from hubtool.pipeline.room import Needs, NotBuilt, within_budget
from hubtool.recipes.sources import Fetcher
from hubtool.release.destination import Destination
from hubtool.release.finished import is_release_folder, open_checked
from hubtool.release.folder import folder_destination
from hubtool.release.holdings import Change
from hubtool.release.manifest import MANIFEST_NAME, Manifest, read_manifest
from hubtool.release.target import Target
from hubtool.release.verification import Verification
from hubtool.runtime.errors import HubError, InputError
from hubtool.runtime.progress import log

if TYPE_CHECKING:
    from hubtool.hub.client import Hub


@dataclass(frozen=True)
class Published:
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
    """What the build takes. None if there was nothing to build, and for a folder without `max_disk`."""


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
    folder = Path(to).expanduser() if to is not None and (isinstance(to, Path) or spelled_as_path(to)) else None
    with ExitStack() as stack:
        fetcher = stack.enter_context(workspace(options, endpoint))
        if not folder or options.max_disk is not None:  # a folder may be on any disk, and has a check of its own
            fetcher = stack.enter_context(within_budget(fetcher, options))
        subject = _subject(what, options, fetcher)
        opening: AbstractContextManager[Destination]
        if folder:
            if target != Target("", force=force):
                raise InputError("--private, --tag, --revision and --create-pr apply to the Hub, not to a folder.")
            opening = folder_destination(folder, force=force, dry_run=dry_run)
        else:
            from hubtool.release.hub_repo import hub_destination

            if to is not None and not is_repo_id(str(to)):
                raise InputError(f"--to {to} is not a repo. Write NAMESPACE/NAME for the Hub, or ./{to} for a folder.")
            hub = _logged_in(endpoint, options)
            target = replace(target, repo=str(to or subject.repo or _own_repo(subject.name, hub)))
            opening = hub_destination(hub, target, dry_run=dry_run)
        with opening as destination:
            try:
                delivered = subject.send(destination, target.repo)
            except NotBuilt as estimate:
                return Published(
                    destination=destination.name,
                    url=destination.url,
                    changed=False,
                    built=False,
                    changes=estimate.changes,
                    verification=Verification("none"),
                    load=estimate.loader.line(target.repo, revision),
                    dry_run=True,
                    tag=tag,
                    needs=estimate.needs,
                )
    _warn_of_gaps(delivered.manifest)
    landing = delivered.landing
    proposed = f"refs/pr/{landing.pull_request.rpartition('/')[2]}" if landing.pull_request else None
    return Published(
        destination=destination.name,
        url=destination.url,
        changed=landing.is_new,
        built=delivered.built,
        changes=landing.changes,
        verification=delivered.verification,
        load=delivered.manifest.loader.line(folder.as_posix() if folder else target.repo, proposed or revision),
        dry_run=dry_run,
        commit=landing.commit,
        pull_request=landing.pull_request,
        tag=tag,
        needs=delivered.needs,
    )


@dataclass(frozen=True)
class _Subject:
    """Something to publish: a recipe to build, or a release that is finished."""

    name: str
    repo: str | None
    send: Callable[[Destination, str], Delivered]
    """Also takes the repo that the card's snippets should name, if it goes to one."""


def _subject(what: str | Path, options: Options, fetcher: Fetcher) -> _Subject:
    folder = Path(what).expanduser()
    if recipe_file(what) or not is_release_folder(folder) or "format" in overrides_in(options):
        job = resolve(recipe_for(what, options), options, fetcher)
        return _Subject(job.name, job.recipe.repo, lambda to, repo: build(job.for_repo(repo) if repo else job, to))
    if overrides_in(options) or options.source or options.base:
        raise InputError(f"{what} is a finished release, so build options cannot change it. Convert it again.")
    log.info(f"{what} is a finished release, so its hashes are checked and it is not verified again")
    recipe = read_manifest(folder / MANIFEST_NAME).to_recipe()
    return _Subject(recipe.name or folder.resolve().name, recipe.repo, lambda to, _: deliver(open_checked(folder), to))


def _logged_in(endpoint: str | None, options: Options) -> "Hub":
    from hubtool.hub.client import connect

    hub = connect(endpoint, offline=options.offline, to_write=True)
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


def _own_repo(name: str, hub: "Hub") -> str:
    if not is_name(name):
        raise InputError(f"The Hub does not take '{name}' as a name. Choose one with --to NAMESPACE/NAME.")
    return f"{hub.call('check the token', hub.api.whoami)['name']}/{name}"


def _warn_of_gaps(manifest: Manifest) -> None:
    if manifest.verification.level != "forward":
        log.warning(f"This release is unverified (--verify {manifest.verification.level}), and its card says so.")
    if not manifest.license:
        log.warning("No licence is known. Build with --set license=ID, or state one in the recipe or on the card.")
