"""`init`: writes a short, commented recipe for a checkpoint."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import ConvertError

from hubtool.common.errors import InputError
from hubtool.common.progress import log, without_notes
from hubtool.common.staging import replace_file
from hubtool.hub.names import as_hub_id
from hubtool.pipeline.job import Job, fetch, recipe_file, recipe_for, resolve, workspace
from hubtool.pipeline.options import Options
from hubtool.recipes.catalog import PROJECT_FOLDER
from hubtool.recipes.schema import Source
from hubtool.release.formats import DEFAULT_FORMAT, FORMATS

# Shown as comments, unless the user has set the key.
_HINTS = {
    "repo": '"NAMESPACE/NAME"  # where `hubtool publish` sends it',
    "private": "true  # for a new repo; the default follows its source",
    "license": '"apache-2.0"  # never guessed; an adapter inherits its base\'s',
    "language": '["en"]',
    "datasets": '["NAMESPACE/NAME"]  # what it was trained on',
    "pipeline_tag": '"text-generation"  # the Hub\'s name for its task; inferred where the model tells',
    "results": '[{ dataset = "NAMESPACE/NAME", metric = "accuracy", value = 0.9 }]  # what you measured',
    "format": f'["{DEFAULT_FORMAT}"]  # one or several of {", ".join(FORMATS)}; see also `quantize`',
    "include": '["eval/*.json"]  # further files for the release, from this folder',
    "ignore": '["scratch/*"]  # files of the source that the model does not need',
    "dtype": '"bfloat16"  # the default is the source\'s',
}
_ROUTE_HINTS = {
    "trained_with": '"bert4keras"  # or "mesh-tensorflow" (T5), or "google". Inferred where the files tell',
    "lowercase": "true  # inferred from vocab.txt",
    "arch": '"resnet18"  # torchvision\'s name for the architecture',
    "labels": '["cat", "dog"]  # for a classifier; or the path of a file with one on each line',
    "resize": "256  # crop, interpolation, mean and std can be set too",
    "ema": "true  # take the averaged weights, where the checkpoint has both",
    "config": "{ max_position_embeddings = 4096 }  # settings that training used and never saved",
    "generation": "{ max_new_tokens = 256 }  # the same, for generation_config.json",
    "bert4torch": "true  # also write and verify bert4torch_config.json",
    "include_adapter": "true  # also publish the adapter itself, under adapter/",
}
_CARD_HINTS = {
    "title": '"A name for people"',
    "summary": '"""What the model does, and what it was trained on."""',
    "authors": '"Who made the original"',
    "limits": '"""Where it fails, and what not to use it for."""',
    "body": '"card.md"  # a Markdown file of your own, from this folder',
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
        job = job.with_recipe(family=job.recipe.family or _family_of(job))
    name = job.name if len(job.formats) > 1 else job.by_format()[0].name
    route, name = job.route, re.sub(r"[^A-Za-z0-9_]+(?<!\.)|\.\.+", "-", name).strip("-.") or "model"
    path = out or PROJECT_FOLDER / f"{name}.toml"
    if path.exists() and not force:
        raise InputError(f"{path} exists. Pass --set name=OTHER, or --force to replace it.")

    if "arch" in route.recipe_keys and not (job.recipe.arch or job.recipe.source.hub):
        log.warning(f"Unless a timm config lies beside the weights, {path} needs its `arch` filled in.")
    replace_file(path, _recipe_text(job, path.parent).encode())
    return Initialised(path.stem, path)


def _family_of(job: Job) -> str:
    """A route with several families tells them apart by the tensors. Without its extra, the first stands for all."""
    if len(job.route.families) > 1:
        with suppress(InputError), without_notes():
            job.route.require_extras("none")
            return fetch(replace(job, options=replace(job.options, verify="none"))).plan().family
    return job.route.families[0]


def _recipe_text(job: Job, folder: Path) -> str:
    route, values = job.route, _stated_keys(folder, job)
    hints = _HINTS | {key: hint for key, hint in _ROUTE_HINTS.items() if key in route.recipe_keys}
    hints = {key: hint for key, hint in hints.items() if key not in values}
    card = values.pop("card", {})
    # In TOML, every key below a heading belongs to its table, so the plain keys and their hints come first.
    tables = {key: values.pop(key) for key in list(values) if key == "results" or isinstance(values[key], dict)}
    sections = [
        f"# A hubtool recipe for {route.description}.\n" + _toml_with_hints(values, hints),
        "[source]  # `hubtool lock` pins it\n" + tomlkit.dumps(_source_table(job.recipe.source, folder)),
    ]
    if base := _base(job.options.bases, job.recipe.base):
        sections.append(tomlkit.dumps({"base": _source_table(base, folder)}))
    sections += [_table(key, table) for key, table in tables.items()]
    sections.append("[card]  # the prose of the model card\n" + _toml_with_hints(card, _CARD_HINTS))
    return "\n".join(sections)


def _stated_keys(folder: Path, job: Job) -> dict[str, Any]:
    """Returns the recipe's stated keys, with paths made relative to `folder` instead of the working folder."""
    values = {key: value for key, value in job.recipe.stated().items() if key not in ("name", "included")}
    if "include" in values:
        values["include"] = [_relative_path(folder, Path(pattern)) for pattern in values["include"]]
    if body := job.options.set.get("card.body"):
        card = values.setdefault("card", {})
        card.pop("text", None)
        card["body"] = _relative_path(folder, Path(str(body)).expanduser())
    return values


def _table(key: str, table: object) -> str:
    try:
        return tomlkit.dumps({key: table})
    except ConvertError:
        raise InputError(
            f"A recipe cannot hold the null in [{key}], because TOML has none. Leave it out here, and pass that "
            "--set to `convert` or `publish`."
        ) from None


def _base(typed: tuple[str, ...], stated: Source | None) -> Source | None:
    if not typed:
        return stated if stated and stated.place else None
    its_base = _base(typed[1:], stated and stated.base)
    if hub_id := as_hub_id(typed[0]):
        return Source(hub=hub_id[0], revision=hub_id[1], base=its_base)
    return Source(path=Path(typed[0]).expanduser().absolute(), base=its_base)


def _source_table(source: Source, folder: Path) -> dict[str, Any]:
    values = source.model_dump(mode="json", exclude_defaults=True)
    if source.path:
        values["path"] = _relative_path(folder, source.path)
    if source.base:
        values["base"] = _source_table(source.base, folder)
    return values


def _relative_path(folder: Path, path: Path) -> str:
    on_one_drive = path.absolute().drive == folder.absolute().drive
    return Path(os.path.relpath(path, folder.resolve()) if on_one_drive else path.absolute()).as_posix()


def _toml_with_hints(values: dict[str, Any], hints: dict[str, str]) -> str:
    return tomlkit.dumps(values) + "".join(f"# {key} = {hint}\n" for key, hint in hints.items() if key not in values)
