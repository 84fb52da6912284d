"""Stops a release from taking the place of work that the user did not mean to replace.

A manifest holds no local path, so which run a release came from is kept in hubtool's cache.
"""

import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hubtool.common.cache import cache_folder, cache_key
from hubtool.common.errors import InputError
from hubtool.common.files import json_bytes, read_json, write_atomically
from hubtool.destinations.base import Destination
from hubtool.models.run_folder import run_of
from hubtool.pipeline.job import Job, pins_of
from hubtool.pipeline.options import overrides_in
from hubtool.recipes.lockfile import Pins
from hubtool.recipes.schema import Source
from hubtool.release.file_kinds import STATE_NAME, holds_weights
from hubtool.release.manifest import CARD_NAME, Manifest
from hubtool.routes.base import Route
from hubtool.routes.table import ADAPTER_FAMILIES

# These say where a release goes or follow from its files, and quantization types are kept by `pipeline.quantizations`.
_NOT_TO_REPEAT = ("name", "repo", "private", "family", "format", "quantize", "related", "included", "base_license")
_TABLES = ("config", "generation", "card", "shapes")
_OWN_FLAGS = ("dtype", "max_shard_size", "base_quantization", "merge_into")
_LONGEST_VALUE_SHOWN = 2000


@dataclass(frozen=True)
class Origin:
    """How a release was built on this machine."""

    run: str
    """The Hub id, the address, or the folder that holds all the run's checkpoints."""
    first_log: Any
    """The first entry of Trainer's log, which tells two runs in one folder apart."""
    has_default_name: bool
    is_from_recipe_file: bool
    was_given_a_base: bool

    def is_same_run(self, other: "Origin") -> bool:
        logs = (self.first_log, other.first_log)
        return self.run == other.run and (None in logs or logs[0] == logs[1])


def origin_of(job: Job, route: Route) -> Origin:
    source, first_log = route.fetched["source"], None
    with suppress(LookupError, TypeError, InputError):
        first_log = read_json(source.paths[STATE_NAME])["log_history"][0]
    path = job.options.source or job.recipe.source.path
    run = source.origin.place or str(run_of(Path(path or "").expanduser().resolve()))
    return Origin(
        run, first_log, job.has_default_name, job.is_from_recipe_file, bool(job.options.bases or job.recipe.base.place)
    )


def remember(manifest: Manifest, origin: Origin) -> None:
    write_atomically(_record_of(manifest), json_bytes(asdict(origin)))


def recalled(manifest: Manifest) -> Origin | None:
    """Returns how the release was built, or None unless this user's hubtool built it."""
    path = _record_of(manifest)
    return Origin(**json.loads(path.read_bytes())) if path.exists() else None


def _record_of(manifest: Manifest) -> Path:
    """Its name ignores the card, which may be edited."""
    files = {name: record for name, record in manifest.files.items() if name != CARD_NAME}
    without_card = manifest.model_copy(update={"files": files, "card": None})
    return cache_folder("origins") / cache_key(without_card.to_bytes().decode())


def refuse_another_run(origin: Origin, sources: Pins, destination: Destination) -> None:
    """Raises if the destination was chosen by a default name, and holds the release of another run."""
    old = destination.listing.manifest
    if not old or not origin.has_default_name or destination.may_overwrite or old.has_weights_of(sources):
        return
    before = recalled(old)
    if not (origin.is_same_run(before) if before else origin.run == old.sources.get("source", Source()).place):
        raise InputError(
            f"{destination.name} holds the release of another run, which has the same default name. To keep both, "
            "name this one with --set name=OTHER. To replace it, name the place with --to or --out, or use --force."
        )


def refuse_to_replace_the_base(job: Job, route: Route, destination: Destination) -> None:
    """Raises if the merge would become its own base, so that each later run would merge the adapter again."""
    base = route.fetched.get("base")
    is_pinned = job.recipe.base.with_its_bases()[-1].revision or any("@" in typed for typed in job.options.bases[-1:])
    if not base or is_pinned or job.route.families[0] not in ADAPTER_FAMILIES:
        return
    model = base.with_its_bases()[-1].origin
    if destination.replaces_head_of(model.hub):
        old = destination.listing.manifest
        earlier = old.sources.get("base", model).with_its_bases()[-1] if old else model
        revision = earlier.revision if earlier.hub == model.hub else model.revision
        raise InputError(
            f"{model.hub} is the adapter's own base, so a later run would merge the adapter a second time. Publish to "
            f"another repo, or name the commit that training started from: --base {model.hub}@{revision}"
        )


def refuse_to_replace_the_source(route: Route, destination: Destination) -> None:
    """Raises if one of a build's several releases would replace the repo that the others name as their source."""
    source = route.fetched["source"].origin.hub
    if destination.replaces_head_of(source):
        raise InputError(
            f"{source} is the source, and one of these releases would replace it. Remove its format from --format, "
            "or choose another name with --to."
        )


def refuse_dropped_flags(job: Job, route: Route, destination: Destination) -> None:
    """Raises if the release in place was built with settings that this command lacks. A recipe file needs no check."""
    old = destination.listing.manifest
    if not old or job.is_from_recipe_file or destination.is_forced:
        return
    typed = {key.replace("-", "_") for key in overrides_in(job.options)}
    typed |= {"card.text"} if "card.body" in typed else set()
    flags = _dropped(old.recipe, job.recipe.stated(), typed)
    if old.samples and not job.samples:
        flags.append(f"--samples {old.samples.dataset.id if old.samples.dataset else 'FILE'}")
    if not (job.options.bases or job.recipe.base.place) and "base" in old.sources:
        before, sources = recalled(old), pins_of(route)
        # Without a record, only the same source shows that a flag is missing. Another may simply have another base.
        if before.was_given_a_base if before else old.sources.get("source") == sources["source"]:
            flags += _dropped_bases(old.sources["base"], sources.get("base"))
    _refuse(flags, destination, "Repeat them")


def refuse_finished_without_flags(new: Manifest, origin: Origin, destination: Destination) -> None:
    old = destination.listing.manifest
    if old and not origin.is_from_recipe_file and not destination.is_forced:
        lacking = ["--samples FILE"] if old.samples and not new.samples else []
        _refuse([*_dropped(old.recipe, new.recipe, set()), *lacking], destination, "Convert again with them")


def _refuse(flags: list[str], destination: Destination, action: str) -> None:
    if flags:
        raise InputError(
            f"The release in {destination.name} was built with settings that the new release lacks. {action}, "
            f"or keep them in a recipe (`hubtool init`). If you mean to drop them, use --force. The settings are:\n"
            + " ".join(flags)
        )


def _dropped(old: Mapping[str, Any], new: Mapping[str, Any], typed: set[str]) -> list[str]:
    present = {*dict(_settings_in(new)), *typed}
    return [
        _as_flag(key, value)
        for key, value in _settings_in(old)
        if not any(f"{key}.".startswith(f"{stated}.") for stated in present)
    ]


def _settings_in(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if (
            isinstance(value, dict)
            and value
            and (prefix or key in _TABLES)
            and not any("." in inner for inner in value)
        ):
            yield from _settings_in(value, f"{prefix}{key}.")
        elif prefix or key not in _NOT_TO_REPEAT:
            yield prefix + key, value


def _as_flag(key: str, value: Any) -> str:
    # Under `config`, text such as "1" would be read as a number, so it keeps JSON's quotes.
    is_bare = isinstance(value, str) and (not key.startswith(("config.", "generation.")) or value.isidentifier())
    text = value if is_bare else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if key in _OWN_FLAGS:
        return f"--{key.replace('_', '-')} {shlex.quote(text)}"
    if key == "card.text" and len(text) > _LONGEST_VALUE_SHOWN:
        return "--set card.body=FILE"
    return f"--set {shlex.quote(f'{key}={text}')}"


def _dropped_bases(old: Source, new: Source | None) -> list[str]:
    """Returns the flags for the earlier bases, if the source's own files lead to others."""

    def identity(source: Source) -> object:
        return source.hub or {sha256 for name, sha256 in source.files.items() if holds_weights(name)}

    before, now = old.with_its_bases(), new.with_its_bases() if new else []
    is_same = list(map(identity, before)) == list(map(identity, now))
    return [] if is_same else [f"--base {source.hub or 'PATH'}" for source in before]
