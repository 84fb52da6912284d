"""In a worker: the layout according to a transformers model on the meta device."""

import inspect
import math
from pathlib import Path
from typing import Any

from hubtool.gate.skeleton import Skeleton, read_config
from hubtool.gate.stock import StockClass
from hubtool.routes.adapter.layout import Layout
from hubtool.runtime.errors import InputError, summary_of
from hubtool.runtime.frameworks import transformers


def layout_from_model(
    folder: Path, candidates: list[StockClass], stored: list[str], touched: set[str], rows: dict[str, int]
) -> Layout:
    """Takes the first class that has most of the `touched` weights. `rows` are their heights in training."""
    skeletons, failure = {}, "none of its classes is in transformers"
    for stock in candidates:
        try:
            skeletons[stock] = Skeleton(read_config(folder, stock), stock)
        except (InputError, ValueError, AttributeError, TypeError) as error:  # the base's type has no such class
            failure = summary_of(error, 200)
            continue
        if touched <= skeletons[stock].shapes.keys():
            break
    if not skeletons:
        raise InputError(
            f"transformers cannot build the base model: {failure}. Upgrade transformers or, if the base comes with "
            "its own code and you trust it, pass --trust-remote-code."
        )
    stock = max(skeletons, key=lambda candidate: len(touched & skeletons[candidate].shapes.keys()))
    skeleton = skeletons[stock]
    adapter_names = {}
    for name in touched - skeleton.shapes.keys():
        if (renamed := skeleton.name_on_load(name)[0]) in skeleton.shapes:
            adapter_names[name] = renamed

    if changes := _size_changes(skeleton, {adapter_names.get(name, name): height for name, height in rows.items()}):
        skeleton = Skeleton(read_config(folder, stock, changes), stock)
    model, loaded = skeleton.model, {disk_name: skeleton.name_on_load(disk_name) for disk_name in stored}
    class_name = type(model).__name__
    is_stock = getattr(transformers, class_name, None) is type(model)
    return Layout(
        StockClass(class_name) if is_stock else stock,
        class_name,
        skeleton.shapes,
        {name: disk for disk, (name, converted) in loaded.items() if not converted and name in skeleton.shapes},
        frozenset(name for name, module in model.named_modules() if type(module).__name__ == "Conv1D"),
        changes,
        adapter_names,
        skeleton.ties(),
        frozenset(skeleton.optional()),
        frozenset(skeleton.split_products(stored)),
        tuple(disk for disk, (name, _) in loaded.items() if name not in skeleton.shapes),
        skeleton.head(),
        _tied_head_scale(model),
    )


def _size_changes(skeleton: Skeleton, rows: dict[str, int]) -> dict[str, int]:
    config, changes = skeleton.model.config, {}
    for name, height in sorted(rows.items()):
        built = skeleton.shapes.get(name)
        if built and built[0] != height and not any(part.isdigit() for part in name.split(".")):
            if built[0] == getattr(config.get_text_config(), "vocab_size", None):
                changes["vocab_size"] = height
            elif (spare := built[0] - config.num_labels) in (0, 1):  # detectors add a class for "no object"
                changes["num_labels"] = height - spare
    return changes


def _tied_head_scale(model: Any) -> float | None:
    if getattr(model.config, "scale_decoder_outputs", False):  # T5 and its relatives
        return 1 / math.sqrt(model.config.d_model)
    return None if "tie_word_embeddings" in inspect.getsource(inspect.unwrap(type(model).forward)) else 1.0
