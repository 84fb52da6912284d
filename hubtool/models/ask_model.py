"""In a worker: the layout according to a transformers model on the meta device."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hubtool.models.layout import Layout
from hubtool.models.skeleton import Skeleton
from hubtool.models.stock import StockClass, read_config, with_sizes
from hubtool.runtime.errors import InputError, summary_of
from hubtool.runtime.frameworks import transformers


@dataclass(frozen=True, kw_only=True)
class Question:
    folder: Path
    """Holds a config.json of the right type, and any code."""
    config: dict[str, Any]
    candidates: list[StockClass]
    last_resorts: tuple[StockClass, ...] = ()
    """Tried only if no candidate has all the trained weights, under any name."""
    stored: list[str]
    """The names in the model's files."""
    trained: set[str]
    """The weights that training changed, by the names that it knew them by."""
    heights: dict[str, int] = field(default_factory=dict)
    """How many rows some of those had in training."""


def layout_from_model(question: Question) -> Layout:
    """Takes the first class that has most of the trained weights, best of all under their very names."""
    found: dict[StockClass, tuple[Skeleton, dict[str, str]]] = {}
    failure = "none of its classes is in transformers"
    for stock in dict.fromkeys((*question.candidates, *question.last_resorts)):
        if stock not in question.candidates and any(len(names) == len(question.trained) for _, names in found.values()):
            break
        try:
            skeleton = Skeleton(read_config(question.folder, stock, question.config), stock)
        except (InputError, ValueError, AttributeError, TypeError) as error:  # this type has no such class
            failure = summary_of(error, 200)
            continue
        names = {name: name if name in skeleton.shapes else skeleton.name_on_load(name)[0] for name in question.trained}
        found[stock] = skeleton, {name: current for name, current in names.items() if current in skeleton.shapes}
        if question.trained <= skeleton.shapes.keys():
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
    skeleton, current = found[stock]
    config = read_config(question.folder, stock, question.config)
    if sizes := _size_changes(skeleton, {current.get(name, name): rows for name, rows in question.heights.items()}):
        skeleton = Skeleton(with_sizes(config, sizes), stock)
    model, loaded = skeleton.model, {disk_name: skeleton.name_on_load(disk_name) for disk_name in question.stored}
    class_name = type(model).__name__
    return Layout(
        stock=StockClass(class_name) if getattr(transformers, class_name, None) is type(model) else stock,
        class_name=class_name,
        shapes=skeleton.shapes,
        on_disk={name: disk for disk, (name, converted) in loaded.items() if not converted and name in skeleton.shapes},
        conv1d=frozenset(name for name, module in model.named_modules() if _keeps_inputs_first(module)),
        size_changes=sizes,
        renamed={old: new for old, new in current.items() if old != new},
        ties=skeleton.ties(),
        optional=frozenset(skeleton.optional()),
        fused=frozenset(skeleton.split_products(question.stored)),
        experts=skeleton.stored_experts(question.stored),
        unused_on_disk=tuple(disk for disk, (name, _) in loaded.items() if name not in skeleton.shapes),
        head=skeleton.head(),
        is_text_part=type(model.config) is not type(config) and hasattr(config, "text_config"),
    )


def _keeps_inputs_first(module: Any) -> bool:
    return type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", False) is True


def _size_changes(skeleton: Skeleton, heights: dict[str, int]) -> dict[str, int]:
    config, changes = skeleton.model.config, {}
    for name, height in sorted(heights.items()):
        built = skeleton.shapes.get(name)
        if built and built[0] != height and not any(part.isdigit() for part in name.split(".")):
            if built[0] == getattr(config.get_text_config(decoder=True), "vocab_size", None):
                changes["vocab_size"] = height
            elif (spare := built[0] - config.num_labels) in (0, 1):  # detectors add a class for "no object"
                changes["num_labels"] = height - spare
    return changes
