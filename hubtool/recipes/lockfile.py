"""`hubtool.lock`: each recipe's commits and file hashes, sorted for review."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from hubtool.common.cache import exclusive_beside
from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.staging import replace_file
from hubtool.hub.names import public_url
from hubtool.recipes.catalog import PROJECT_FOLDER, read_toml
from hubtool.recipes.schema import Recipe, Source, Table, first_problem

LOCK_FILE = Path("hubtool.lock")
FORMAT = 1

Role = Literal["source", "base"]
Pins = dict[Role, Source]


class LockedSource(Source):
    asked: str | None = None
    """The branch, tag or weight set that the recipe named, so that an edit to it is noticed."""
    base: "LockedSource | None" = None


Entry = dict[Role | Literal["included", "tools"], LockedSource]


class _Lock(Table):
    format: int
    recipes: dict[str, Entry] = Field(default_factory=dict)


def entry_for(recipe: Recipe, pins: Pins, tools: dict[str, str]) -> Entry:
    entry: Entry = {role: _locked(getattr(recipe, role), pin, _weight_set(recipe, role)) for role, pin in pins.items()}
    if recipe.included.files:
        entry["included"] = LockedSource(files=recipe.included.files)
    if tools:
        entry["tools"] = LockedSource(files=tools)
    return entry


def _locked(stated: Source, pin: Source, weight_set: str | None = None) -> LockedSource:
    base = _locked(stated.base or Source(), pin.base) if pin.base else None
    return LockedSource(**pin.model_dump(exclude={"base"}), base=base, asked=weight_set or _asked_revision(stated, pin))


def _weight_set(recipe: Recipe, role: str) -> str | None:
    return (
        f"{recipe.arch} {recipe.weights}" if role == "source" and recipe.weights and not recipe.source.place else None
    )


def _asked_revision(stated: Source, pin: Source) -> str | None:
    return None if stated.revision == pin.revision else stated.revision


def pins_of(recipe_file: Path) -> Entry:
    """Returns a recipe's pins from its own project's lock file, or else from the one in the working folder."""
    folder = recipe_file.absolute().parent
    beside = read_lock(folder.parent / LOCK_FILE) if folder.name == PROJECT_FOLDER.name else {}
    return beside.get(recipe_file.stem) or read_lock().get(recipe_file.stem, {})


def read_lock(path: Path = LOCK_FILE) -> dict[str, Entry]:
    if not path.exists():
        return {}
    values = read_toml(path)
    if values.get("format", FORMAT) != FORMAT:
        raise InputError(f"{path} has format {values['format']!r}; this hubtool reads {FORMAT}. Upgrade hubtool.")
    try:
        return dict(_Lock.model_validate(values).recipes)
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)} Restore it, or delete it and lock again.") from None


@contextmanager
def editing() -> Iterator[dict[str, Entry]]:
    """Yields the working folder's pins to edit, and writes any change at the end, even after an error or Ctrl-C."""
    with exclusive_beside(LOCK_FILE.resolve()):
        before = read_lock()
        recipes = dict(before)
        try:
            yield recipes
        finally:
            if not all(name in before and same(before[name], entry) for name, entry in recipes.items()):
                _write_lock(recipes)


def same(first: Entry, second: Entry) -> bool:
    return first.keys() == second.keys() and all(
        first[role].model_dump() == second[role].model_dump() for role in first
    )


def _write_lock(recipes: dict[str, Entry]) -> None:
    import tomlkit

    lock = _Lock(format=FORMAT, recipes=recipes).model_dump(mode="json", exclude_defaults=True)
    text = "# Written by `hubtool lock`. Commit this file.\n" + tomlkit.dumps(lock, sort_keys=True)
    replace_file(LOCK_FILE, text.encode())


def pinned(recipe: Recipe, pins: Entry, name: str) -> Recipe:
    """Returns the recipe with the lock's commits and hashes filled in. Raises if the two disagree."""
    for role, pin in pins.items():
        source = _with_pin(getattr(recipe, role), pin, _weight_set(recipe, role))
        if source is None:
            raise CheckFailed(f"The {role} of {name} is not the one that {LOCK_FILE} pins. Run `hubtool lock {name}`.")
        recipe = recipe.model_copy(update={role: source})
    return recipe


def _with_pin(stated: Source, pin: LockedSource, weight_set: str | None = None) -> Source | None:
    """Returns the source with the pin's commit and hashes, or None if the two disagree."""
    moved = stated.place and (stated.url and public_url(stated.url), stated.hub) != (pin.url, pin.hub)
    is_the_commit = stated.revision and stated.revision == pin.revision
    asks_for_another = not is_the_commit and (weight_set or _asked_revision(stated, pin)) != pin.asked
    has_other_files = any(pin.files.get(file) != sha for file, sha in stated.files.items())
    base = _with_pin(stated.base or Source(), pin.base) if pin.base else None
    if moved or asks_for_another or has_other_files or (base is None and (stated.base or pin.base)):
        return None
    found = {"url": stated.url or pin.url, "hub": pin.hub, "revision": pin.revision, "files": pin.files, "base": base}
    return stated.model_copy(update=found)
