"""Finds recipes by name or file, and applies overrides to them."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import model_cards
from hubtool.common.errors import InputError
from hubtool.common.files import read_text
from hubtool.common.nesting import parse_json, parse_toml
from hubtool.hub.names import is_name, is_repo_id, split_revision
from hubtool.recipes.labels import read_labels
from hubtool.recipes.licenses import check_license
from hubtool.recipes.schema import FORMAT, Recipe, joined_words, parse_recipe

PROJECT_FOLDER = Path("recipes")
BUILTIN_FOLDER = Path(__file__).parent / "builtin"
MAX_RECIPE_BYTES = 10_000_000
MAX_BODY_BYTES = 1_000_000
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_PLACE_KEYS = ("path", "url", "hub")


def recipe_files() -> dict[str, Path]:
    """Returns the recipe files by name. A project's recipe hides a built-in one of the same name."""
    found = [*BUILTIN_FOLDER.glob("*.toml"), *PROJECT_FOLDER.glob("[!.]*.toml")]
    return dict(sorted({path.stem: path for path in found}.items()))


def project_recipes() -> list[str]:
    return [name for name, path in recipe_files().items() if not is_builtin(path)]


def is_builtin(path: Path) -> bool:
    return path.parent == BUILTIN_FOLDER


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        return parse_toml(read_text(path, MAX_RECIPE_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Put text in straight quotes, and a Windows path in 'single' quotes."
        ) from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML for hubtool: {error}. Check that it is the right file.") from None


def load_recipe(path: Path, overrides: Mapping[str, object]) -> Recipe:
    values = read_toml(path)
    if is_builtin(path):
        values["card"] = read_toml(model_cards.FOLDER / "prose" / path.name)
    if is_name(path.stem):
        values.setdefault("name", path.stem)
    _resolve_files(values, path.parent)
    values["included"] = {"path": path.parent.absolute()}
    if "license" not in overrides:
        check_license(values.get("license"))
    recipe = with_overrides(values, overrides, f"{path}" + (" with its overrides" if overrides else ""))
    needs_text = recipe.license == "other" and recipe.license_link in (None, "LICENSE")
    if needs_text and "include" not in overrides and path.with_name("LICENSE").is_file():
        return recipe.model_copy(update={"include": list(dict.fromkeys([*recipe.include, "LICENSE"]))})
    return recipe


def stated_format(path: Path) -> str:
    """Returns the formats that a recipe's file lists, with commas. A number there is the recipe's own version."""
    stated = str(joined_words(read_toml(path).get("format", FORMAT)))
    return "safetensors" if stated.isdigit() else stated


def with_overrides(values: dict[str, Any], overrides: Mapping[str, object], origin: str) -> Recipe:
    check_license(overrides.get("license"))
    if "include" in overrides:
        values["included"] = {"path": Path.cwd()}
    for dotted, value in overrides.items():
        _require_utf_8(dotted, value)
        head, _, rest = dotted.replace("-", "_").partition(".")
        if not rest:
            values[head] = value
        elif not isinstance(table := values.setdefault(head, {}), dict):
            raise InputError(f"Cannot set {dotted}: '{head}' is not a table. Set '{head}' itself.")
        elif head in ("config", "generation"):
            _set_nested(table, dotted.split(".")[1:], value)
        else:
            if rest in _PLACE_KEYS:  # a new place, so the old one and its commit no longer apply
                for key in (*_PLACE_KEYS, "revision", "sha256"):
                    if f"{head}.{key}" not in overrides:
                        table.pop(key, None)
            table[rest] = value
    _resolve_files(values, Path.cwd())
    return parse_recipe(values, origin)


def _require_utf_8(dotted: str, value: object) -> None:
    """Raises if an override is not UTF-8, which Python shows as surrogates. A path may be in any encoding."""
    text = dotted if dotted.endswith((".path", ".body", "samples")) else f"{dotted}={value}"
    if any(unicodedata.category(character) == "Cs" for character in text):
        raise InputError(f"--set {text!a} is not UTF-8 text. Set the terminal to UTF-8, or put the value in a recipe.")


def _set_nested(table: dict[str, Any], keys: list[str], value: object) -> None:
    """Sets a nested key, and makes the tables on the way to it."""
    for key in keys[:-1]:
        if not isinstance(table.get(key), dict):
            table[key] = {}
        table = table[key]
    table[keys[-1]] = _as_typed(value) if isinstance(value, str) else value


def _as_typed(text: str) -> object:
    """Returns what people mean by a value on the command line: 4, .9, FALSE, None, [2, 7] or plain text."""
    word = text.strip().lower()
    if word in _WORDS and text != "none":  # which some settings take as text
        return _WORDS[word]
    if re.fullmatch(r"[-+]?\d{1,18}(_\d{3}){0,5}", word):
        return int(word)
    if re.fullmatch(r"[-+]?(\d{1,18}(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?", word):
        return float(word)
    try:
        return parse_json(text) if word.startswith(("[", "{", '"')) else text
    except ValueError:
        return text


def _resolve_files(values: dict[str, Any], folder: Path) -> None:
    """Resolves paths against `folder`, and reads the labels and the card's body so that the manifest holds them."""

    def path_of(typed: str | Path) -> Path:
        return folder / Path(str(typed).replace("\\", "/")).expanduser()

    for role in ("source", "base"):
        table = values.get(role)
        while isinstance(table, dict):
            if isinstance(table.get("path"), str):
                table["path"] = path_of(table["path"]).absolute()
            table = table.get("base")
    if isinstance(samples := values.get("samples"), str | Path):
        values["samples"] = _place_of_samples(samples, path_of(samples))
    if isinstance(card := values.get("card"), dict) and isinstance(card.get("body"), str | Path):
        card["text"] = _read_body(path_of(card.pop("body")))
    if isinstance(labels := values.get("labels"), str | Path):
        path = path_of(labels)
        is_list = "," in str(labels) or str(labels).startswith("[")
        if not is_list or (path.suffix.lower() in (".txt", ".json") and path.is_file()):
            values["labels"] = read_labels(path)


def _place_of_samples(typed: str | Path, path: Path) -> str:
    """Returns a data set's id, or else an absolute path."""
    named = re.sub(r"^(https://huggingface\.co/|hf://)datasets/|/$", "", str(typed))
    is_file_name = path.suffix.lower() in (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".txt")
    is_id = isinstance(typed, str) and is_repo_id(split_revision(named)[0]) and not is_file_name
    return named if is_id and not path.exists() else str(path.absolute())


def _read_body(path: Path) -> str:
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a very long name
        raise InputError(f"card.body: {path} does not exist. Name a Markdown file, or put Markdown in card.text.")
    return read_text(path, MAX_BODY_BYTES)
