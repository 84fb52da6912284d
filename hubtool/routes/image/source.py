"""Reads an image model's checkpoint and what it says of itself, and fits its tensors to an architecture."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.checkpoints.accounting import is_ignored
from hubtool.checkpoints.stand_ins import fields_of
from hubtool.checkpoints.weights import open_tensor_file
from hubtool.checkpoints.wrappers import Naming, Unwrapped, trainers_rule_for, unwrap
from hubtool.common.errors import InputError, first_few
from hubtool.common.files import read_json
from hubtool.common.progress import log
from hubtool.recipes.schema import Recipe
from hubtool.runtimes.image_models import BATCH_COUNTER
from hubtool.tensors.lazy import LazyTensor, Shape, from_array

STEPS = ("resize", "crop", "interpolation", "mean", "std")


@dataclass(frozen=True)
class ImageSource:
    path: Path
    unwrapped: Unwrapped
    naming: Naming
    config_file: Path | None
    config: dict[str, Any]
    """timm's config, if one lies beside the weights."""
    script_arguments: dict[str, Any]

    @property
    def saved(self) -> dict[str, Any]:
        return dict(self.unwrapped.checkpoint.saved)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self.naming.tensors.items()}

    @property
    def is_from_timms_script(self) -> bool:
        return {"model", "crop_pct"} <= self.script_arguments.keys()

    @property
    def arch(self) -> str | None:
        stated = (self.config.get("architecture"), self.script_arguments.get("model"), self.saved.get("arch"))
        return next((name for name in stated if isinstance(name, str) and name), None)


def open_source(recipe: Recipe, path: Path, config_file: Path | None) -> ImageSource:
    unwrapped = unwrap(open_tensor_file(path), ema=recipe.ema, ignore=recipe.ignore)
    if others := [key for key in unwrapped.checkpoint.others if not is_ignored(key, recipe.ignore)]:
        log.warning(f"{path.name} also holds weights under {first_few(others)}. To use those, save them alone.")
    naming = unwrapped.namings[-1]  # no image model has a single child
    naming = naming.without({name: rule for name in naming.tensors if (rule := trainers_rule_for(name))})
    naming = Naming({_current_name(name): tensor for name, tensor in naming.tensors.items()}, naming.skipped)
    arguments = fields_of(unwrapped.checkpoint.saved.get("args"))
    return ImageSource(path, unwrapped, naming, config_file, read_json(config_file) if config_file else {}, arguments)


def _current_name(name: str) -> str:
    """Returns the name with DenseNet's old `norm.1` spelled `norm1`."""
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])", r"\1\2", name)


def overrides_in(recipe: Recipe) -> dict[str, Any]:
    return {key: value for key in STEPS if (value := getattr(recipe, key)) is not None}


@dataclass(frozen=True)
class Fitted:
    tensors: dict[str, LazyTensor]
    """The tensors under the architecture's names."""
    moved_head: str | None
    """The head's name in the checkpoint, if that differs from the architecture's."""
    problems: list[str]


def fit(source: ImageSource, expected: dict[str, Shape]) -> Fitted:
    tensors = dict(source.naming.tensors)
    for name in expected:
        if name.endswith(BATCH_COUNTER):
            tensors.setdefault(name, from_array(np.array(0, np.int64)))
    old_head = None
    if moved := _moved_head(source, lacking=expected.keys() - tensors.keys(), extra=tensors.keys() - expected.keys()):
        old_head, new_head = moved
        for part in ("weight", "bias"):
            tensors[f"{new_head}.{part}"] = tensors.pop(f"{old_head}.{part}")
    faults = {
        "lacks": [name for name in expected if name not in tensors],
        "also has": [name for name in tensors if name not in expected],
        "has another shape for": [name for name, t in tensors.items() if t.shape != expected.get(name, t.shape)],
    }
    problems = [f"{verb} {first_few(names, 3)}" for verb, names in faults.items() if names]
    return Fitted(tensors, old_head, problems)


def _moved_head(source: ImageSource, *, lacking: set[str], extra: set[str]) -> tuple[str, str] | None:
    """Returns the old and new names of a head that was replaced by Sequential(Dropout, Linear), or the reverse."""
    modules = [{name.rpartition(".")[0] for name in names} for names in (extra, lacking)]
    parts = [{name.rpartition(".")[2] for name in names} for names in (extra, lacking)]
    if any(len(found) != 1 for found in modules) or any(found != {"weight", "bias"} for found in parts):
        return None
    old, new = (min(found) for found in modules)
    if old == re.sub(r"\.1$", "", new):
        return old, new
    # A layer after the head, such as a softmax, would change the outputs. Most files list it though it has no weights.
    is_last = not any(module.endswith(f"{new}.2") for module in source.unwrapped.checkpoint.modules)
    return (old, new) if old == f"{new}.1" and is_last else None


def misfit(source: ImageSource, fitted: Fitted, model: str) -> InputError:
    return InputError(
        f"{source.path} is not {model}: it {'; and it '.join(fitted.problems)}. Check --set arch. Apart from the "
        "number of classes, a model with changed layers cannot be converted."
    )
