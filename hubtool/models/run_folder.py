"""Adds to a checkpoint's folder the small files that training saved only once, in the run's folder above it."""

import filecmp
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from hubtool.checkpoints.accounting import advice_to_ignore, is_ignored
from hubtool.checkpoints.ranks import RANK_FILE
from hubtool.checkpoints.tree import LocalTree
from hubtool.checkpoints.weights import ADAPTER_FILES, MODEL_FILES, is_loaded_as_weights
from hubtool.common.errors import InputError
from hubtool.common.files import read_json
from hubtool.common.progress import log
from hubtool.common.text import natural_order
from hubtool.models.side_files import VOCABULARIES
from hubtool.recipes.sources import OpenedSource
from hubtool.release.file_kinds import STATE_NAME

_CHECKPOINT = re.compile(r"(checkpoint|epoch|step|global_step)[_-]?\d+|(last|best|final)[_-]checkpoint")
_STEP = re.compile(rf"{_CHECKPOINT.pattern}|(checkpoint[_-])?(best|final|last)([_-](model|adapter))?|actor")
_OF_VERL, _ACTOR = "huggingface/", "actor/"
_OF_TRAINER = ("training_args.bin", STATE_NAME)
_MAIN_FILES = (*ADAPTER_FILES, *MODEL_FILES, "adapter_config.json")
_TOKENIZER = ("tokenizer.json", *VOCABULARIES, "special_tokens_map.json", "added_tokens.json", "merges.txt")
# Each file, with those that make sense only beside it. A checkpoint that has any of a group takes none of it.
_GROUPS = {
    "config.json": (),
    "generation_config.json": (),
    "tokenizer_config.json": (*_TOKENIZER, "normalizer.json", "*.spm", "chat_template.j*", "*_chat_templates/*"),
    "*processor_config.json": (),
    "args.json": (),
    "training_args.yaml": (),
}


class _TreeWithRunFiles(LocalTree):
    def __init__(self, tree: LocalTree, above: dict[str, Path]) -> None:
        self.root, self.label, self.chosen, self._above = tree.root, tree.label, tree.chosen, above
        self.names = sorted(above)

    def fetch(self, names: Iterable[str]) -> dict[str, Path]:
        return {name: self._above.get(name, self.root / name) for name in names}


def trained_part(source: OpenedSource) -> OpenedSource:
    """Returns the policy's folder in place of that of verl's step, which also holds the critic and the data's state."""
    tree = source.tree
    if not isinstance(tree, LocalTree) or tree.chosen:
        return source
    has_ranks = any(RANK_FILE.fullmatch(name.removeprefix(_ACTOR)) for name in tree.names if name.startswith(_ACTOR))
    is_step = has_ranks and not any(map(is_loaded_as_weights, tree.names))
    return replace(source, tree=LocalTree(tree.root / _ACTOR, tree.label)) if is_step else source


def with_run_files(source: OpenedSource, ignore: Sequence[str]) -> OpenedSource:
    """Adds the run's files, pinned by plain names so that a copy with all in one folder gives the same release."""
    tree, stated = source.tree, source.source
    if not isinstance(tree, LocalTree) or (tree.chosen and tree.chosen not in _MAIN_FILES):
        return source
    names = LocalTree(tree.root).names if tree.chosen else tree.names  # the file stands for its whole folder
    above: dict[str, Path] = {}
    if any(RANK_FILE.fullmatch(name) for name in names):  # verl keeps the small files in a folder of their own
        inner = [name for name in names if name.startswith(_OF_VERL)]
        names = [name for name in names if name not in inner]
        small = [name for name in inner if not is_loaded_as_weights(name.removeprefix(_OF_VERL))]
        above = {name.removeprefix(_OF_VERL): tree.root / name for name in small}
    run_folders = () if stated.hub or stated.url else runs_above(tree.root.resolve())
    for folder in run_folders:
        found = [name for name in _lacking(folder, [*names, *above]) if not is_ignored(name, ignore)]
        if found := [name for name in found if name in stated.files or not stated.files]:
            log.warning(
                f"The checkpoint has no {', '.join(found)}, so they are taken from the run's folder, {folder}. "
                f"If they are another run's: {advice_to_ignore(found)}"
            )
            above |= {name: folder / name for name in found}
    wants_log = not is_ignored(STATE_NAME, ignore) and (STATE_NAME in stated.files or not stated.files)
    if wants_log and STATE_NAME not in names and not (stated.hub or stated.url):
        above |= _log_of_the_same_weights(tree.root, names)
    return replace(source, tree=_TreeWithRunFiles(tree, above | {name: tree.root / name for name in names}))


def _log_of_the_same_weights(run: Path, names: Collection[str]) -> dict[str, Path]:
    """`save_model` leaves no log in the run's folder, but the checkpoint that has the same weights has one."""
    weights = [name for name in names if "/" not in name and name.endswith(".safetensors")]
    logs = [name for name in names if re.fullmatch(rf"checkpoint-\d+/{STATE_NAME}", name)]
    for name in sorted(logs if weights else (), key=natural_order, reverse=True):
        if filecmp.cmpfiles(run, (run / name).parent, weights, shallow=False)[0] == weights:
            return {STATE_NAME: run / name}
    return {}


def run_of(source: Path) -> Path:
    """Returns what all the checkpoints of one run have in common: the path without the parts that name a step."""
    path = source.parent if source.name in _MAIN_FILES else source
    return Path(*(part for part in path.parts if not _STEP.fullmatch(part)))


def runs_above(folder: Path) -> Iterable[Path]:
    """Yields the parent folders that belong to the run. A named adapter is in a checkpoint, which is in a run."""
    for inner in (folder, folder.parent):
        is_saved_by_trainer = any((inner / name).is_file() for name in _OF_TRAINER)
        is_in_trainers = not is_saved_by_trainer and any((inner.parent / name).is_file() for name in _OF_TRAINER)
        if _CHECKPOINT.fullmatch(inner.name):
            yield inner.parent
            return
        if inner == folder and (is_in_trainers or _CHECKPOINT.fullmatch(inner.parent.name)):
            yield inner.parent


def _lacking(folder: Path, present: Collection[str]) -> list[str]:
    def matching(*patterns: str) -> list[str]:
        paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
        return [path.relative_to(folder).as_posix() for path in paths if not path.name.startswith(".")]

    found, at_the_top = [], [name for name in present if "/" not in name]
    for main, further in _GROUPS.items():
        if matching(main) and not any(fnmatchcase(name, each) for name in at_the_top for each in (main, *further)):
            found += matching(main, *further)
    return sorted(name for name in found if name != "config.json" or _is_model_config(folder / name))


def _is_model_config(config: Path) -> bool:
    """Whether transformers saved this config.json. A project's folder may hold any program's."""
    try:
        return "transformers_version" in read_json(config)
    except InputError:
        return False
