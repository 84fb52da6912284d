"""One recipe on its way to a release. Each step is taken when it is first needed, so that refusals come early."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from hubtool.hub.names import as_hub_id, exists_here, is_name
from hubtool.pipeline.options import Options, overrides_in
from hubtool.recipes import catalog, lockfile
from hubtool.recipes.lockfile import Pins
from hubtool.recipes.schema import Recipe
from hubtool.recipes.sources import Fetcher, Opened
from hubtool.recipes.urls import file_name
from hubtool.release.finished import is_release_folder
from hubtool.release.manifest import Manifest
from hubtool.routes.base import Request, Route
from hubtool.routes.table import recognised_route, refuse_foreign_keys, stated_route
from hubtool.runtime.cache import scratch_folder
from hubtool.runtime.errors import InputError, did_you_mean
from hubtool.runtime.version import __version__
from hubtool.runtime.workers import worker_scope


@contextmanager
def workspace(options: Options, endpoint: str | None = None) -> Iterator[Fetcher]:
    """Scratch space and workers for one command."""
    with scratch_folder() as scratch, worker_scope():
        yield Fetcher(scratch, options.offline, options.locked, endpoint)


def recipe_file(what: str | Path) -> Path | None:
    if isinstance(what, str) and what in (known := catalog.recipe_files()):
        return known[what]
    return Path(what).expanduser() if str(what).lower().endswith(".toml") else None


def recipe_for(what: str | Path, options: Options) -> Recipe:
    """`what` is a recipe's name or file, or a bare checkpoint."""
    if path := recipe_file(what):
        recipe = catalog.load_recipe(path, overrides_in(options))
        return lockfile.pinned(recipe, lockfile.pins_of(path), path.stem)
    if options.source:
        raise InputError(
            f"--source goes with a recipe, and {what} is not one.{did_you_mean(str(what), catalog.recipe_files())}"
        )
    return catalog.with_overrides(
        {"source": bare_source(what)}, overrides_in(options), "--set" if options.set else "The options"
    )


def bare_source(what: str | Path) -> dict[str, object]:
    if isinstance(what, str) and re.match(r"https?://", what):
        return {"url": what}
    if hub_id := as_hub_id(what):
        return {"hub": hub_id[0], "revision": hub_id[1]}
    if not exists_here(what):
        raise InputError(
            f"There is no recipe, file or folder '{what}'.{did_you_mean(str(what), catalog.recipe_files())} "
            "`hubtool list` shows the recipes."
        )
    if is_release_folder(Path(what).expanduser()):
        raise InputError(f"{what} is a finished release, not a checkpoint. `publish`, `verify` and `export` take one.")
    return {"path": str(what)}


class Job:
    def __init__(self, recipe: Recipe, options: Options, fetcher: Fetcher) -> None:
        self.options, self.fetcher = options, fetcher
        base = str(options.base) if options.base else None
        self._request = Request(recipe, fetcher, options.verify, base, options.trust_remote_code)
        self._local_copy = Path(options.source) if options.source else None

    @property
    def recipe(self) -> Recipe:
        return self._request.recipe

    def fill_in(self, **values: str) -> None:
        self._request = replace(self._request, recipe=self.recipe.model_copy(update=values))

    @cached_property
    def route_class(self) -> type[Route]:
        route = stated_route(self.recipe) or recognised_route(self._source.tree)
        refuse_foreign_keys(self.recipe, route)
        if self.options.base and "base" not in route.recipe_keys:
            raise InputError(f"--base applies to adapters, and this is {route.description}. Leave it out.")
        return route

    @cached_property
    def _source(self) -> Opened:
        source, route = self.recipe.source, stated_route(self.recipe)
        if route and not source.place and not source.files:
            route.require_extras("none")
            source = route.implied_source(self.recipe) or source
        return self.fetcher.open("source", source, self._local_copy)

    @cached_property
    def name(self) -> str:
        """A name that comes from a local path is not stored, or the bytes would depend on where the source lay."""
        if self.recipe.name:
            return self.recipe.name
        source = self.recipe.source
        own = source.hub or (file_name(source.url) if source.url else Path(self._source.tree.label).resolve().name)
        own = re.sub(r"\.(zip|pth\.tar|pth|pt|bin|safetensors|ckpt.*)$", "", own.rpartition("/")[2])
        is_public = bool(source.hub or source.url)
        name, is_stored = self.route_class.release_name(self._request, self._source.tree) or (own, is_public)
        if is_stored and is_name(name):
            self.fill_in(name=name)
        return name

    @cached_property
    def route(self) -> Route:
        """Fetches the sources."""
        self.name  # noqa: B018 - it may go into the recipe, which the route reads
        return self.route_class(self._request, self._source)

    def require_extras(self) -> None:
        self.route_class.require_extras(self.options.verify)

    def sources(self) -> Pins:
        return {role: taken.record for role, taken in self.route.taken.items()}

    def would_build(self, manifest: Manifest | None) -> bool:
        """Whether the manifest is of the release that this job makes. Every byte follows from what is compared."""
        if manifest is None or (manifest.hubtool, manifest.verification.level) != (__version__, self.options.verify):
            return False
        sources = {role: source.model_dump() for role, source in self.sources().items()}
        return manifest.recipe == self.recipe.stated() and sources == manifest.model_dump()["sources"]

    def refuse_to_overwrite_sources(self, folder: Path) -> None:
        for taken in self.route.taken.values():
            if any(path.parent.resolve() == folder for path in taken.paths.values()):
                raise InputError(f"{folder} holds the source itself. Write the release to another folder.")
