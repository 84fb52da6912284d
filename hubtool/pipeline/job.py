"""The first two steps of a build: resolving a recipe, and fetching its sources."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from hubtool.common.cache import scratch_folder
from hubtool.common.errors import InputError, did_you_mean
from hubtool.common.files import sha256_of
from hubtool.common.text import parse_size
from hubtool.common.workers import worker_scope
from hubtool.destinations.base import Destination
from hubtool.destinations.listing import is_release_folder
from hubtool.formats.base import Exporter, exporter_for
from hubtool.hub.names import as_hub_id, exists_here, file_name, is_name
from hubtool.models.run_folder import trained_part
from hubtool.pipeline.formats import disk_ratio, keeps_adapter, recipes_by_format, require_tools_of_format
from hubtool.pipeline.options import Options, overrides_in
from hubtool.recipes import catalog, lockfile
from hubtool.recipes.include import with_included_pinned
from hubtool.recipes.lockfile import Pins
from hubtool.recipes.schema import Recipe
from hubtool.recipes.settings import with_typed_settings
from hubtool.recipes.sources import FetchedSource, Fetcher, OpenedSource
from hubtool.release.checks import Level
from hubtool.release.formats import FORMATS, format_of_file, formats_in, with_suffix
from hubtool.routes.base import ConvertedModel, Request, Route
from hubtool.routes.table import ADAPTER_ROUTES, recognised_route, refuse_keys_of_other_routes, stated_route
from hubtool.scoring.reading import choose_rows
from hubtool.scoring.rows import ChosenRows
from hubtool.streaming.downloads import Downloads

_FILE_ENDINGS = re.compile(r"\.(zip|tar|tar\.gz|tgz|pth\.tar|pth|pt|bin|safetensors|ckpt.*)$")


@contextmanager
def workspace(options: Options, endpoint: str | None = None, *, limits_disk: bool = False) -> Iterator[Fetcher]:
    """Gives one command its scratch folder, workers and downloads.

    With `limits_disk` or `--max-disk`, weights that do not fit on the disk stay on the Hub.
    """
    try:
        max_disk = None if options.max_disk is None else parse_size(str(options.max_disk))
    except ValueError as error:
        raise InputError(f"--max-disk: {error}.") from None
    with (
        scratch_folder() as scratch,
        worker_scope(keep=not options.trust_remote_code),  # code that ran stays registered with transformers
        Downloads(scratch, is_limited=limits_disk or max_disk is not None, max_disk=max_disk) as downloads,
    ):
        yield Fetcher(scratch, downloads, options.offline, options.locked, endpoint)


@dataclass(frozen=True, kw_only=True)
class Job:
    """A resolved recipe: its name and its route are known."""

    name: str
    """The model's name. Only a job of `by_format` has its format's suffix."""
    recipe: Recipe
    route: type[Route]
    options: Options
    fetcher: Fetcher
    source: OpenedSource | None
    """The opened source, if it had to be listed to find the name or the route."""
    has_default_name: bool = False
    """Whether hubtool chose the name, and the user named no other place for the release."""
    is_from_recipe_file: bool = False
    has_derived_name: bool = False
    """Whether the name comes from the source, and not from the recipe."""
    given: Mapping[str, Path] = field(default_factory=dict)
    """Files for the exporter to take as they are."""
    samples: ChosenRows | None = None

    @property
    def formats(self) -> list[str]:
        return formats_in(self.recipe.format)

    def by_format(self) -> list["Job"]:
        """Returns a job for each release, as it would be if only that format had been asked for."""
        jobs = []
        for format, recipe in recipes_by_format(self.recipe).items():
            name = with_suffix(self.name, format, self.formats)
            if self.has_derived_name and recipe.name:
                recipe = recipe.model_copy(update={"name": name})
            jobs.append(replace(self, name=name, recipe=recipe))
        return jobs

    def with_recipe(self, **changes: object) -> "Job":
        return replace(self, recipe=self.recipe.model_copy(update=changes))

    def as_asked(self, what: str | Path, place: str | Path | None) -> "Job":
        """Records whether the user gave a recipe file, and whether they named a destination."""
        is_default = self.has_default_name and place is None and not recipe_file(what)
        return replace(self, has_default_name=is_default, is_from_recipe_file=bool(recipe_file(what)))


class ReleaseJob(NamedTuple):
    """One release of a build: a job of one format, and where it goes."""

    job: Job
    destination: Destination


def linked(releases: Sequence[ReleaseJob]) -> list[ReleaseJob]:
    """Returns the releases with each recipe naming its own repo, and the others', for the cards."""
    repos = {job.recipe.format: destination.repo or job.recipe.repo for job, destination in releases}
    result = []
    for job, destination in releases:
        known = job.recipe.related | {format: repo for format, repo in repos.items() if repo}
        others = {format: repo for format, repo in known.items() if format != job.recipe.format}
        result.append(ReleaseJob(job.with_recipe(repo=repos[job.recipe.format], related=others), destination))
    return result


def job_for(what: str | Path, place: str | Path | None, options: Options, fetcher: Fetcher) -> Job:
    """Returns the job for what the user named, with its samples read."""
    job = _job_for(what, place, options, fetcher)
    return replace(job, samples=choose_rows(job.recipe, fetcher))


def _job_for(what: str | Path, place: str | Path | None, options: Options, fetcher: Fetcher) -> Job:
    """`what` is a recipe, a checkpoint, or a file that another tool has converted."""
    path = Path(what).expanduser()
    format = format_of_file(path)
    if format is None:
        recipe = recipe_for(what, options)
        if recipe.supplied:
            raise InputError(
                "`supplied` is filled in by hubtool. Remove it, and pass that file in place of the recipe."
            )
        return resolve(recipe, options, fetcher).as_asked(what, place)
    if not options.source:
        raise InputError(f"{path.name} does not say what it was made from. Name that with --source, to verify it.")
    source, options = options.source, replace(options, source=None)
    asked = overrides_in(options)
    if asked.keys() & {"quantize", "dtype", "max_shard_size"} or asked.get("format", format) != format:
        raise InputError(f"{path.name} is published as it is. To get another type or format, publish {source} itself.")
    options = replace(options, format=format)
    as_it_is = {"supplied": sha256_of(path), "quantize": None}
    job = resolve(recipe_for(source, options).model_copy(update=as_it_is), options, fetcher)
    return replace(job.as_asked(source, place), given={path.name: path})


def resolve(recipe: Recipe, options: Options, fetcher: Fetcher, *, writes_release: bool = True) -> Job:
    """Returns the job with its route and its name. It lists the source's files if the recipe lacks either."""
    recipe = as_recorded(recipe, options, fetcher)
    ratio = sum(map(disk_ratio, recipes_by_format(recipe).values()))
    fetcher = replace(fetcher, release_ratio=ratio if writes_release else 0)
    route, name, source = stated_route(recipe), recipe.name, None
    has_default_name = name is None and recipe.repo is None
    if route is None or name is None:
        source = _open_source(recipe, options, fetcher)
        route = route or recognised_route(source.tree, has_base=bool(options.base or recipe.base.place))
    refuse_keys_of_other_routes(recipe, route)
    if options.base and "base" not in route.recipe_keys:
        raise InputError(f"--base does not apply to {route.description}. Leave it out.")
    if keeps_adapter(recipe) and route not in ADAPTER_ROUTES:
        raise InputError(
            f"--format adapter needs a PEFT adapter, and the source is {route.description}. Remove adapter from "
            "--format."
        )
    has_derived_name = name is None
    if name is None:
        assert source
        own_name = route.release_name(_request(recipe, options, fetcher), source.tree)
        name, is_public = own_name or _name_of(recipe, source)
        # A name that comes from a local path is not stored, or the bytes would depend on the source's location.
        if is_public and is_name(name):
            recipe = recipe.model_copy(update={"name": name})
    return Job(
        name=name,
        recipe=recipe,
        route=route,
        options=options,
        fetcher=fetcher,
        source=source,
        has_default_name=has_default_name,
        has_derived_name=has_derived_name,
    )


def as_recorded(recipe: Recipe, options: Options, fetcher: Fetcher) -> Recipe:
    """Returns the recipe in the form that a manifest holds."""
    if not fetcher.from_manifest:
        recipe = _with_ignore_inside(with_typed_settings(recipe), options)
    return with_included_pinned(recipe, fetcher)


def _with_ignore_inside(recipe: Recipe, options: Options) -> Recipe:
    """Makes the paths in `ignore` relative to the source, so that the manifest holds no local path."""
    source = Path(options.source or recipe.source.path or "").expanduser().resolve()
    folder, patterns = source if source.is_dir() else source.parent, []
    for pattern in recipe.ignore:
        path = Path(pattern).expanduser().resolve()
        if not re.match(r"[/\\~]|\.\.[/\\]|[A-Za-z]:[/\\]", pattern):
            patterns.append(pattern)
        elif path.is_relative_to(folder):
            patterns.append(path.relative_to(folder).as_posix())
        elif path.parent in folder.parents:  # the run's folder lends files to a checkpoint, under their own names
            patterns.append(path.name)
    return recipe.model_copy(update={"ignore": patterns})


def open_exporter(model: ConvertedModel, job: Job, level: Level) -> Exporter:
    """Returns the exporter for a job of one format, with a new scratch folder of its own."""
    if keeps_adapter(job.recipe):
        assert model.unmerge, "other sources have been refused"
        model = model.unmerge(model)
    scratch = Path(tempfile.mkdtemp(dir=job.fetcher.scratch))
    return exporter_for(job.recipe.format)(model, job.recipe, level, scratch, job.fetcher.offline, job.given)


def require_tools(job: Job) -> None:
    job.route.require_extras(job.options.verify)
    for recipe in recipes_by_format(job.recipe).values():
        require_tools_of_format(recipe, job.options.verify)


def fetch(job: Job) -> Route:
    """Fetches the files that the route needs, checks them against their pins, and returns the route."""
    source = job.source or _open_source(job.recipe, job.options, job.fetcher)
    return job.route(_request(job.recipe, job.options, job.fetcher), source)


def pins_of(route: Route) -> Pins:
    return {role: taken.record for role, taken in route.fetched.items()}


def all_fetched(route: Route) -> list[FetchedSource]:
    """Returns each source of the route, and the bases below it in a stack of adapters."""
    return [taken for top in route.fetched.values() for taken in top.with_its_bases()]


def paths_of(route: Route) -> list[Path]:
    return [path for taken in all_fetched(route) for path in taken.paths.values()]


def _request(recipe: Recipe, options: Options, fetcher: Fetcher) -> Request:
    return Request(recipe, fetcher, options.verify, options.bases, options.trust_remote_code, keeps_adapter(recipe))


def _open_source(recipe: Recipe, options: Options, fetcher: Fetcher) -> OpenedSource:
    source, route = recipe.source, stated_route(recipe)
    if route and not source.place and not source.files:
        route.require_extras("none")
        source = route.implied_source(recipe) or source
    opened = fetcher.open("source", source, Path(options.source) if options.source else None)
    return trained_part(opened).with_recording(recipe.ignore)


def _name_of(recipe: Recipe, opened: OpenedSource) -> tuple[str, bool]:
    source = recipe.source
    name = source.hub or (file_name(source.url) if source.url else Path(opened.tree.label).resolve().name)
    return _FILE_ENDINGS.sub("", name.rpartition("/")[2]), bool(source.hub or source.url)


def recipe_file(what: str | Path) -> Path | None:
    if isinstance(what, str) and what in (known := catalog.recipe_files()):
        return known[what]
    return Path(what).expanduser() if str(what).lower().endswith(".toml") else None


def recipe_for(what: str | Path, options: Options) -> Recipe:
    """Returns the recipe, with overrides, for a recipe's name or file or for a bare checkpoint."""
    if path := recipe_file(what):
        recipe = catalog.load_recipe(path, overrides_in(options))
        if recipe.repo and "repo" not in options.set and "format" in overrides_in(options):
            recipe = _with_repo_of_format(recipe, catalog.stated_format(path))
        return lockfile.pinned(recipe, lockfile.pins_of(path), path.stem)
    if options.source:
        raise InputError(
            f"--source goes with a recipe, and {what} is not one.{did_you_mean(str(what), catalog.recipe_files())}"
        )
    return catalog.with_overrides(
        {"source": bare_source(what, options)}, overrides_in(options), "--set" if options.set else "The options"
    )


def _with_repo_of_format(recipe: Recipe, own_format: str) -> Recipe:
    """Returns the recipe with a repo for its formats, since the recipe's `repo` is for the recipe's own."""
    if recipe.format == own_format:
        return recipe
    repo, formats = str(recipe.repo), formats_in(recipe.format)
    if own_format in FORMATS:
        repo = repo.removesuffix(FORMATS[own_format].suffix)
    if len(formats) == 1:
        own_formats = [format for format in own_format.split(",") if format in FORMATS]
        repo = with_suffix(repo, formats[0], own_formats if len(own_formats) > 1 else formats)
    return recipe.model_copy(update={"repo": repo})


def bare_source(what: str | Path, options: Options) -> dict[str, object]:
    if hub_id := as_hub_id(what):
        return {"hub": hub_id[0], "revision": hub_id[1]}
    if isinstance(what, str) and re.match(r"https?://", what):
        return {"url": what}
    if not exists_here(what):
        raise InputError(
            f"There is no recipe, file or folder '{what}'.{did_you_mean(str(what), catalog.recipe_files())} "
            "`hubtool list` shows the recipes."
        )
    if is_release_folder(Path(what).expanduser()) and "format" not in overrides_in(options):
        raise InputError(f"{what} is a finished release, not a checkpoint. `publish`, `verify` and `export` take one.")
    return {"path": str(what)}
