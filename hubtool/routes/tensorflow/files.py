"""Picks the files that go with a TensorFlow checkpoint, and accounts for the rest."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from hubtool.checkpoints import tf_checkpoint
from hubtool.checkpoints.accounting import advice_to_ignore, is_ignored, refuse_unaccounted, unaccounted
from hubtool.checkpoints.tree import Tree
from hubtool.common.errors import InputError, first_few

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

# Beyond what is harmless in any source. Each is matched against a file's whole name.
_HARMLESS = {
    "TensorFlow's bookkeeping": r"(.*/)?(checkpoint|graph\.pbtxt)",
    "training data": r".*\.tf_?record.*",
    "the model's saved outputs": r"(.*/)?(expected|predictions|outputs|logits|results|scores)\.np[yz]",
    "exports for serving": r"(.*/)?(saved_model\.pb|tfhub_module\.pb|variables/variables\.[^/]*|assets/[^/]*)",
    "SentencePiece's listing of its model": r".*\.vocab",
    "the configs of ELECTRA's generator and of bert4torch": r".*(generator|bert4torch)[^/]*config[^/]*\.json",
}
_PART = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
# Other routes carry these, so the common rules let them pass. Here they would change token ids unseen.
_OTHER_TOKENIZERS = re.compile(r"(.*/)?(tokenizer|added_tokens|[^/]*keep_tokens)\.json")


@dataclass(frozen=True)
class ChosenFiles:
    """The files to take, by their names in the source."""

    parts: list[str]
    """The index, then each data file."""
    beside: dict[str, str]
    """The side files by kind, such as `vocab`."""
    further_configs: list[str]

    @property
    def names(self) -> list[str]:
        return [*self.parts, *self.beside.values(), *self.further_configs]


def choose_files(tree: Tree, ignore: Sequence[str]) -> ChosenFiles:
    parts = tf_checkpoint.checkpoint_names(tree)
    names = [name for name in tree.names if not is_ignored(posixpath.basename(name), ignore)]
    found = {kind: _beside(tree, names, parts[0], patterns) for kind, patterns in _SIDE_FILES.items()}
    further = (_beside(tree, names, parts[0], (name,)) for name in _FURTHER_CONFIGS)
    beside = {kind: name for kind, name in found.items() if name}
    return ChosenFiles(parts, beside, [name for name in further if name and name != found["config"]])


def _beside(tree: Tree, names: list[str], index: str, patterns: tuple[str, ...]) -> str | None:
    """Returns the matching file in the checkpoint's folder, or else in a folder above it within the source."""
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


def refuse_other_files(tree: Tree, chosen: ChosenFiles, ignore: Sequence[str]) -> None:
    if {"vocab", "sentencepiece"} <= chosen.beside.keys():
        first, second = (posixpath.basename(chosen.beside[kind]) for kind in ("vocab", "sentencepiece"))
        raise InputError(
            f"{tree.label} holds both {first} and {second}, and a model has one vocabulary. Leave out the one that it "
            f"was not trained with: {advice_to_ignore([first])}, or {advice_to_ignore([second])}"
        )
    if tree.chosen:  # the user pointed at this checkpoint, so the rest of its folder is theirs
        return
    folder = posixpath.dirname(chosen.parts[0])
    other_steps = [name for name in tree.names if _PART.search(name) and posixpath.dirname(name) == folder]
    harmless = [name for name in tree.names if any(re.fullmatch(rule, name) for rule in _HARMLESS.values())]
    inside = _InnerTree(tree, posixpath.commonpath(tree.names))
    known = {inside.shortened(name) for name in (*chosen.names, *other_steps, *harmless)}
    tokenizers = [name for name in inside.names if _OTHER_TOKENIZERS.fullmatch(name) and not is_ignored(name, ignore)]
    refuse_unaccounted(inside, [*unaccounted(inside, known, ignore), *tokenizers])


@dataclass(frozen=True)
class _InnerTree:
    """A view of a tree from inside the one folder that an archive wraps everything in, if it has one."""

    tree: Tree
    folder: str

    @property
    def label(self) -> str:
        return self.tree.label

    @property
    def chosen(self) -> None:
        return None

    @property
    def names(self) -> list[str]:
        return [self.shortened(name) for name in self.tree.names]

    def shortened(self, name: str) -> str:
        return name.removeprefix(f"{self.folder}/")

    def fetch(self, names: Iterable[str]) -> dict[str, Path]:
        fetched = self.tree.fetch(posixpath.join(self.folder, name) for name in names)
        return {self.shortened(name): path for name, path in fetched.items()}
