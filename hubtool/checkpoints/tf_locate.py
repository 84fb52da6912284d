"""Picks the files of one TensorFlow checkpoint out of a folder, by their names alone."""

import posixpath
import re

from hubtool.checkpoints.tree import Tree, fetch_one
from hubtool.runtime.errors import InputError, first_few
from hubtool.runtime.files import read_text
from hubtool.runtime.progress import log

_PART = re.compile(r"(?P<prefix>.+)\.(index|meta|data-\d{5}-of-(?P<count>\d{5}))")


def holds_checkpoint(tree: Tree) -> bool:
    if tree.chosen:
        return tree.chosen == "checkpoint" or f"{tree.chosen}.index" in tree.names or bool(_PART.fullmatch(tree.chosen))
    return any(_PART.fullmatch(name) for name in tree.names)


def checkpoint_names(tree: Tree) -> list[str]:
    """The index, then each data file."""
    prefix = _choose_prefix(tree)
    parts = [match for name in tree.names if (match := _PART.fullmatch(name)) and match["prefix"] == prefix]
    count = max((int(match["count"]) for match in parts if match["count"]), default=1)
    names = [f"{prefix}.index", *(f"{prefix}.data-{number:05}-of-{count:05}" for number in range(count))]
    if absent := [name for name in names if name not in tree.names]:
        raise InputError(f"{tree.label} lacks {first_few(absent)}. Copy every file of the checkpoint into one folder.")
    return names


def _choose_prefix(tree: Tree) -> str:
    if tree.chosen and tree.chosen != "checkpoint":
        return match["prefix"] if (match := _PART.fullmatch(tree.chosen)) else tree.chosen
    prefixes = {match["prefix"] for name in tree.names if (match := _PART.fullmatch(name))}
    prefixes = {prefix for prefix in prefixes if f"{prefix}.index" in tree.names} or prefixes
    if not prefixes:
        raise InputError(f"{tree.label} has no TensorFlow checkpoint (NAME.index and NAME.data-*). Check the path.")
    depth = min(prefix.count("/") for prefix in prefixes)
    nearest = sorted(prefix for prefix in prefixes if prefix.count("/") == depth)
    if len(nearest) == 1:
        return nearest[0]
    taken, reason = _named_by_state_file(tree, nearest), "the `checkpoint` file names it"
    if taken is None:
        steps = [re.fullmatch(r"(.+)-(\d+)", prefix) for prefix in nearest]
        if not all(steps) or len({step[1] for step in steps if step}) > 1:
            raise InputError(f"{tree.label} holds several checkpoints: {first_few(nearest)}. Pass the path of one.")
        taken, reason = max(nearest, key=lambda prefix: int(prefix.rpartition("-")[2])), "it is the latest step"
    log.info(f"Taking {taken} of {len(nearest)} checkpoints, as {reason}. Pass another's path to change that.")
    return taken


def _named_by_state_file(tree: Tree, prefixes: list[str]) -> str | None:
    folders = {posixpath.dirname(prefix) for prefix in prefixes}
    state_file = posixpath.join(folder := min(folders), "checkpoint")
    if len(folders) > 1 or state_file not in tree.names:
        return None
    # Only the last part of the path counts: the rest is often a folder on the training machine.
    named = re.search(r'^model_checkpoint_path: *"(?:.*[/\\])?(.+)"', read_text(fetch_one(tree, state_file)), re.M)
    prefix = posixpath.join(folder, named[1]) if named else None
    return prefix if prefix in prefixes else None
