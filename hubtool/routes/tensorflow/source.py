"""A TensorFlow checkpoint with the files beside it, as a family sees it."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hubtool.checkpoints.tf_checkpoint import TfCheckpoint
from hubtool.common.errors import InputError, did_you_mean, first_few
from hubtool.common.progress import log
from hubtool.recipes.schema import Recipe
from hubtool.routes.tensorflow.settings import KnownKeys, Setting, account_for, read_settings
from hubtool.tensors.dtypes import is_float
from hubtool.tensors.lazy import LazyTensor, Shape

_SPELLINGS = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_new", "swish": "silu", "silu": "silu"}


class Row(NamedTuple):
    """One line of a family's table."""

    variable: str
    tensor: str
    shape: tuple[str, ...]
    """The variable's dimensions, by their names in the family's sizes."""
    transposed: bool = False


@dataclass(frozen=True, kw_only=True)
class TfSource:
    checkpoint: TfCheckpoint
    recipe: Recipe
    trust_remote_code: bool
    is_checked: bool
    """Whether verification will run."""
    is_released: bool
    """Whether these are the pinned files of a release that is being checked or rebuilt."""
    config_file: Path | None
    further_configs: tuple[Path, ...]
    """transformers' own config files, if they lie beside the checkpoint too."""
    gin_file: Path | None
    vocab_file: Path | None
    sentencepiece_file: Path | None

    @cached_property
    def _settings(self) -> dict[str, Setting]:
        files = [path for path in (self.config_file, *self.further_configs) if path]
        return read_settings(files, self.recipe.config)

    @cached_property
    def config(self) -> dict[str, Any]:
        """All the configs merged, with the recipe's `[config]` applied."""
        return {key: setting.value for key, setting in self._settings.items()}

    def origin(self, key: str) -> str:
        return self._settings[key].origin

    def account_for(self, known: KnownKeys, title: str, settings: Mapping[str, Setting] | None = None) -> None:
        """Refuses unknown or unsupported `settings`, which default to those of the configs."""
        settings = self._settings if settings is None else settings
        account_for(settings, known, title=title, ignore=self.recipe.ignore, is_released=self.is_released)

    def account_for_one(self, key: str, only: object) -> None:
        """Refuses any value but `only` for a key whose right value is not known until later."""
        if key in self._settings:
            self.account_for(KnownKeys(fixed={key: (only,)}), "hubtool reads it", {key: self._settings[key]})

    def stated_trainer(self, possible: Collection[str], title: str) -> str | None:
        if (stated := self.recipe.trained_with) not in (None, *possible):
            raise InputError(f"trained_with is {stated}. For {title}, make it {' or '.join(possible)}.")
        return stated

    def lowercases(self, has_capitals: bool, vocabulary: Path) -> bool:
        """Whether text is lower-cased, according to the recipe, or else a config, or else the vocabulary."""
        lowercase = self.config.get("do_lower_case") if self.recipe.lowercase is None else self.recipe.lowercase
        if lowercase is None:
            lowercase = not has_capitals
            verdict = "is lower-cased: it has no" if lowercase else "keeps its case: it has"
            log.info(
                f"Judging by {vocabulary.name}, text {verdict} capital letters. --set lowercase=true|false overrides "
                "that."
            )
        elif not isinstance(lowercase, bool):
            raise InputError(
                f"{self.origin('do_lower_case')}: do_lower_case is {lowercase!r}. "
                "Make it true or false, without quotes."
            )
        return lowercase

    def has(self, variable: str) -> bool:
        return variable in self.checkpoint.variables

    def has_scope(self, start: str) -> bool:
        return any(name.startswith(start) for name in self.checkpoint.variables)

    def matrix_shape(self, variable: str) -> Shape:
        self._require([variable])
        if len(shape := self.checkpoint.variables[variable].shape) != 2 or not all(shape):
            raise InputError(
                f"{variable} in {self.checkpoint.prefix} has the shape {list(shape)}; it must be a matrix."
            )
        return shape

    def count(self, prefix: str) -> int:
        """Returns the number of blocks under a prefix such as `encoder/block_`. A gap is reported later as missing."""
        numbered = re.compile(rf"{re.escape(prefix)}(\d{{1,4}})/")
        numbers = [int(found[1]) for name in self.checkpoint.variables if (found := numbered.match(name))]
        return max(numbers, default=0) + 1

    def setting(self, key: str, default: float) -> float:
        value = self.config.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise InputError(f"{self.origin(key)}: {key} is {value!r}. Make it a number, without quotes.")
        return value

    def agree(self, sizes: Mapping[str, int], aliases: Mapping[str, str]) -> None:
        """Refuses a recipe or a config that contradicts the tensors."""
        for key, stated in self.recipe.shapes.items():
            if key not in sizes:
                raise InputError(f"Unknown key 'shapes.{key}'.{did_you_mean(key, sizes)} Use {', '.join(sizes)}.")
            if stated != sizes[key]:
                raise InputError(
                    f"{self.checkpoint.prefix} has {key} {sizes[key]}, and the recipe expects {stated}. It is another "
                    "model: use the recipe's own source, or pass this checkpoint in place of the recipe's name."
                )
        for key, stated in self.config.items():
            size = sizes.get(aliases.get(key, key))
            if size is not None and self.setting(key, size) != size:
                raise InputError(
                    f"{self.origin(key)} says that {key} is {stated}, but the checkpoint's tensors say {size}. "
                    "Use the config that came with this checkpoint."
                )

    def mapped(self, rows: Iterable[Row], sizes: Mapping[str, int]) -> dict[str, LazyTensor]:
        rows = list(rows)
        self._require(row.variable for row in rows)
        tensors = {}
        for row in rows:
            variable, expected = self.checkpoint.variables[row.variable], [sizes[size] for size in row.shape]
            if list(variable.shape) != expected or not is_float(variable.dtype):
                raise InputError(
                    f"{row.variable} in {self.checkpoint.prefix} is {variable.dtype.name}{list(variable.shape)}, "
                    f"where the other variables call for floats of {expected}. hubtool does not know this variant."
                )
            tensors[row.tensor] = self.checkpoint.transposed(row.variable) if row.transposed else variable
        return tensors

    def _require(self, variables: Iterable[str]) -> None:
        if missing := [variable for variable in variables if not self.has(variable)]:
            raise InputError(
                f"{self.checkpoint.prefix} lacks {first_few(missing)}. Use a checkpoint of the whole model."
            )


def known_activation(name: object, source: TfSource) -> str:
    if not isinstance(name, str) or name.lower() not in _SPELLINGS:
        raise InputError(
            f"{source.config_file or source.gin_file or 'The recipe'} names the activation {name!r}. "
            f"hubtool knows {', '.join(_SPELLINGS)}; correct the file if it means one of them."
        )
    return _SPELLINGS[name.lower()]
