"""In a worker: the layout according to a transformers model on the meta device."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError, summary_of
from hubtool.common.frameworks import transformers
from hubtool.models.layout import Layout
from hubtool.models.meta_model import MetaModel
from hubtool.models.stock import StockClass, read_config, with_sizes


@dataclass(frozen=True, kw_only=True)
class LayoutQuery:
    folder: Path
    """A folder with a config.json of the right model type, and any code."""
    config: dict[str, Any]
    candidates: list[StockClass]
    last_resorts: tuple[StockClass, ...] = ()
    """Classes to try only if no candidate has all the trained weights, under any name."""
    stored: list[str]
    """The names in the model's files."""
    trained: set[str]
    """The weights that training changed, by their names in training."""
    heights: dict[str, int] = field(default_factory=dict)
    """How many rows some of the trained weights had in training."""


def layout_from_model(question: LayoutQuery) -> Layout:
    """Returns the layout of the first class that has the most trained weights, preferring exact name matches."""
    found: dict[StockClass, tuple[MetaModel, dict[str, str]]] = {}
    failure = "none of its classes is in transformers"
    for stock in dict.fromkeys((*question.candidates, *question.last_resorts)):
        if stock not in question.candidates and any(len(names) == len(question.trained) for _, names in found.values()):
            break
        try:
            meta_model = MetaModel(read_config(question.folder, stock, question.config), stock)
        except (InputError, ValueError, AttributeError, TypeError) as error:  # this type has no such class
            failure = summary_of(error, 200)
            continue
        names = {
            name: name if name in meta_model.shapes else meta_model.name_on_load(name)[0] for name in question.trained
        }
        found[stock] = meta_model, {name: current for name, current in names.items() if current in meta_model.shapes}
        if question.trained <= meta_model.shapes.keys():
            break
    if not found:
        raise InputError(
            f"transformers cannot build the model: {failure}. Upgrade transformers or, if the model comes with "
            "its own code and you trust it, pass --trust-remote-code."
        )

    def fit(candidate: StockClass) -> tuple[int, int]:
        names = found[candidate][1]
        return len(names), sum(old == new for old, new in names.items())

    stock = max(found, key=fit)
    meta_model, current = found[stock]
    config = read_config(question.folder, stock, question.config)
    heights = {
        current.get(name, name): rows
        for name, rows in question.heights.items()
        if name in meta_model.shapes or not meta_model.name_on_load(name)[1]  # a part of a fused weight is shorter
    }
    if sizes := _size_changes(meta_model, heights):
        meta_model = MetaModel(with_sizes(config, sizes), stock)
    model, loaded = meta_model.model, {disk_name: meta_model.name_on_load(disk_name) for disk_name in question.stored}
    class_name = type(model).__name__
    return Layout(
        stock=StockClass(class_name) if getattr(transformers, class_name, None) is type(model) else stock,
        class_name=class_name,
        shapes=meta_model.shapes,
        on_disk={
            name: disk for disk, (name, converted) in loaded.items() if not converted and name in meta_model.shapes
        },
        conv1d=frozenset(name for name, module in model.named_modules() if _keeps_inputs_first(module)),
        size_changes=sizes,
        renamed={old: new for old, new in current.items() if old != new},
        ties=meta_model.ties(),
        optional=frozenset(meta_model.optional()),
        fused=frozenset(meta_model.split_products(question.stored)),
        experts=meta_model.stored_experts(question.stored),
        unused_on_disk=tuple(disk for disk, (name, _) in loaded.items() if name not in meta_model.shapes),
        head=meta_model.head(),
        is_text_part=type(model.config) is not type(config) and hasattr(config, "text_config"),
    )


def _keeps_inputs_first(module: Any) -> bool:
    return type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", False) is True


def _size_changes(meta_model: MetaModel, heights: dict[str, int]) -> dict[str, int]:
    config, changes = meta_model.model.config, {}
    for name, height in sorted(heights.items()):
        built = meta_model.shapes.get(name)
        if built and built[0] != height and not any(part.isdigit() for part in name.split(".")):
            if built[0] == getattr(config.get_text_config(decoder=True), "vocab_size", None):
                changes["vocab_size"] = height
            elif (spare := built[0] - config.num_labels) in (0, 1):  # detectors add a class for "no object"
                changes["num_labels"] = height - spare
    return changes
