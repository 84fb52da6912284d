"""The repos that a release comes from or stands beside. If one of them is private, a new repo for it is too."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hubtool.cards.document import parse_card
from hubtool.cards.metadata import words
from hubtool.common.errors import InputError
from hubtool.hub.names import is_repo_id
from hubtool.pipeline.job import all_fetched, paths_of
from hubtool.recipes.schema import Source
from hubtool.release.formats import FORMATS
from hubtool.release.manifest import MANIFEST_NAME, Manifest, read_manifest
from hubtool.routes.base import Route

if TYPE_CHECKING:
    from hubtool.hub.client import Hub

_IN_THE_HUBS_CACHE = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")


@dataclass
class Relatives:
    sources: list[str] = field(default_factory=list)
    """Repos that files were taken from. One that cannot be seen any more counts as private."""
    named: list[str] = field(default_factory=list)
    """Repos that the files only name, and that need not exist."""
    siblings_of: list[str] = field(default_factory=list)
    """Repos on the destination's Hub. The same model in each other format counts too."""
    is_from_private_recipe: bool = False

    def add_sources(self, sources: Iterable[Source]) -> None:
        self.sources += [each.hub for source in sources for each in source.with_its_bases() if each.hub]

    def add_release(self, manifest: Manifest) -> None:
        self.add_sources(manifest.sources.values())
        self.named += words(parse_card(manifest.card or "", MANIFEST_NAME).metadata.get("base_model"))
        self.siblings_of += words(manifest.recipe.get("repo"))
        self.is_from_private_recipe |= bool(manifest.recipe.get("private"))

    def add_route(self, route: Route) -> None:
        self.named += route.named_repos()
        self.add_sources(taken.origin for taken in all_fetched(route))
        for folder in dict.fromkeys(path.parent for path in paths_of(route)):
            self.named += ["/".join(found) for found in _IN_THE_HUBS_CACHE.findall(f"{folder.as_posix()}/")]
            with suppress(InputError, OSError):  # most folders are no release
                self.add_release(read_manifest(folder / MANIFEST_NAME))

    def first_private(self, hub_of_sources: "Hub", hub: "Hub") -> str | None:
        """Returns why the release should be private, as the end of a sentence, or None."""
        if self.is_from_private_recipe:
            return "it is made from a release whose recipe says private"
        for repo in dict.fromkeys((*self.sources, *filter(is_repo_id, self.named))):
            is_private = hub_of_sources.is_private(repo)
            if is_private or (is_private is None and repo in self.sources):
                return f"it is made from {repo}, which is not public"
        suffixes = [spec.suffix for spec in FORMATS.values()]
        stems = {repo.removesuffix(suffix) for repo in filter(is_repo_id, self.siblings_of) for suffix in suffixes}
        siblings = filter(is_repo_id, sorted({stem + suffix for stem in stems for suffix in suffixes}))
        return next((f"{repo} is private" for repo in siblings if hub.is_private(repo)), None)
