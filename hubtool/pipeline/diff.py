"""`diff`: what differs between two checkpoints, and by how much."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hubtool.common.progress import step
from hubtool.common.text import natural_order
from hubtool.pipeline.inspect import open_checkpoint, type_name
from hubtool.pipeline.job import workspace
from hubtool.pipeline.options import Options
from hubtool.tensors.lazy import LazyTensor, Tensors
from hubtool.tensors.ops import distance


@dataclass(frozen=True)
class TensorChange:
    name: str
    before: str
    """The tensor's type and shape, such as `float32[4, 8]`."""
    after: str
    max_abs: float | None
    """The largest absolute difference. None if the shapes differ, or only one side has a NaN or infinity."""
    relative: float | None


@dataclass(frozen=True)
class ConfigChange:
    file: str
    key: str | None
    """The dotted key. None if one side lacks the file; `before` and `after` then say whether each has it."""
    before: Any
    after: Any


@dataclass(frozen=True)
class Differences:
    identical: bool
    added: list[str]
    removed: list[str]
    changed: list[TensorChange]
    """The changed tensors, with the largest absolute change first."""
    configs: list[ConfigChange]
    unchanged: int
    """The number of tensors that are the same on both sides."""


def diff(first: str | Path, second: str | Path, *, offline: bool = False) -> Differences:
    """Compares two checkpoints of any kind that `inspect` reads. Differences are returned, not raised."""
    with workspace(Options(offline=offline)) as fetcher:
        before, after = open_checkpoint(first, fetcher, "first"), open_checkpoint(second, fetcher, "second")
        with_labels = max(len(before.models), len(after.models)) > 1
        old_tensors, new_tensors = (side.tensors(with_labels=with_labels) for side in (before, after))
        added, removed, changed = tensor_differences(old_tensors, new_tensors)
    old, new = (side.configs(with_labels=with_labels) for side in (before, after))
    configs: list[ConfigChange] = []
    if old and new:  # a lone file of weights has none to compare
        for file in sorted(old.keys() | new.keys()):
            if file in old and file in new:
                configs += _config_changes(file, "", old[file], new[file])
            else:
                configs.append(ConfigChange(file, None, file in old, file in new))
    unchanged = len(old_tensors) - len(removed) - len(changed)
    return Differences(not (added or removed or changed or configs), added, removed, changed, configs, unchanged)


def tensor_differences(before: Tensors, after: Tensors) -> tuple[list[str], list[str], list[TensorChange]]:
    """Returns the added, the removed and the changed tensors."""
    shared, changed = sorted(before.keys() & after.keys(), key=natural_order), []
    with step("Comparing tensors", sum(before[name].nbytes for name in shared)) as advance:
        for name in shared:
            old, new = before[name], after[name]
            gap = distance(old, new) if old.shape == new.shape else None
            if gap is None or not math.isfinite(gap.largest):
                changed.append(TensorChange(name, _signature(old), _signature(new), None, None))
            elif gap.largest or type_name(old) != type_name(new):
                changed.append(TensorChange(name, _signature(old), _signature(new), gap.largest, gap.relative))
            advance(old.nbytes)
    changed.sort(key=lambda change: -math.inf if change.max_abs is None else -change.max_abs)
    added, removed = after.keys() - before.keys(), before.keys() - after.keys()
    return sorted(added, key=natural_order), sorted(removed, key=natural_order), changed


def _signature(tensor: LazyTensor) -> str:
    return f"{type_name(tensor)}{list(tensor.shape)}"


def _config_changes(file: str, prefix: str, before: dict[str, Any], after: dict[str, Any]) -> Iterator[ConfigChange]:
    for key in sorted(before.keys() | after.keys()):
        old, new = before.get(key), after.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _config_changes(file, f"{prefix}{key}.", old, new)
        elif old != new:
            yield ConfigChange(file, prefix + key, old, new)
