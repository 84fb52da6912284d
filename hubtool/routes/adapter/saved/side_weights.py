"""Weights that a training script saved beside the adapter, such as a fully trained projector."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from hubtool.checkpoints.accounting import advice_to_ignore
from hubtool.common.errors import InputError
from hubtool.models.layout import Layout
from hubtool.routes.adapter.saved.keys import AdapterTensors, sort_tensors
from hubtool.tensors.lazy import LazyTensor, Tensors
from hubtool.tensors.ops import cast, same_values

# A name that says that the file is another state of the model, and not a further part of this one.
_ANOTHER_STATE = re.compile(
    r"(^|[^a-z])(ema|swa|best|last|old|backup|bak|init|initial|orig|original|epoch|step)([^a-z]|$)"
)
_REPEATED = "a copy, beside the adapter, of what it or the base holds"


@dataclass(frozen=True)
class SideWeights:
    trained: dict[str, LazyTensor] = field(default_factory=dict)
    """Tensors that replace the base's, by their names in training."""
    skipped: dict[str, str] = field(default_factory=dict)


def names_in(files: Mapping[str, Tensors]) -> set[str]:
    sorted_files = [sort_tensors(tensors, lambda module: False) for tensors in files.values()]
    return {name for found in sorted_files for name in (*found.in_place, *found.saved)}


def take_side_weights(
    files: Mapping[str, Tensors], adapter: AdapterTensors, layout: Layout, base: Tensors
) -> SideWeights:
    """Returns the trained tensors. Raises if one does not fit the model, or may be stale or already merged."""
    result = SideWeights()
    for file, tensors in files.items():
        found = sort_tensors(tensors, lambda module: False)
        for module, parts in found.parts.items():
            known = adapter.parts.get(module, {})
            if not all(part in known and _same(tensor, known[part]) for part, tensor in parts.items()):
                raise _refusal(file, f"holds another adapter's weights for {module}")
        for module, rows in found.tokens.items():
            if module not in adapter.tokens or not _same(rows, adapter.tokens[module]):
                raise _refusal(file, f"holds other trained tokens for {module}")
        for name, tensor in (found.in_place | found.saved).items():
            if _is_new(file, name, tensor, adapter, layout, base, result.trained):
                result.trained[name] = tensor
        used = {source for tensor in result.trained.values() for source in tensor.sources}
        result.skipped.update({key: _REPEATED for tensor in tensors.values() for key in tensor.sources - used})
    return result


def _is_new(
    file: str, name: str, tensor: LazyTensor, adapter: AdapterTensors, layout: Layout, base: Tensors, earlier: Tensors
) -> bool:
    current = layout.renamed.get(name, name)
    if layout.shapes.get(current) != tensor.shape:
        raise _refusal(file, f"holds {name}, which {layout.class_name} has no place for", can_be_kept=True)
    if known := (adapter.saved | adapter.in_place | dict(earlier)).get(name):
        if not _same(tensor, known):
            raise _refusal(file, f"holds another value for {name} than the adapter or the other files do")
        return False
    tied = next((group for group in layout.ties if current in group), [current])
    stored = next((base[layout.on_disk[each]] for each in (current, *tied) if each in layout.on_disk), None)
    if stored and _same(tensor, stored):
        return False
    is_under_the_adapter = any(".base_layer." in key for key in tensor.sources)
    if name.removesuffix(".weight") in adapter.parts and not is_under_the_adapter:
        raise _refusal(file, f"holds a changed {name}, which the adapter changes too, so it may be merged already")
    if _ANOTHER_STATE.search(file.lower()):
        raise _refusal(file, f"holds a changed {name}, but its name suggests another state of the model")
    return True


def _same(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors are equal in the narrower dtype, since training may have held either in fewer bits."""
    narrow, wide = sorted((first, second), key=lambda tensor: tensor.dtype.itemsize)
    return same_values(narrow, cast(wide, narrow.dtype, "A tensor"))


def _refusal(file: str, problem: str, *, can_be_kept: bool = False) -> InputError:
    loss = "A release without it would not be the whole of what was trained. " if can_be_kept else ""
    return InputError(
        f"{file}, beside the adapter, {problem}. {loss}To publish without that file: {advice_to_ignore([file])}"
    )
