"""LoRA on fused experts: peft adapts one tensor with a matrix for each expert, and the files may keep them apart."""

from dataclasses import dataclass, replace

import numpy as np

from hubtool.common.cores import cached_for_threads
from hubtool.common.errors import InputError, first_few
from hubtool.models.layout import Layout
from hubtool.routes.adapter.merging.arithmetic import fits, merged
from hubtool.routes.adapter.merging.merge import WRONG_BASE
from hubtool.routes.adapter.merging.methods import METHODS, Update
from hubtool.routes.adapter.saved.config import AdapterConfig
from hubtool.routes.adapter.saved.keys import AdapterTensors
from hubtool.tensors import ops
from hubtool.tensors.dtypes import FLOAT32
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Tensors, from_array


def trained_names(adapter: AdapterTensors, config: AdapterConfig) -> set[str]:
    """Returns the weights that the adapter changes. For a bare parameter, peft's keys name only its module."""
    leaves = {target.rpartition(".")[2] for target in config.target_parameters or ()}
    names = adapter.weight_names()
    for module in adapter.parts:
        holder = module.replace(".base_layer", "")
        parameters = set(filter(config.targets_parameter, (f"{holder}.{leaf}" for leaf in leaves)))
        if parameters and not config.targets(module):
            names = (names - {f"{module}.weight"}) | parameters
    return names


def split_off(
    adapter: AdapterTensors, config: AdapterConfig, layout: Layout
) -> tuple[AdapterTensors, dict[str, Tensors]]:
    """Returns the adapter without its bare parameters, and the factors of each of those parameters."""
    by_holder: dict[str, list[str]] = {}
    for name in filter(config.targets_parameter, layout.shapes):
        by_holder.setdefault(name.rpartition(".")[0], []).append(name)
    parts, factors = dict(adapter.parts), dict[str, Tensors]()
    for holder, names in by_holder.items():
        # peft wraps the holder once for each parameter, so the first one's wrapper is the innermost.
        wrappers = [holder + ".base_layer" * depth for depth in reversed(range(len(names)))]
        if absent := [wrapper for wrapper in wrappers if wrapper not in parts]:
            raise InputError(
                f"The adapter is partial: it lacks the factors of {first_few(absent)}. Save the whole adapter again."
            )
        factors |= {name: parts.pop(wrapper) for name, wrapper in zip(names, wrappers, strict=True)}
    return replace(adapter, parts=parts), factors


def merge_experts(
    name: str, parts: Tensors, config: AdapterConfig, layout: Layout, base: Tensors
) -> dict[str, LazyTensor]:
    """Returns the merged experts of one parameter, by their names in the base's files."""
    (count, height, width), stored = layout.shapes[name], layout.experts[name]
    down, up = parts.get("lora_A"), parts.get("lora_B")
    by_input = name.rpartition(".")[0] in layout.conv1d
    if not down or not up or (up.rows, down.width) != ((width, height) if by_input else (height, width)):
        raise InputError(f"The adapter's factors do not fit {name}, which is {[count, height, width]}. {WRONG_BASE}")
    rank = down.rows // count
    updates = [
        METHODS[config.peft_type].update(
            name,
            {
                "lora_A": ops.slice_rows(down, expert * rank, (expert + 1) * rank),
                "lora_B": LazyTensor((up.rows, rank), up.dtype, _ColumnsOf(up, expert, count), up.sources),
            },
            config,
        )
        for expert in range(count)
    ]
    first_name = stored.names[0][0]
    if len((stack := base[first_name]).shape) == 3:
        origin = _EachExpert(stack, tuple(updates), by_input != stored.is_transposed)
        return {first_name: LazyTensor(stack.shape, FLOAT32, origin, stack.sources | up.sources | down.sources)}
    tensors = {}
    for update, names in zip(updates, stored.names, strict=True):
        start = 0
        for disk_name in names:
            weight = base[disk_name]
            own_rows = replace(update, up=ops.slice_rows(update.up, start, start + weight.rows))
            start += weight.rows
            if by_input or not fits(weight, own_rows, transposed=False):
                raise InputError(f"The adapter's factors do not fit {disk_name}. {WRONG_BASE}")
            tensors[disk_name] = merged(weight, own_rows, transposed=False)
    return tensors


@dataclass(frozen=True)
class _ColumnsOf(Rows):
    """One expert's columns of `up`, in which peft interleaves the experts."""

    up: LazyTensor
    expert: int
    count: int

    def read(self, start: int, stop: int) -> Array:
        return _by_expert((self.up, self.count))[self.expert, start:stop]


@cached_for_threads(per_file=2)
def _by_expert(up_and_count: tuple[LazyTensor, int]) -> Array:
    up, count = up_and_count
    return np.ascontiguousarray(up.whole().reshape(up.rows, -1, count).transpose(2, 0, 1))


@dataclass(frozen=True, eq=False)
class _EachExpert(Rows):
    stack: LazyTensor
    updates: tuple[Update, ...]
    transposed: bool

    def read(self, start: int, stop: int) -> Array:
        result = np.empty((stop - start, *self.stack.shape[1:]), FLOAT32)
        for expert in range(start, stop):
            weight = from_array(self.stack.read_rows(expert, expert + 1).reshape(self.stack.shape[1:]))
            matrix = merged(weight, self.updates[expert], transposed=self.transposed)
            for span, block in zip(matrix.spans(), matrix.blocks(), strict=True):
                result[expert - start, slice(*span)] = block
        return result.reshape(stop - start, -1)
