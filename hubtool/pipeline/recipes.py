"""`list` and `lock`."""

from dataclasses import dataclass, replace
from pathlib import Path

from hubtool.pipeline.job import fetch, pins_of, recipe_file, resolve, workspace
from hubtool.pipeline.options import Options
from hubtool.recipes import catalog, lockfile
from hubtool.recipes.urls import public_url
from hubtool.routes.table import stated_route
from hubtool.runtime.cache import exclusive
from hubtool.runtime.errors import CheckFailed, HubError, InputError, did_you_mean


@dataclass(frozen=True)
class Listed:
    name: str
    builtin: bool
    family: str | None
    extra: str
    """The extra that building it needs."""
    repo: str | None
    source: str | None
    pinned: bool
    title: str | None


@dataclass(frozen=True)
class Locked:
    path: Path
    changed: list[str]
    unchanged: list[str]


def list_recipes() -> list[Listed]:
    pins, listed = lockfile.read_lock(), []
    for name, path in catalog.recipe_files().items():
        recipe = catalog.load_recipe(path, {})
        route, source = stated_route(recipe), recipe.source
        try:
            locked = lockfile.pinned(recipe, pins.get(name, {}), name)
            is_pinned = locked.source.is_pinned and (locked.base.is_pinned or recipe.family != "adapter")
        except CheckFailed:
            is_pinned = False
        place = public_url(source.url) if source.url else source.place
        extra = route.extra if route else "all"
        listed.append(
            Listed(
                name, catalog.is_builtin(path), recipe.family, extra, recipe.repo, place, is_pinned, recipe.card.title
            )
        )
    return listed


def lock(names: list[str], options: Options) -> Locked:
    """Pins what each recipe's sources are now. With no names: the project's recipes or, failing any, the built-in."""
    known = catalog.recipe_files()
    if unknown := [name for name in names if not recipe_file(name)]:
        raise InputError(
            f"There is no recipe '{unknown[0]}'.{did_you_mean(unknown[0], known)} `hubtool init` writes one."
        )
    own = [path for path in known.values() if not catalog.is_builtin(path)]
    paths = [path for name in names if (path := recipe_file(name))] or own or list(known.values())
    if (options.source or options.base) and len(paths) != 1:
        raise InputError("--source and --base describe one recipe. Name it: hubtool lock NAME --source PATH")
    result, failures = Locked(lockfile.LOCK_FILE.absolute(), [], []), []
    with exclusive(str(result.path)):
        pins = lockfile.read_lock()
        for path in paths:
            try:
                with workspace(options) as fetcher:
                    job = resolve(catalog.load_recipe(path, {}), replace(options, verify="forward"), fetcher)
                    sources = lockfile.entry_for(job.recipe, pins_of(fetch(job)))
            except HubError as error:  # one dead link must not keep the others unpinned
                failures.append(f"{path.stem} is not locked. {error}")
                continue
            except InputError as error:
                raise InputError(f"{path} cannot be locked. {error}") from None
            is_same = {role: pin.model_dump() for role, pin in pins.get(path.stem, {}).items()} == {
                role: source.model_dump() for role, source in sources.items()
            }
            (result.unchanged if is_same else result.changed).append(path.stem)
            lockfile.write_lock(pins := pins | {path.stem: sources})
    if failures:
        done = [*result.changed, *result.unchanged]
        raise HubError("\n".join([*failures, *[f"Locked the rest: {', '.join(done)}."] * bool(done)]))
    return result
