"""Reads a classifier's label names from a file."""

import json
import re
from pathlib import Path

from hubtool.runtime.errors import InputError
from hubtool.runtime.files import read_text

MAX_LABELS_BYTES = 10_000_000
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


def read_labels(path: Path) -> list[str]:
    """Reads labels from lines of text, a JSON list, or a JSON object from index to label or from label to index."""
    if not path.is_file():
        raise InputError(f"labels: {path} does not exist. Give a file with one label per line, or a list: cat,dog.")
    text = read_text(path, MAX_LABELS_BYTES).strip()
    if not text:
        raise InputError(f"{path} is empty. Write one label on each line.")
    labels = _from_json(text, path) if path.suffix.lower() == ".json" else [line.strip() for line in text.split("\n")]
    if invalid := next(filter(_CONTROL_CODE.search, labels), None):
        raise InputError(f"{path}: the label {invalid!r} holds a control code. Remove it.")
    return labels


def _from_json(text: str, path: Path) -> list[str]:
    try:
        labels = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Mend it, or write one label per line.") from None
    if isinstance(labels, dict):
        is_label_to_index = all(type(value) is int for value in labels.values())
        by_index = {str(index): label for label, index in labels.items()} if is_label_to_index else labels
        if gap := next((str(index) for index in range(len(labels)) if str(index) not in by_index), None):
            raise InputError(f"{path} has {len(labels)} entries, and no label for index {gap}. Number them 0, 1, ...")
        labels = [by_index[str(index)] for index in range(len(labels))]
    if not isinstance(labels, list):
        raise InputError(f"{path} must hold a list of labels, or an object from 0, 1, ... to labels.")
    for index, label in enumerate(labels):
        if not isinstance(label, str):
            raise InputError(f"{path}: label {index} is {json.dumps(label)[:80]}. Give one name, in quotes.")
    return labels
