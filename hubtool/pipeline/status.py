"""`status`: which recipes' releases are out of date, and the versions that a repo holds. It builds nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from hubtool.common.errors import CheckFailed, HubError, HubtoolError, InputError, did_you_mean, first_few
from hubtool.common.progress import without_notes
from hubtool.common.version import __version__
from hubtool.destinations.listing import FileListing, list_snapshot
from hubtool.hub.names import as_hub_id
from hubtool.pipeline.formats import recipes_by_format
from hubtool.pipeline.job import as_recorded, recipe_file, recipe_for, workspace
from hubtool.pipeline.options import DEFAULTS
from hubtool.pipeline.quantizations import published_files
from hubtool.pipeline.source_changes import differing_keys, source_changes
from hubtool.recipes import catalog
from hubtool.recipes.schema import Recipe, Source
from hubtool.recipes.sources import Fetcher
from hubtool.release.formats import with_suffix
from hubtool.release.manifest import MANIFEST_NAME, Manifest
from hubtool.scoring.reading import choose_rows
from hubtool.scoring.rows import are_same_samples

if TYPE_CHECKING:
    from hubtool.hub.client import Hub

State = Literal["up to date", "changed", "unpublished", "unknown"]


@dataclass(frozen=True)
class ReleaseStatus:
    recipe: str
    format: str | None
    destination: str | None
    state: State
    reasons: list[str] = field(default_factory=list)
    """What has changed, or why the state is unknown."""


@dataclass(frozen=True)
class Version:
    repo: str
    commit: str
    date: str
    title: str
    tags: list[str]


@dataclass(frozen=True)
class Status:
    is_stale: bool
    """Whether any release is not known to be up to date."""
    releases: list[ReleaseStatus]
    versions: list[Version]
    """The commits of each repo that was named, newest first."""


def status(names: Sequence[str] = (), *, endpoint: str | None = None) -> Status:
    """Compares each named recipe with its releases, and lists each named repo. The default is all in `./recipes`."""
    from hubtool.hub.client import connect

    hub, releases, versions = connect(endpoint), list[ReleaseStatus](), list[Version]()
    if hub.offline:
        raise InputError("`status` asks the Hub what is published, so it needs the network. Unset HF_HUB_OFFLINE.")
    account = cache(lambda: _account(hub))
    for name in dict.fromkeys(names or all_recipes()):
        if recipe_file(name):
            with workspace(DEFAULTS, endpoint) as fetcher, without_notes():
                releases += _releases_of(name, hub, account, fetcher)
        elif hub_id := as_hub_id(name, endpoint):
            versions += _versions_of(hub, *hub_id)
        else:
            hint = did_you_mean(name, catalog.recipe_files())
            raise InputError(f"There is no recipe '{name}'.{hint} Name a recipe, or a repo as NAMESPACE/NAME.")
    return Status(any(release.state != "up to date" for release in releases), releases, versions)


def all_recipes() -> list[str]:
    names = catalog.project_recipes()
    if not names:
        raise InputError("There are no recipes in ./recipes. `hubtool init CHECKPOINT` writes one.")
    return names


def _account(hub: "Hub") -> str:
    if not hub.has_token():
        raise HubError(f"It has no `repo`, so it goes to your account, which is unknown until you {hub.how_to_log_in}.")
    return str(hub.call("check the token", hub.api.whoami)["name"])


def _releases_of(name: str, hub: "Hub", account: Callable[[], str], fetcher: Fetcher) -> list[ReleaseStatus]:
    try:
        recipe = recipe_for(name, DEFAULTS)
        unpinned = recipe.model_copy(update={"included": Source(path=recipe.included.path)})
        recipe = as_recorded(unpinned, DEFAULTS, fetcher)
        by_format = recipes_by_format(recipe)
        repos = {
            format: own.repo or f"{account()}/{with_suffix(recipe.name or name, format, list(by_format))}"
            for format, own in by_format.items()
        }
    except CheckFailed as error:  # the recipe has moved on from its lock
        return [ReleaseStatus(name, None, None, "changed", [str(error)])]
    except (HubtoolError, OSError) as error:
        return [ReleaseStatus(name, None, None, "unknown", [str(error)])]
    releases = []
    for format, own in by_format.items():
        others = {other: repo for other, repo in (own.related | repos).items() if other != format}
        own = own.model_copy(update={"repo": repos[format], "related": others})
        releases.append(ReleaseStatus(name, format, own.repo, *_state_of(own, hub, fetcher)))
    return releases


def _state_of(recipe: Recipe, hub: "Hub", fetcher: Fetcher) -> tuple[State, list[str]]:
    from hubtool.hub.client import RepoNotFound
    from hubtool.hub.snapshot import open_snapshot

    try:
        try:
            listing = list_snapshot(open_snapshot(hub, str(recipe.repo), None))
        except RepoNotFound:
            return "unpublished", [] if hub.has_token() else ["or private, which only a token can show"]
        if MANIFEST_NAME not in listing.sizes:
            return "unpublished", ["the repo exists, and holds no release of hubtool's"]
        changes = list(_changes(recipe, listing, fetcher))
    except (HubtoolError, OSError) as error:
        return "unknown", [str(error)]
    return "changed" if changes else "up to date", changes


def _changes(recipe: Recipe, listing: FileListing, fetcher: Fetcher) -> Iterator[str]:
    """Yields each reason for which `publish` would not find the release in place."""
    manifest = listing.require_manifest()
    yield from source_changes(recipe, manifest.sources, fetcher)
    keys = differing_keys(manifest.recipe, _as_a_build_states(recipe, manifest, listing))
    if "included" in keys:
        keys.remove("included")
        old_files = manifest.recipe.get("included", {}).get("files", {})
        yield f"the included {first_few(differing_keys(old_files, recipe.included.files), 3)}"
    if keys:
        yield f"the recipe's {first_few(keys, 3)}"
    if not are_same_samples(choose_rows(recipe, fetcher), manifest.samples):
        yield "the samples"
    if manifest.hubtool != __version__:
        yield f"hubtool {manifest.hubtool} built it"
    if manifest.verification.level != "forward":
        yield "it is unverified"
    if edited := sorted(listing.faults(manifest).keys() & manifest.files.keys()):
        yield f"{first_few(edited, 3)} on the Hub"


def _as_a_build_states(recipe: Recipe, old: Manifest, listing: FileListing) -> dict[str, Any]:
    """A build keeps the earlier one's links to other formats and its further quantization types."""
    before = old.to_recipe()
    kept: dict[str, object] = {"related": before.related | recipe.related, "base_license": before.base_license}
    if published_files(recipe.format, listing) and set(recipe.quant_types) < set(before.quant_types):
        kept["quantize"] = before.quantize
    return recipe.model_copy(update=kept).stated()


def _versions_of(hub: "Hub", repo: str, revision: str | None) -> list[Version]:
    from hubtool.hub.refs import Refs

    commits = hub.call(f"list the commits of {repo}", lambda: hub.api.list_repo_commits(repo, revision=revision))
    tags = Refs(hub, repo).tags()
    return [
        Version(
            repo=repo,
            commit=commit.commit_id,
            date=f"{commit.created_at:%Y-%m-%d}",
            title=commit.title,
            tags=[tag for tag, tagged in tags.items() if tagged == commit.commit_id],
        )
        for commit in commits
    ]
