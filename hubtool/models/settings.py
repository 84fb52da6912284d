"""The config of a release."""

import copy
from pathlib import Path
from typing import Any

from hubtool.models.layout import Layout, stated_class
from hubtool.recipes.schema import Recipe
from hubtool.runtime.errors import InputError
from hubtool.runtime.files import read_json


def release_config(
    base: dict[str, Any], layout: Layout, recipe: Recipe, adapter_files: dict[str, Path]
) -> dict[str, Any]:
    config = copy.deepcopy(base)
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    if layout.class_name != stated_class(base) and not layout.is_text_part:
        config["architectures"] = [layout.class_name]
    if size := layout.size_changes.get("vocab_size"):
        for part in (config, text):
            if part is text or "vocab_size" in part:
                part["vocab_size"] = size
    beside = read_json(adapter_files["config.json"]) if "config.json" in adapter_files else {}
    if beside.get("problem_type"):  # it decides between softmax and sigmoid, which logits do not show
        config["problem_type"] = beside["problem_type"]
    if labels := _labels(base, layout, recipe, beside.get("id2label")):
        config.pop("num_labels", None)
        config.pop("_num_labels", None)
        config["id2label"] = {str(index): label for index, label in enumerate(labels)}
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    if recipe.dtype:
        for part in (config, *(value for value in config.values() if isinstance(value, dict))):
            stated = [key for key in ("dtype", "torch_dtype") if key in part]
            part |= dict.fromkeys(stated or ["dtype"] * (part is config), recipe.dtype)
    return config


def _labels(base: dict[str, Any], layout: Layout, recipe: Recipe, beside: object) -> list[str] | None:
    """New label names, where there are any."""
    count = layout.size_changes.get("num_labels") or len(base.get("id2label") or ()) or base.get("num_labels", 2)
    if recipe.labels is not None:
        if layout.class_name.endswith(("LM", "LMHeadModel", "ForConditionalGeneration")):
            raise InputError(f"{layout.class_name} predicts tokens, and has no labels. Remove them.")
        if len(recipe.labels) != count:
            raise InputError(
                f"There are {len(recipe.labels)} labels, but the model has {count} classes. Give one for each."
            )
        return recipe.labels
    if isinstance(beside, dict) and beside.keys() == set(map(str, range(count))):
        return [str(beside[str(index)]) for index in range(count)]
    return [f"LABEL_{index}" for index in range(count)] if "num_labels" in layout.size_changes else None
