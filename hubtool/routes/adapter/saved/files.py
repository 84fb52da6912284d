"""Picks one adapter out of a folder as Trainer leaves it."""

import posixpath

from hubtool.checkpoints.tree import Tree, fetch_one
from hubtool.checkpoints.weights import ADAPTER_FILES
from hubtool.routes.adapter.saved.config import CONFIG_NAME, read_adapter_config
from hubtool.runtime.errors import InputError, first_few
from hubtool.runtime.ordering import natural_order


def adapter_folders(tree: Tree) -> list[str]:
    if tree.chosen and tree.chosen not in (CONFIG_NAME, *ADAPTER_FILES):
        return []
    folders = {
        posixpath.dirname(name) for name in tree.names if posixpath.basename(name) in (CONFIG_NAME, *ADAPTER_FILES)
    }
    return sorted(folders, key=natural_order)


def adapter_weights(tree: Tree) -> str:
    """The weights file's name. Raises unless the adapter is at the top of the tree."""
    folders = adapter_folders(tree)
    if "" not in folders:
        inside = [f"{tree.label.rstrip('/')}/{folder}" for folder in reversed(folders)]
        inside.sort(key=lambda folder: posixpath.basename(folder) in ("ref", "reference"))  # which is never trained
        best = next((folder for folder in inside if folder.endswith("best")), next(iter(inside), None))
        raise InputError(
            f"{tree.label} is not an adapter itself"
            + (
                f", but holds {first_few(folders, 8)}. Pick one, such as: {best}"
                if best
                else f": it has no {CONFIG_NAME}."
            )
        )
    weights = next(
        (name for name in (tree.chosen, *ADAPTER_FILES) if name in ADAPTER_FILES and name in tree.names), None
    )
    if weights is None and CONFIG_NAME in tree.names:
        read_adapter_config(fetch_one(tree, CONFIG_NAME))  # it may be another library's
    if weights is None or CONFIG_NAME not in tree.names:
        lacking = ADAPTER_FILES[0] if weights is None else CONFIG_NAME
        raise InputError(f"{tree.label} lacks {lacking}. Copy the whole folder that peft saved.")
    return weights
