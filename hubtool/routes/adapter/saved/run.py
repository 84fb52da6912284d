"""What a training run left beside its adapter: arguments, versions and cards. All of it is read as inert data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from hubtool.checkpoints.accounting import advice_to_ignore, is_ignored
from hubtool.checkpoints.pickle_reader import unpickle
from hubtool.checkpoints.stand_ins import StandIn, fields_of
from hubtool.checkpoints.tree import LocalTree, Tree
from hubtool.common.errors import InputError, summary_of
from hubtool.common.files import read_bytes, read_text
from hubtool.common.nesting import check_yaml_size, parse_json
from hubtool.models.run_folder import runs_above

TRAINING_ARGS = "training_args.bin"
Values = dict[str, Any]
_STARTS_OF_TORCH_FILES = (b"PK", b"\x80")
_ARGUMENTS = re.compile(r"(\w+_)?(args|arguments|hparams)\.(json|ya?ml)")


@dataclass(frozen=True)
class TrainingArgs:
    """The object that transformers' Trainer pickles."""

    path: Path
    class_name: str
    """With its module, as in trl.trainer.sft_config.SFTConfig."""
    values: Values
    is_own: bool
    """False if it lies in a folder above the adapter, and so may be another run's."""


@dataclass(frozen=True)
class Run:
    tree: Tree
    adapter_config: Values
    """The adapter's config, as its trainer saved it."""
    ignore: Sequence[str] = ()

    def paths(self, pattern: re.Pattern[str]) -> dict[str, Path]:
        """Returns the files whose names match, without those that the recipe ignores."""
        names = (name for name in self.tree.names if pattern.fullmatch(name) and not is_ignored(name, self.ignore))
        return self.tree.fetch(names)

    def here_or_above(self, name: str) -> list[Path]:
        """Returns each file of this name in the adapter's folder and in the run's folders above it, nearest first."""
        if is_ignored(name, self.ignore):
            return []
        above = runs_above(self.tree.root.resolve()) if isinstance(self.tree, LocalTree) else ()
        here = self.paths(re.compile(re.escape(name))).values()
        return [*here, *(folder / name for folder in above if (folder / name).is_file())]

    @cached_property
    def arguments(self) -> dict[Path, Values]:
        """The values in each file of arguments that a script saved, such as LLaMA-Factory's and ms-swift's."""
        return {path: _read_arguments(path) for path in self.paths(_ARGUMENTS).values()}

    @cached_property
    def training_args(self) -> TrainingArgs | None:
        path = next(iter(self.here_or_above(TRAINING_ARGS)), None)
        if path is None or not read_bytes(path).startswith(_STARTS_OF_TORCH_FILES):
            return None  # Trainer did not write it, so it holds none of Trainer's settings
        try:
            saved = unpickle(path).content
        except InputError as error:
            raise _unreadable(str(error), path) from None
        class_name = saved.name if isinstance(saved, StandIn) else ""
        return TrainingArgs(path, class_name, fields_of(saved), is_own=TRAINING_ARGS in self.tree.names)

    @cached_property
    def cards(self) -> str:
        """The text of the cards that the trainer wrote."""
        return "\n".join(path.read_text("utf-8", errors="replace") for path in self.here_or_above("README.md"))


class _InertLoader(yaml.SafeLoader):
    """Reads a tagged value, such as `!!python/tuple [1, 2]`, as the plain value under the tag."""


def _untagged(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> object:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node)
    return loader.construct_sequence(node) if isinstance(node, yaml.SequenceNode) else node.value


_InertLoader.add_multi_constructor("", _untagged)


def _read_arguments(path: Path) -> Values:
    try:
        text = read_text(path)
        if path.suffix != ".json":
            check_yaml_size(text)
        values = parse_json(text) if path.suffix == ".json" else yaml.load(text, _InertLoader)
    except InputError as error:
        raise _unreadable(str(error), path) from None
    except (ValueError, yaml.YAMLError) as error:
        raise _unreadable(
            f"{path} cannot be read ({summary_of(error, 150)}). Fix it, and run the command again.", path
        ) from None
    return values if isinstance(values, dict) else {}


def _unreadable(problem: str, path: Path) -> InputError:
    return InputError(
        f"{problem} It may hold settings that change the model, such as quantization or RoPE scaling. If training "
        f"used none: {advice_to_ignore([path.name])}"
    )
