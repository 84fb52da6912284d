"""Tells how a recipe's sources differ from those that a release or a lock file records, and downloads no weights."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import get_args

from hubtool.checkpoints.tree import LocalTree
from hubtool.common.errors import InputError, first_few
from hubtool.common.files import json_among
from hubtool.common.progress import without_notes
from hubtool.hub.names import public_url
from hubtool.pipeline.job import fetch, pins_of, resolve
from hubtool.pipeline.options import Options
from hubtool.recipes.lockfile import Pins, Role
from hubtool.recipes.schema import Recipe, Source
from hubtool.recipes.sources import Fetcher
from hubtool.routes.adapter.saved.config import CONFIG_NAME


def source_changes(recipe: Recipe, recorded: Pins, fetcher: Fetcher) -> list[str]:
    """Returns a phrase for each source that is not the recorded one."""
    fetcher = replace(fetcher, only_hashes=True)
    is_read_here = has_local_source(recipe) or (recipe.source.path and not recipe.source.files)
    current = _as_a_build_finds(recipe, fetcher) if is_read_here else _as_named(recipe, recorded, fetcher)
    changes: list[str] = []
    for role in get_args(Role):
        stacks = (pins[role].with_its_bases() if role in pins else [] for pins in (recorded, current))
        for old, new in zip_longest(*stacks, fillvalue=Source()):
            changes += _changes(role, old, new)
    return changes


def has_local_source(recipe: Recipe) -> bool:
    try:
        return bool(recipe.source.path and LocalTree(recipe.source.path))
    except InputError:
        return False


def _as_a_build_finds(recipe: Recipe, fetcher: Fetcher) -> Pins:
    """Only the route knows which of a folder's files count. Opening the sources runs none of their code."""
    unpinned = {role: _without_local_pins(getattr(recipe, role)) for role in ("source", "base")}
    options = Options(offline=fetcher.offline, trust_remote_code=True)
    with without_notes():
        return pins_of(fetch(resolve(recipe.model_copy(update=unpinned), options, fetcher, writes_release=False)))


def _without_local_pins(source: Source) -> Source:
    files = source.files if source.hub or source.url else {}
    return source.model_copy(update={"files": files, "base": source.base and _without_local_pins(source.base)})


def _as_named(recipe: Recipe, recorded: Pins, fetcher: Fetcher) -> Pins:
    """Returns the sources of a checkpoint that is not on this machine, by their commits, addresses and pins."""
    source, base = recipe.source, recipe.base
    if "base" not in recorded and not base.place:
        return {"source": _now(source, recorded["source"], fetcher)}
    old_base = recorded.get("base", Source())
    if source.hub and old_base.hub and not base.place:  # the adapter's config names it
        snapshot = fetcher.snapshot(source)
        config = json_among(snapshot.fetch({CONFIG_NAME} & set(snapshot.names)), CONFIG_NAME)
        base = Source(hub=old_base.hub, revision=config.get("revision"))
    return {"source": _now(source, recorded["source"], fetcher), "base": _now(base, old_base, fetcher)}


def _now(stated: Source, recorded: Source, fetcher: Fetcher) -> Source:
    """What the recipe does not state follows from its other keys or from the source, which are compared too."""
    changes: dict[str, object] = {"files": stated.files or recorded.files}
    if stated.place:
        changes |= {"hub": stated.hub, "url": stated.url and public_url(stated.url), "revision": None}
    if stated.hub:
        changes["revision"] = fetcher.snapshot(stated).commit
    elif stated.path and stated.path.is_dir():
        opened = fetcher.open("base", Source(path=stated.path))
        changes["files"] = opened.take(
            {name: name for name in recorded.files if name in opened.tree.names}
        ).record.files
    if stated.base:
        changes["base"] = _now(stated.base, recorded.base or Source(), fetcher)
    return recorded.model_copy(update=changes)


def _changes(role: str, old: Source, new: Source) -> Iterator[str]:
    if old.place != new.place:
        yield f"the {role} is now {new.place or ('local' if new.files else 'left out')}"
    elif old.revision != new.revision:
        yield f"the {role} {new.hub} is now at commit {str(new.revision)[:8]}"
    elif old.files != new.files:
        yield f"the {role}'s {first_few(differing_keys(old.files, new.files), 3)}"


def differing_keys(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return sorted(key for key in {*old, *new} if old.get(key) != new.get(key))
