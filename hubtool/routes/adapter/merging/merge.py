"""Works out every tensor of the merged model, as lazy tensors over the base's and the adapter's files."""

from dataclasses import dataclass, field, replace

import numpy as np

from hubtool.common.errors import InputError, first_few
from hubtool.models.layout import Layout
from hubtool.routes.adapter.merging.arithmetic import fits, merged
from hubtool.routes.adapter.merging.methods import Update
from hubtool.routes.adapter.saved.config import KEEP_AS_ADAPTER, AdapterConfig
from hubtool.routes.adapter.saved.keys import AdapterTensors
from hubtool.tensors import ops
from hubtool.tensors.lazy import LazyTensor, Tensors, from_array
from hubtool.tensors.ops import same_values
from hubtool.verification.stored import counterparts

WRONG_BASE = "It was trained on another model: name that one with --base."


@dataclass
class Merge:
    """The tensors that differ from the base's files or are not in them, by the model's names."""

    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    untied: bool = False


class Merger:
    def __init__(
        self, config: AdapterConfig, adapter: AdapterTensors, updates: dict[str, Update], layout: Layout, base: Tensors
    ) -> None:
        self.config, self.adapter, self.updates, self.layout = config, adapter, updates, layout
        self.base = {name: base[disk_name] for name, disk_name in layout.on_disk.items()}
        self.token_rows = {f"{module}.weight": self._token_rows(module) for module in adapter.tokens}

    def run(self) -> Merge:
        layout, result = self.layout, Merge()
        self._refuse_unknown_weights()
        touched = self.adapter.weight_names() | {f"{module}.bias" for module, u in self.updates.items() if u.bias}
        resized = {name for name, tensor in self.base.items() if tensor.shape != layout.shapes[name]}
        tied = {name for group in layout.ties for name in group}
        groups = [*layout.ties, *([name] for name in layout.shapes if name not in tied)]
        self._refuse_unsaved([group for group in groups if not set(group) & (layout.fused | layout.optional)])
        changed: dict[str, LazyTensor] = {}
        for group in groups:
            if set(group) & (touched | resized):
                for members in self._really_tied(group):
                    values = {name: self._value(name, members) for name in members}
                    changed |= values
                    first = values[members[0]]
                    result.untied |= not all(value is first or same_values(value, first) for value in values.values())
                    kept = [name for name in members if name in self.base] or members[:1]
                    result.tensors |= {name: values[name] for name in kept}
        if result.untied:
            self._untie(result, changed)
        return result

    def is_untrained(self) -> bool:
        """Whether the adapter changes nothing. A new head does not count, because it starts out random."""
        replaced = (self.adapter.saved | self.adapter.in_place).items()
        originals = {name: self._stored(self._group_of(name)) for name in (*self.token_rows, *dict(replaced))}
        rewritten = [
            (name, ops.with_rows(originals[name] or rows, ids, rows)) for name, (ids, rows) in self.token_rows.items()
        ]
        return all(update.is_zero() for update in self.updates.values()) and all(
            same_values(original, tensor)
            for name, tensor in (*replaced, *rewritten)
            if (original := originals[name]) and original.shape == tensor.shape
        )

    def _group_of(self, name: str) -> list[str]:
        return [name, *next((group for group in self.layout.ties if name in group), [])]

    def _stored(self, names: list[str]) -> LazyTensor | None:
        return next((self.base[name] for name in names if name in self.base), None)

    def _really_tied(self, group: list[str]) -> list[list[str]]:
        """Splits off weights stored with other values, such as flan-t5's head, which transformers leaves untied."""
        first = self._stored(group)
        others = [name for name in group if name in self.base and self.base[name] is not first]
        apart = [name for name in others if first and not same_values(self.base[name], first)]
        return [[name for name in group if name not in apart], *([name] for name in apart)]

    def _value(self, name: str, members: list[str]) -> LazyTensor:
        """Returns a weight's merged value: any replacement first, then trained rows, then the low-rank update."""
        owners = (name, *members) if self.config.ensure_weight_tying else (name,)
        saved = [self.adapter.saved[owner] for owner in owners if owner in self.adapter.saved]
        tensor = saved[0] if saved else self._original(name, members)
        if tensor.shape != self.layout.shapes[name]:
            raise self._misfit(name, f"is {list(tensor.shape)}")
        if not saved and (rows := next((self.token_rows[n] for n in (name, *members) if n in self.token_rows), None)):
            tensor = ops.with_rows(tensor, *rows)
        module, _, leaf = name.rpartition(".")
        update = self.updates.get(module)
        if update and leaf == "weight":
            transposed = update.is_embedding or module in self.layout.conv1d
            if not fits(tensor, update, transposed=transposed):
                raise self._misfit(name, f"has the factors {list(update.up.shape)} and {list(update.down.shape)}")
            return merged(tensor, update, transposed=transposed)
        if update and update.bias and leaf == "bias" and update.bias.shape == tensor.shape:
            return ops.add_scaled(tensor, update.bias, update.scale)
        return tensor

    def _original(self, name: str, members: list[str]) -> LazyTensor:
        if in_place := [self.adapter.in_place[n] for n in (name, *members) if n in self.adapter.in_place]:
            return in_place[0]
        stored, shape = self._stored(members), self.layout.shapes[name]
        if stored and stored.shape == shape:
            return stored
        if stored and "vocab_size" in self.layout.size_changes:
            if stored.shape[1:] == shape[1:] and stored.rows > shape[0]:
                return ops.slice_rows(stored, 0, shape[0])
            if stored.rows == 1 and not stored.whole().any():  # a row of zero biases, which grows with zeros
                return replace(from_array(np.zeros(shape, stored.dtype)), sources=stored.sources)
            raise InputError(
                f"The vocabulary grew to {self.layout.size_changes['vocab_size']}, but the new rows of {name} are "
                "in neither the adapter nor the base. Save the adapter with save_embedding_layers=True, or save the "
                "resized base and pass it with --base."
            )
        raise unsaved_weights([name], self.layout.class_name)

    def _untie(self, result: Merge, changed: dict[str, LazyTensor]) -> None:
        """Gives every tied weight its own copy, because the config has one flag for all ties."""
        for name in (name for group in self.layout.ties for name in group):
            if tensor := changed.get(name) or self._stored(self._group_of(name)):
                result.tensors[name] = tensor

    def _token_rows(self, module: str) -> tuple[list[int], LazyTensor]:
        indices, rows = self.config.trainable_token_indices, self.adapter.tokens[module]
        if isinstance(indices, dict):
            owners = [name.removesuffix(".weight") for name in self._group_of(f"{module}.weight")]
            indices = next((ids for owner in owners for key, ids in indices.items() if owner.endswith(key)), None)
        shape = self.layout.shapes.get(f"{module}.weight", rows.shape)
        if not indices or rows.shape != (len(indices), *shape[1:]) or min(indices) < 0:
            raise InputError(
                f"The trained rows of {module} do not fit trainable_token_indices or the base. {WRONG_BASE}"
            )
        if max(indices) >= shape[0]:
            raise InputError(
                f"The adapter trains token {max(indices)}, but {module} has {shape[0]} rows, and the resized "
                "embedding is in neither folder. Save the resized base and pass it with --base."
            )
        return indices, rows

    def _refuse_unknown_weights(self) -> None:
        if unknown := sorted(self.adapter.weight_names() - self.layout.shapes.keys()):
            raise InputError(
                f"The adapter changes {first_few(unknown)}, which {self.layout.class_name} lacks. {WRONG_BASE}"
            )
        with_bias = [module for module, update in self.updates.items() if update.bias]
        if slotless := [module for module in with_bias if f"{module}.bias" not in self.layout.shapes]:
            raise InputError(
                f"lora_bias trained a bias for {first_few(slotless, 2)}, but the base's layer has none to add it to. "
                f"{KEEP_AS_ADAPTER}"
            )

    def _refuse_unsaved(self, groups: list[list[str]]) -> None:
        supplied = {*self.base, *self.adapter.saved, *self.adapter.in_place}
        if unsaved := [group[0] for group in groups if not supplied & set(group)]:
            raise unsaved_weights(unsaved, self.layout.class_name)

    def _misfit(self, name: str, what: str) -> InputError:
        return InputError(
            f"In the adapter {name} {what}, but the base has {list(self.layout.shapes[name])}. {WRONG_BASE}"
        )


def unsaved_weights(names: list[str], class_name: str) -> InputError:
    return InputError(
        f"{class_name} needs {first_few(names)}, which is in neither the adapter nor the base: it was random in "
        "training. Train with it in modules_to_save, or save the base as it was trained on and pass that with --base."
    )


def in_the_base_files_names(
    merged: Tensors, layout: Layout, base: Tensors, *, is_new_class: bool
) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Returns the release's tensors, and each model name's stored name, which is the base's where possible."""
    stored_name = {name: name for name in merged} | layout.on_disk
    if not layout.is_text_part and (is_new_class or merged.keys() - layout.on_disk.keys()):
        # New tensors have the model's names, and older loaders cannot mix those with names that lack its prefix.
        pairs = counterparts(layout.on_disk.values(), layout.on_disk)
        stored_name |= {name: name for name, disk_name in layout.on_disk.items() if pairs.get(disk_name) == name}
    moved = {disk_name: stored_name[name] for name, disk_name in layout.on_disk.items()}
    dropped = layout.unused_on_disk if is_new_class else ()
    tensors = {moved.get(name, name): tensor for name, tensor in base.items() if name not in dropped}
    return tensors | {stored_name[name]: tensor for name, tensor in merged.items()}, stored_name


def skipped_in_merge(tensors: Tensors, layout: Layout, adapter: AdapterTensors) -> dict[str, str]:
    tied = {name for group in layout.ties for name in group}
    replaced = adapter.saved.keys() | adapter.in_place.keys()
    of_tied = []
    for name in tied:
        module = name.removesuffix(".weight")
        of_tied += [adapter.saved.get(name), adapter.in_place.get(name), adapter.tokens.get(module)]
        of_tied += adapter.parts.get(module, {}).values()
    rules = {
        "not a part of the adapter's class": layout.unused_on_disk,
        "replaced by the adapter": [disk for name, disk in layout.on_disk.items() if name in replaced],
        "the same as a tied tensor": [
            *(layout.on_disk[name] for name in tied & layout.on_disk.keys()),
            *(key for tensor in of_tied if tensor for key in tensor.sources),
        ],
        "peft's second copy of a saved module": [
            key for name in adapter.saved.keys() & adapter.in_place.keys() for key in adapter.in_place[name].sources
        ],
    }
    used = {source for tensor in tensors.values() for source in tensor.sources}
    return {name: rule for rule, names in reversed(rules.items()) for name in names if name not in used}
