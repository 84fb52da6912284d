"""`list` and `lock`."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hubtool.common import extras
from hubtool.common.errors import CheckFailed, HubError, HubtoolError, InputError, did_you_mean
from hubtool.common.line_ends import GIT_ATTRIBUTES, with_rules
from hubtool.common.progress import log
from hubtool.common.staging import replace_file
from hubtool.common.workers import worker_scope
from hubtool.hub.names import public_url
from hubtool.models.side_files import BERT4TORCH_CONFIG
from hubtool.pipeline.inherit import model_of
from hubtool.pipeline.job import Job, fetch, open_exporter, paths_of, pins_of, recipe_file, resolve, workspace
from hubtool.pipeline.options import DEFAULTS, Options
from hubtool.pipeline.source_changes import has_local_source, source_changes
from hubtool.recipes import catalog, lockfile
from hubtool.recipes.include import included_paths
from hubtool.recipes.lockfile import Pins
from hubtool.recipes.schema import Recipe
from hubtool.release.formats import FORMATS, formats_in
from hubtool.routes.base import Route
from hubtool.routes.table import stated_route


@dataclass(frozen=True)
class Listed:
    name: str
    builtin: bool
    family: str | None
    extra: str
    """The extras needed to build the recipe, as pip takes them between brackets."""
    repo: str | None
    source: str | None
    pinned: bool
    changed: bool | None
    """Whether a local source differs from its pins. None if it is here and could not be compared."""
    title: str | None
    format: str


@dataclass(frozen=True)
class Listing:
    recipes: list[Listed]
    broken: dict[str, str]
    """The error of each recipe that cannot be read."""


@dataclass(frozen=True)
class Locked:
    path: Path
    changed: list[str]
    unchanged: list[str]


def list_recipes() -> Listing:
    pins, listing = lockfile.read_lock(), Listing([], {})
    for name, path in catalog.recipe_files().items():
        try:
            listing.recipes.append(_listed(name, path, pins.get(name, {})))
        except (InputError, OSError) as error:
            listing.broken[name] = str(error)
            log.warning(f"The recipe {name} is broken. {error}")
    return listing


def _listed(name: str, path: Path, pins: lockfile.Entry) -> Listed:
    recipe = catalog.load_recipe(path, {})
    try:
        locked = lockfile.pinned(recipe, pins, name)
        is_pinned = locked.source.is_pinned and (locked.base.is_pinned or recipe.family != "adapter")
    except CheckFailed:
        locked, is_pinned = recipe, False
    changed = _has_changed(locked) if locked.source.files and has_local_source(locked) else False
    return Listed(
        name=name,
        builtin=catalog.is_builtin(path),
        family=recipe.family,
        extra=",".join(_extras(locked)),
        repo=recipe.repo,
        source=public_url(recipe.source.url) if recipe.source.url else recipe.source.place,
        pinned=is_pinned and not changed,
        changed=changed,
        title=recipe.card.title,
        format=recipe.format,
    )


def _has_changed(locked: Recipe) -> bool | None:
    pins: Pins = {"source": locked.source.without_paths()}
    if locked.base.files:
        pins["base"] = locked.base.without_paths()
    try:
        with workspace(DEFAULTS) as fetcher:
            return bool(source_changes(locked, pins, fetcher))
    except HubtoolError:
        return None


def _extras(recipe: Recipe) -> list[str]:
    of_formats = [FORMATS[format].extra for format in formats_in(recipe.format)]
    if not (route := stated_route(recipe)):
        return ["all"]
    extras = [route.extra]
    if "modules.json" in recipe.source.files | recipe.base.files:
        extras.append("sentence-transformers")
    if recipe.bert4torch or BERT4TORCH_CONFIG in recipe.source.files:
        extras.append("bert4torch")
    if recipe.samples:
        extras.append("samples")
    return [*extras, *filter(None, of_formats)]


def lock(names: list[str], options: Options) -> Locked:
    """Pins each recipe's current sources. The default is the project's recipes or, if it has none, the built-in."""
    known = catalog.recipe_files()
    named = {name: known.get(name) or recipe_file(name) for name in names}
    if unknown := [name for name, path in named.items() if not path]:
        raise InputError(
            f"There is no recipe '{unknown[0]}'.{did_you_mean(unknown[0], known)} `hubtool init` writes one."
        )
    own = [path for path in known.values() if not catalog.is_builtin(path)]
    paths = [path for path in named.values() if path] or own or list(known.values())
    if (options.source or options.base) and len(paths) != 1:
        raise InputError("--source and --base describe one recipe. Name it: hubtool lock NAME --source PATH")
    result, failures = Locked(lockfile.LOCK_FILE.absolute(), [], []), []
    with lockfile.editing() as pins, worker_scope():
        for path in paths:
            try:
                entry = _current_pins(path, options)
            except HubError as error:  # one dead link must not keep the others unpinned
                failures.append(f"{path.stem} is not locked. {error}")
                continue
            if lockfile.same(pins.get(path.stem, {}), entry):
                result.unchanged.append(path.stem)
            else:
                result.changed.append(path.stem)
            pins[path.stem] = entry
    if failures:
        if done := [*result.changed, *result.unchanged]:
            failures.append(f"Locked the rest: {', '.join(done)}.")
        raise HubError("\n".join(failures))
    return result


def _current_pins(path: Path, options: Options) -> lockfile.Entry:
    """Returns a recipe's pins. Weights that do not fit beside their release stay on the Hub, which lists hashes."""
    try:
        with workspace(options, limits_disk=True) as fetcher:
            job = resolve(catalog.load_recipe(path, {}), replace(options, verify="forward"), fetcher)
            route = fetch(job)
            _protect_line_ends([*paths_of(route), *included_paths(job.recipe).values()])
            return lockfile.entry_for(job.recipe, pins_of(route), _tools_to_pin(job, route))
    except InputError as error:
        raise InputError(f"{path} cannot be locked. {error}") from None


def _tools_to_pin(job: Job, route: Route) -> dict[str, str]:
    tools: dict[str, str] = {}
    for own_job in job.by_format():
        spec = FORMATS[own_job.recipe.format]
        if spec.programs and not extras.missing(spec.modules):
            with suppress(InputError):  # locking needs no programs, and a build says what is missing
                tools |= open_exporter(model_of(route), own_job, "none").tools_to_pin()
    return tools


def _protect_line_ends(paths: Iterable[Path]) -> None:
    """Tells git to leave the line ends of the project's pinned files alone, so that their hashes hold on Windows."""
    project, attributes = Path.cwd(), Path(GIT_ATTRIBUTES)
    resolved = (path.parent.resolve() / path.name for path in paths)
    names = sorted(path.relative_to(project).as_posix() for path in resolved if path.is_relative_to(project))
    patterns = [re.sub(r'[\s*?\[\\"]', "?", name) for name in names if not name.startswith(".")]
    if content := with_rules(attributes if attributes.exists() else None, [f"/{each} -text" for each in patterns]):
        replace_file(attributes, content)
