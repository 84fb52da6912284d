"""The base model that the user named, with `--base` or in a recipe."""

from collections.abc import Mapping
from pathlib import Path

from hubtool.hub.names import is_name, is_repo_id, spelled_as_path, split_revision
from hubtool.recipes.schema import Source
from hubtool.routes.base import Request
from hubtool.runtime.errors import InputError


def given_base(request: Request, revisions: Mapping[str, str | None]) -> tuple[Source, Path | None] | None:
    """The base as a source, and a local copy of it to read instead. `revisions` are those that the checkpoint pins."""
    stated = request.recipe.base
    if not request.base:
        return (stated, None) if stated.place else None
    path = Path(request.base).expanduser()
    if path.exists():
        return (stated if stated.files else Source()), path
    repo, revision = split_revision(request.base)
    if not is_hub_id(repo):
        raise InputError(f"--base {request.base} is not a folder here, nor a Hub id. Check the path.")
    if repo == stated.hub and revision in (None, stated.revision):
        return stated, None
    return Source(hub=repo, revision=revision or revisions.get(repo), files=stated.files), None


def is_hub_id(text: str) -> bool:
    return not spelled_as_path(text) and (is_repo_id(text) or is_name(text))
