"""Detects that training changed the model in a way that the adapter's own files do not record."""

import json
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from hubtool.checkpoints.accounting import advice_to_ignore, is_ignored
from hubtool.checkpoints.recording import Notes
from hubtool.checkpoints.tree import LocalTree, Tree
from hubtool.common.errors import InputError, first_few
from hubtool.common.files import read_json
from hubtool.models.layout import stated_class
from hubtool.models.settings import ROPE_KEYS, rope_of, text_part, trained_config
from hubtool.models.side_files import has_tokenizer
from hubtool.recipes.labels import read_labels
from hubtool.recipes.schema import Recipe
from hubtool.routes.adapter.saved.config import AdapterConfig
from hubtool.routes.adapter.saved.run import Run

_LABELS = re.compile(r"(labels?|class(es)?|id2label|label2id)([_-]?(map|mapping|names|list))?\.(json|txt)")
_NEW_TOKENS = ("new_special_tokens", "add_special_tokens", "add_tokens")
# Libraries that record a stock class under their own name, once they have sharded it or swapped its kernels.
_STOCK_LIBRARY = re.compile(r"(transformers|transformers_modules|torch|unsloth\w*|liger_kernel)(\..*)?")
# LLaMA-Factory and ms-swift save these with `init_lora_weights` true, so that peft will not start PiSSA again.
_PISSA_AS_LORA = ("pissa_init", "pissa_backup", "initial_model")


def with_trained_class(
    config: AdapterConfig, base_config: dict[str, Any], recipe: Recipe, notes: Notes | None
) -> AdapterConfig:
    """Applies the recipe's class, if any. Refuses a class from the training script, which may compute anything."""
    if stated := recipe.config.get("architectures"):
        name = stated[0] if isinstance(stated, list) else stated
        return config.model_copy(update={"auto_mapping": {"base_model_class": name}})
    if notes and not config.base_class:
        noted = {"base_model_class": notes.class_name, "parent_library": notes.class_module}
        config = config.model_copy(update={"auto_mapping": noted})
    library = str(config.auto_mapping.get("parent_library") or "transformers")
    if config.base_class and not _STOCK_LIBRARY.fullmatch(library) and "auto_map" not in base_config:
        raise InputError(
            f"The adapter was trained on {library}.{config.base_class}, which is not a transformers class, so its "
            "outputs depend on code that hubtool does not have. If that computes what a stock class does, name the "
            f"class: --set config.architectures={stated_class(base_config) or 'CLASS'}"
        )
    return config


def refuse_disguised_pissa(tree: Tree) -> None:
    if isinstance(tree, LocalTree) and tree.root.name in _PISSA_AS_LORA:
        raise InputError(
            f"{tree.label} is a trainer's working copy of a PiSSA adapter, whose config hides that the base was "
            "changed. Pass the run's own adapter, or the converted one (pissa_converted, or converted/default)."
        )


def refuse_unsaved_arguments(run: Run, own: list[str], base_config: dict[str, Any], recipe: Recipe) -> None:
    """Refuses if training's arguments change the base, as ms-swift and LLaMA-Factory do again on each load."""
    for path, arguments in run.arguments.items():
        config = trained_config(base_config, run.tree.fetch({"config.json"}.intersection(own)), recipe)
        if problem := _unsaved(arguments, config, recipe, saved_tokenizer=has_tokenizer(own)):
            raise InputError(
                f"{path} says that training {problem}\nIf that file is out of date: {advice_to_ignore([path.name])}"
            )


def refuse_the_bases_labels(tree: Tree, own: list[str], base_config: dict[str, Any], recipe: Recipe) -> None:
    """Refuses if a label file contradicts the base's labels, which a new head inherits because peft saves none."""
    inherited = base_config.get("id2label")
    if recipe.labels is not None or not isinstance(inherited, dict) or "LABEL_0" in inherited.values():
        return
    names = [name for name in tree.names if _LABELS.fullmatch(name) and not is_ignored(name, recipe.ignore)]
    for name, path in tree.fetch(names).items():
        stated = trained_config(base_config, tree.fetch({"config.json"}.intersection(own)), recipe).get("id2label")
        labels = _labels_in(path)
        if stated == inherited and labels and labels != [inherited.get(str(at)) for at in range(len(inherited))]:
            raise InputError(
                f"{path} names other labels than the base's config. If they are the trained head's, pass "
                f"--set {shlex.quote('labels=' + ','.join(labels))}\nIf they are not: {advice_to_ignore([name])}"
            )


def _labels_in(path: Path) -> list[str]:
    with suppress(InputError):  # it may be a list, which `read_labels` takes
        if path.suffix == ".json" and isinstance(table := read_json(path).get("id2label"), dict):
            return [str(table.get(str(index))) for index in range(len(table))]
    try:
        return read_labels(path)
    except InputError:  # it may be anything, such as each example's label
        return []


def _unsaved(arguments: dict[str, Any], config: dict[str, Any], recipe: Recipe, *, saved_tokenizer: bool) -> str | None:
    scaling, actual = arguments.get("rope_scaling"), rope_of(text_part(config))
    if not (recipe.config.keys() | text_part(recipe.config).keys()) & set(ROPE_KEYS):
        wanted = rope_of({"rope_scaling": scaling})
        if "factor" in wanted and any(wanted.get(key) != actual.get(key) for key in ("rope_type", "factor")):
            flags = [shlex.quote(f"config.rope_scaling.{key}={_typed(value)}") for key, value in wanted.items()]
            return f"scaled RoPE, which the adapter does not record. Pass --set {' --set '.join(flags)}"
        if isinstance(scaling, str) and scaling.lower() not in ("", "none", actual.get("rope_type")):
            return (
                f"scaled RoPE ({scaling}), which the adapter does not record. Pass that, and the factor from "
                "training's log: --set config.rope_scaling.rope_type=TYPE --set config.rope_scaling.factor=FACTOR"
            )
    for tokens in (arguments.get(key) for key in _NEW_TOKENS):
        if tokens and isinstance(tokens, str | list) and not saved_tokenizer:
            spelt = tokens if isinstance(tokens, str) else first_few([str(token) for token in tokens])
            return f"added the tokens {spelt}. Save the tokenizer that has them beside the adapter."
    kind = arguments.get("problem_type")
    if kind in ("regression", "multi_label_classification") and kind != config.get("problem_type"):
        return f"was {kind}, which decides how scores are read. Pass --set config.problem_type={kind}"
    return None


def _typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
