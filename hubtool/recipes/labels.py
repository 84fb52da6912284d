"""Reads a classifier's label names from a file."""

import ast
import json
import re
from pathlib import Path

from hubtool.common.errors import InputError
from hubtool.common.files import read_text
from hubtool.common.nesting import parse_json

MAX_LABELS_BYTES = 10_000_000
_CONTROL_CODE = re.compile(r"[\x00-\x1f\x7f]")
_TABLE_OR_LIST = re.compile(r"""(?:\w+ *= *)?(?P<value>\{.*\}|\[\s*["'].*\])""", re.S)
_QUOTED = re.compile(r"""(["'])(?P<label>.*)\1,?""")
_WITH_INDEX = (
    re.compile(r"(?P<index>\d{1,9})(?:[ \t]*[:,=][ \t]*|[.)]?[ \t]+)(?P<label>.+)"),
    re.compile(r"(?P<label>.*[^\s:,=])(?:[ \t]*[:,=][ \t]*|[ \t]+)(?P<index>\d{1,9}),?"),
)
_AS_THEY_ARE = "If the numbers are a part of the names, write the labels as a JSON list."


def read_labels(path: Path) -> list[str]:
    """Reads labels from lines, with or without their indices, or from a list or a table in JSON or Python."""
    if not path.is_file():
        raise InputError(f"labels: {path} does not exist. Give a file with one label per line, or a list: cat,dog.")
    text = read_text(path, MAX_LABELS_BYTES).rstrip()
    if not text:
        raise InputError(f"{path} is empty. Write one label on each line.")
    whole = _TABLE_OR_LIST.fullmatch(text.strip())
    if whole or path.suffix.lower() == ".json":
        labels, unit = _from_value(_parsed(whole["value"] if whole else text, path), path), "entry"
    else:
        labels, unit = _from_lines(text, path), "line"
    for number, label in enumerate(labels, 1):
        if _CONTROL_CODE.search(label):
            raise InputError(f"{path}: {unit} {number}, {label!r}, holds a tab or another control code. Remove it.")
    refuse_repeated(labels, str(path), unit)
    return labels


def refuse_repeated(labels: list[str], origin: str, unit: str) -> None:
    """Raises for a blank or repeated label, which users could not tell apart, and which label2id cannot hold."""
    first_at: dict[str, int] = {}
    for number, label in enumerate(labels, 1):
        if not label.strip():
            raise InputError(f"{origin}: {unit} {number} is blank. Remove it, or name that class.")
        if first_at.setdefault(label, number) != number:
            raise InputError(
                f"{origin}: {unit} {number} repeats {label!r} from {unit} {first_at[label]}. Remove it or, if it is "
                "another class, give it a name of its own."
            )


def _from_lines(text: str, path: Path) -> list[str]:
    lines = [line.strip() for line in text.lstrip("\n").split("\n")]
    if "" in lines:
        raise InputError(f"{path}: line {lines.index('') + 1} is blank. Remove it, or name that class.")
    for pattern in _WITH_INDEX:
        found = [match for line in lines if (match := pattern.fullmatch(line))]
        names = [_unquoted(match["label"]) for match in found]
        if len(found) < len(lines) or len(set(names)) < len(names):  # "2 stars" and "3 stars" are whole names
            continue
        by_index: dict[int, str] = {}
        for number, (match, name) in enumerate(zip(found, names, strict=True), 1):
            if int(match["index"]) >= len(lines) or by_index.setdefault(int(match["index"]), name) != name:
                raise InputError(
                    f"{path}: line {number}, {match[0]!r}, has an index that does not fit {len(lines)} classes. Number "
                    f"them 0, 1, ... {_AS_THEY_ARE}"
                )
        return [by_index[index] for index in range(len(lines))]
    return list(map(_unquoted, lines))


def _unquoted(text: str) -> str:
    return found["label"] if (found := _QUOTED.fullmatch(text)) else text.removesuffix(",")


def _parsed(text: str, path: Path) -> object:
    try:
        return parse_json(text)
    except ValueError as error:
        try:
            return ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise InputError(f"{path} is not valid JSON: {error}. Fix it, or write one label per line.") from None


def _from_value(labels: object, path: Path) -> list[str]:
    if isinstance(labels, dict):
        is_label_to_index = all(type(value) is int for value in labels.values())
        by_index = (
            {str(index): label for label, index in labels.items()}
            if is_label_to_index
            else {str(index): label for index, label in labels.items()}
        )
        if gap := next((str(index) for index in range(len(labels)) if str(index) not in by_index), None):
            raise InputError(f"{path} has {len(labels)} entries, and no label for index {gap}. Number them 0, 1, ...")
        labels = [by_index[str(index)] for index in range(len(labels))]
    if not isinstance(labels, list):
        raise InputError(f"{path} must hold a list of labels, or an object from 0, 1, ... to labels.")
    for index, label in enumerate(labels):
        if not isinstance(label, str):
            raise InputError(
                f"{path}: label {index} is {json.dumps(label, default=str)[:80]}. Give one name, in quotes."
            )
    return labels
