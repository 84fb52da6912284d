"""`init`: writes a short, commented recipe for a checkpoint."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from hubtool.hub.names import as_hub_id
from hubtool.pipeline.job import recipe_file, recipe_for, resolve, workspace
from hubtool.pipeline.options import Options
from hubtool.recipes.catalog import PROJECT_FOLDER
from hubtool.recipes.schema import Source
from hubtool.runtime.errors import InputError
from hubtool.runtime.progress import log

# Shown as comments, unless the user has set the key.
_HINTS = {
    "repo": '"NAMESPACE/NAME"  # where `hubtool publish` sends it',
    "license": '"apache-2.0"  # never guessed; an adapter inherits its base\'s',
    "language": '["en"]',
    "dtype": '"bfloat16"  # the default is the source\'s',
}
_ROUTE_HINTS = {
    "trained_with": '"bert4keras"  # or "mesh-tensorflow" (T5), or "google". Inferred where the files tell',
    "lowercase": "true  # inferred from vocab.txt",
    "arch": '"resnet18"  # torchvision\'s name for the architecture',
    "labels": '["cat", "dog"]  # for a classifier; or the path of a file with one on each line',
    "resize": "256  # crop, interpolation, mean and std can be set too",
}
_CARD_HINTS = {
    "title": '"A name for people"',
    "summary": '"""What the model does, and what it was trained on."""',
    "authors": '"Who made the original"',
    "limits": '"""Where it fails, and what not to use it for."""',
    "citation": "'''BibTeX for the original'''",
}


@dataclass(frozen=True)
class Initialised:
    name: str
    path: Path


def init(checkpoint: str, out: Path | None, options: Options, *, force: bool) -> Initialised:
    if recipe_file(checkpoint):
        raise InputError(
            f"{checkpoint} is a recipe already. Pass a checkpoint, as ./{checkpoint} if it is a folder here."
        )
    with workspace(options) as fetcher:
        job = resolve(recipe_for(checkpoint, options), options, fetcher)
        route, name = job.route, re.sub(r"[^A-Za-z0-9_]+(?<!\.)|\.\.+", "-", job.name).strip("-.") or "model"
    path = out or PROJECT_FOLDER / f"{name}.toml"
    if path.exists() and not force:
        raise InputError(f"{path} exists. Pass --set name=OTHER, or --force to replace it.")

    if "arch" in route.recipe_keys and not (job.recipe.arch or job.recipe.source.hub):
        log.warning(f"Unless a timm config lies beside the weights, {path} needs its `arch` filled in.")
    values = {key: value for key, value in job.recipe.stated().items() if key != "name"}
    card = values.pop("card", {})
    shapes = {"shapes": values.pop("shapes")} if "shapes" in values else {}
    if len(route.families) == 1:
        values = {"family": route.families[0]} | values
    hints = _HINTS | {key: hint for key, hint in _ROUTE_HINTS.items() if key in route.recipe_keys}
    sections = [
        f"# A hubtool recipe for {route.description}.\n" + _lines(values, hints),
        "[source]  # `hubtool lock` pins it\n" + _lines(_place(job.recipe.source, path.parent), {}),
        *([tomlkit.dumps(shapes)] if shapes else []),
    ]
    if base := _base(options, job.recipe.base):
        sections.append("[base]\n" + _lines(_place(base, path.parent), {}))
    sections.append("[card]  # the prose of the model card\n" + _lines(card, _CARD_HINTS))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join(sections).encode())
    return Initialised(path.stem, path)


def _base(options: Options, stated: Source) -> Source | None:
    if not options.base:
        return stated if stated.place else None
    hub_id = as_hub_id(options.base)
    return (
        Source(hub=hub_id[0], revision=hub_id[1]) if hub_id else Source(path=Path(options.base).expanduser().absolute())
    )


def _place(source: Source, folder: Path) -> dict[str, Any]:
    values = source.model_dump(mode="json", exclude_defaults=True)
    if source.path and source.path.drive == folder.absolute().drive:
        values["path"] = Path(os.path.relpath(source.path, folder.resolve())).as_posix()
    return values


def _lines(values: dict[str, Any], hints: dict[str, str]) -> str:
    return tomlkit.dumps(values) + "".join(f"# {key} = {hint}\n" for key, hint in hints.items() if key not in values)
