"""Finds the files that a recipe's `include` names, and checks them against their pins."""

import glob
import posixpath
import re
from pathlib import Path

from hubtool.common.errors import CheckFailed, InputError, first_few
from hubtool.common.files import sha256_of, stays_inside
from hubtool.common.line_ends import refuse_changed_line_ends
from hubtool.common.privacy import is_linked_outside
from hubtool.hub.names import spelled_as_path
from hubtool.recipes.schema import Recipe, Source
from hubtool.recipes.sources import Fetcher, pin_faults

MAX_FILES = 1000


def with_included_pinned(recipe: Recipe, fetcher: Fetcher) -> Recipe:
    """Returns the recipe with its included files hashed and checked against their pins."""
    # A manifest's recipe has its pins already, and its patterns are untrusted, so they are never matched on this disk.
    if fetcher.from_manifest or not (folder := recipe.included.path):
        return recipe
    pins, hashes = recipe.included.files, {name: sha256_of(path) for name, path in included_paths(recipe).items()}
    if hashes and fetcher.locked and not pins:
        raise InputError("--locked: the files of `include` are not pinned. Run `hubtool lock` on the recipe.")
    if hashes and pins and (faults := pin_faults(pins, hashes)):
        refuse_changed_line_ends(pins, hashes, included_paths(recipe))
        raise CheckFailed(f"The included files differ from their pins: {first_few(faults)}. Run `hubtool lock`.")
    return recipe.model_copy(update={"included": Source(path=folder, files=hashes)})


def included_paths(recipe: Recipe, *, is_release: bool = False) -> dict[str, Path]:
    """Returns the included files by release name: the path from the recipe's folder, without any leading `../`."""
    if not (folder := recipe.included.path):
        return {}
    if is_release:
        return {name: folder / name for name in recipe.included.files}
    found: dict[str, Path] = {}
    for pattern in recipe.include:
        for relative in _matches(pattern.replace("\\", "/"), folder):
            name, path = re.sub(r"^(\.\./)+", "", relative), folder / relative
            if not stays_inside(name) or not name.isprintable() or ".cache" in name.split("/"):  # the Hub's rule
                raise InputError(f"include: {name!r} is not a name that every system takes. Rename the file.")
            if is_linked_outside(path, folder / relative.removesuffix(name)):
                raise InputError(f"include: {path} is a link out of its folder. Put the file itself there.")
            if found.setdefault(name, path) != path:
                raise InputError(f"include: {found[name]} and {path} would both be {name}. Rename one.")
            if len(found) > MAX_FILES:
                raise InputError(f"include matches more than {MAX_FILES:,} files. Narrow {pattern}, or pack them.")
    return dict(sorted(found.items()))


def _matches(pattern: str, folder: Path) -> list[str]:
    """Returns the files that match a pattern. As in a shell, a wildcard skips hidden files such as `.env`."""
    if spelled_as_path(pattern) and not pattern.startswith("."):
        raise InputError(f"include: write {pattern} as a path from {folder}, since the release records it.")
    pattern = glob.escape(pattern) if (folder / pattern).exists() else pattern
    names = [
        posixpath.normpath(name.replace("\\", "/"))
        for below in ("", "/**")
        for name in glob.iglob(pattern.rstrip("/") + below, root_dir=folder, recursive=True)  # noqa: PTH207
        if (folder / name).is_file()
    ]
    if not names:
        raise InputError(f"include: no file matches {pattern} in {folder}. Patterns start from the recipe's folder.")
    return sorted(names)
