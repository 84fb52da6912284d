"""Picks the files that go with a TensorFlow checkpoint, by their names alone."""

import posixpath
from collections.abc import Collection
from fnmatch import fnmatchcase

from hubtool.checkpoints.tree import Tree
from hubtool.runtime.errors import InputError, first_few

# Each kind of file: the patterns of its name, the likeliest first.
_SIDE_FILES = {
    "config": (
        "bert_config.json",
        "config.json",
        "*bert*config*.json",
        "*t5*config*.json",
        "*discriminator*config*.json",
    ),
    "gin": ("operative_config.gin",),
    "vocab": ("vocab.txt", "vocab_chinese.txt"),
    "sentencepiece": ("spiece.model", "sentencepiece.model", "*.model"),
}
_FURTHER_CONFIGS = ("config.json", "tokenizer_config.json")


def side_files(tree: Tree, names: Collection[str], index: str) -> dict[str, str]:
    """By kind, those of `names` that go with the checkpoint that has this index."""
    found = {kind: _beside(tree, names, index, patterns) for kind, patterns in _SIDE_FILES.items()}
    return {kind: name for kind, name in found.items() if name}


def further_configs(tree: Tree, names: Collection[str], index: str, config: str | None) -> list[str]:
    found = (_beside(tree, names, index, (name,)) for name in _FURTHER_CONFIGS)
    return [name for name in found if name and name != config]


def _beside(tree: Tree, names: Collection[str], index: str, patterns: tuple[str, ...]) -> str | None:
    """In the checkpoint's folder or, failing that, in one above it within the source."""
    folder = index
    while folder:
        folder = posixpath.dirname(folder)
        here = {posixpath.basename(name): name for name in names if posixpath.dirname(name) == folder}
        for pattern in patterns:
            found = [name for base, name in here.items() if fnmatchcase(base, pattern) and "bert4torch" not in base]
            if len(found) > 1:
                raise InputError(f"{tree.label} holds {first_few(found)}. Keep only the one that is this checkpoint's.")
            if found:
                return found[0]
    return None
