"""`hubtool.lock`: each recipe's commits and file hashes, sorted for review."""

import re
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from hubtool.recipes.catalog import read_toml
from hubtool.recipes.schema import Recipe, Source, Table, first_problem
from hubtool.recipes.urls import public_url
from hubtool.runtime.errors import CheckFailed, InputError

LOCK_FILE = Path("hubtool.lock")
FORMAT = 1

Role = Literal["source", "base"]
Pins = dict[Role, Source]


class _Lock(Table):
    format: int
    recipes: dict[str, Pins] = Field(default_factory=dict)


def read_lock() -> dict[str, Pins]:
    if not LOCK_FILE.exists():
        return {}
    values = read_toml(LOCK_FILE)
    if values.get("format", FORMAT) != FORMAT:
        raise InputError(f"{LOCK_FILE} has format {values['format']!r}; this hubtool reads {FORMAT}. Upgrade hubtool.")
    try:
        return dict(_Lock.model_validate(values).recipes)
    except ValidationError as error:
        raise InputError(f"{LOCK_FILE}: {first_problem(error)} Restore it, or delete it and lock again.") from None


def write_lock(recipes: dict[str, Pins]) -> None:
    import tomlkit

    lock = _Lock(format=FORMAT, recipes=recipes).model_dump(mode="json", exclude_defaults=True)
    text = "# Written by `hubtool lock`. Commit this file.\n" + tomlkit.dumps(lock, sort_keys=True)
    partial = LOCK_FILE.with_name(f".{LOCK_FILE.name}.new")
    try:
        partial.write_bytes(text.encode())
        partial.replace(LOCK_FILE)
    finally:
        partial.unlink(missing_ok=True)


def pinned(recipe: Recipe, pins: Pins, name: str) -> Recipe:
    """The recipe with the lock's commits and hashes filled in."""
    for role, pin in pins.items():
        stated: Source = getattr(recipe, role)
        moved = stated.place and (stated.url and public_url(stated.url), stated.hub) != (pin.url, pin.hub)
        other_commit = re.fullmatch(r"[0-9a-f]{40}", stated.revision or "") and stated.revision != pin.revision
        if moved or other_commit or any(pin.files.get(file) != sha for file, sha in stated.files.items()):
            raise CheckFailed(f"The {role} of {name} is not the one that {LOCK_FILE} pins. Run `hubtool lock {name}`.")
        filled = pin.model_copy(update={"path": stated.path, "url": stated.url or pin.url, "sha256": stated.sha256})
        recipe = recipe.model_copy(update={role: filled})
    return recipe
