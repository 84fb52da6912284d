"""The names of a classifier's classes: the user's, those that training saved beside the weights, or numbers."""

from collections.abc import Mapping
from typing import Any

from hubtool.checkpoints.checkpoint import Checkpoint
from hubtool.checkpoints.stand_ins import fields_of
from hubtool.common.errors import InputError, first_few
from hubtool.common.progress import log

_BY_NAME = ("class_to_idx", "label2id")
_BY_INDEX = ("idx_to_class", "id2label", "label_names", "classes", "class_names")


def agreed_labels(
    given: list[str] | None, checkpoint: Checkpoint, classes: int, config: Mapping[str, Any]
) -> list[str] | None:
    """Returns the user's labels, or else those in `config` or the checkpoint. Raises if the two contradict."""
    saved = checkpoint.saved
    own = _saved_labels([config, saved, *(fields_of(saved.get(key)) for key in ("hyper_parameters", "args"))], classes)
    if own is None:
        return given
    if given and len(given) == classes:
        _refuse_contradiction(given, *own)
    return given or own[1]


def _saved_labels(places: list[Mapping[str, Any]], classes: int) -> tuple[str, list[str]] | None:
    """Returns the key that the labels were saved under and the labels, or None."""
    for place in places:
        for key in (*_BY_NAME, *_BY_INDEX):
            by_index = _by_index(place.get(key), is_inverted=key in _BY_NAME)
            if by_index and by_index.keys() <= set(map(str, range(classes))):
                return key, [by_index.get(str(index), f"LABEL_{index}") for index in range(classes)]
            if by_index:
                log.warning(f"Ignoring the checkpoint's {key}, which does not fit its {classes} classes.")
    return None


def _by_index(value: Any, *, is_inverted: bool) -> dict[str, str]:
    entries = enumerate(value) if isinstance(value, list | tuple) else fields_of(value).items()
    pairs = [(second, first) if is_inverted else (first, second) for first, second in entries]
    return {str(index): str(name) for index, name in pairs if isinstance(name, str | int)}


def _refuse_contradiction(given: list[str], key: str, own: list[str]) -> None:
    """Refuses a saved label at another index, which is a mistake. New names for the classes only get a warning."""
    names = [name.casefold() for name in own]
    moved = [
        f"'{label}' is class {names.index(label.casefold())}, not {index}"
        for index, label in enumerate(given)
        if label.casefold() in names and label.casefold() != names[index]
    ]
    if moved:
        raise InputError(
            f"`labels` contradicts the checkpoint's {key}, where {first_few(moved, 2)}. "
            f"Remove `labels`, or give them in this order: {first_few(own, 8)}."
        )
    if renamed := [f"{old} to {new}" for old, new in zip(own, given, strict=True) if old != new]:
        log.warning(f"`labels` renames the classes of the checkpoint's {key}: {first_few(renamed)}.")
