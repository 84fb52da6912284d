"""In a worker: a transformers model on the meta device, which knows names, shapes and ties but holds no weights.

This is the one module that uses the private API of transformers.
"""

import copy
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from hubtool.common.errors import CheckFailed, first_few
from hubtool.common.files import read_json
from hubtool.common.frameworks import torch
from hubtool.common.text import natural_order
from hubtool.models.layout import StoredExperts
from hubtool.models.stock import StockClass, config_for, read_config
from hubtool.tensors.lazy import Shape


class MetaModel:
    def __init__(self, config: Any, stock: StockClass) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        model_class = stock.resolve()
        with torch.device("meta"):
            if stock.is_auto:
                self.model = model_class.from_config(copy.deepcopy(config), **stock.trust)
            else:
                self.model = model_class(config_for(model_class, config))
        self._state = self.model.state_dict(keep_vars=True)
        self._transforms = get_model_conversion_mapping(self.model)
        self.shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in self._state.items()}

    def name_on_load(self, disk_name: str) -> tuple[str, bool]:
        """Returns the model's name for a stored tensor, and whether loading fuses or splits it."""
        name, converter = self._renamed(disk_name)
        if name not in self._state and disk_name in self._state:
            return disk_name, False
        return name, converter is not None

    def _renamed(self, disk_name: str) -> tuple[str, str | None]:
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        renamings = [step for step in self._transforms if isinstance(step, WeightRenaming)]
        converters = [step for step in self._transforms if isinstance(step, WeightConverter)]
        name, pattern = rename_source_key(disk_name, renamings, converters, self.model.base_model_prefix, self._state)
        return name, pattern

    def split_products(self, disk_names: Iterable[str]) -> set[str]:
        """Returns every tensor that loading makes by fusing or splitting stored ones."""
        products = set()
        for first in {name for name, converted in map(self.name_on_load, disk_names) if converted}:
            products.add(first)
            for step in self._transforms:
                targets = step.target_patterns
                if len(targets) > 1 and targets[0] in first:
                    products |= {first.replace(targets[0], target) for target in targets}
        return products

    def stored_experts(self, disk_names: Iterable[str]) -> dict[str, StoredExperts]:
        """Returns how each 3-D tensor is stored, if loading copies it, transposes it or stacks it from matrices."""
        feeding: dict[str, list[str]] = {}
        for disk_name in sorted(disk_names, key=natural_order):
            if len(self.shapes.get(name := self.name_on_load(disk_name)[0], ())) == 3:
                feeding.setdefault(name, []).append(disk_name)
        found = {}
        for name, stored in feeding.items():
            by_pattern = {disk_name: self._renamed(disk_name)[1] for disk_name in stored}
            steps = [step for step in self._transforms if by_pattern[stored[0]] in step.source_patterns]
            recipe = [(type(op).__name__, getattr(op, "dim", None)) for step in steps[:1] for op in step.operations]
            if len(stored) == 1 and recipe in ([], [("Transpose", None)]):
                found[name] = StoredExperts([stored], is_transposed=bool(recipe))
            elif recipe in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
                parts = [[disk for disk in stored if by_pattern[disk] == each] for each in steps[0].source_patterns]
                if all(len(part) == self.shapes[name][0] for part in parts):
                    found[name] = StoredExperts([list(names) for names in zip(*parts, strict=True)])
        return found

    def ties(self) -> list[list[str]]:
        """Returns the groups of names that are one tensor in memory."""
        self.model.tie_weights()
        groups: dict[int, list[str]] = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            groups.setdefault(id(tensor), []).append(name)
        return [names for names in groups.values() if len(names) > 1]

    def quantizable_layers(self, skipped: list[str] | None) -> list[str]:
        """Returns the layers that transformers hands to bitsandbytes, given `llm_int8_skip_modules`."""
        from transformers.quantizers.base import HfQuantizer

        kept = HfQuantizer.get_modules_to_not_convert(self.model, skipped, list(self.model._keep_in_fp32_modules or ()))
        layers = [name for name, module in self.model.named_modules() if type(module) is torch.nn.Linear]
        return self.without_skipped(layers, kept)

    @staticmethod
    def without_skipped(names: list[str], skipped: list[str]) -> list[str]:
        """Returns the layers or weights that no pattern of `llm_int8_skip_modules` matches."""
        from transformers.quantizers.quantizers_utils import should_convert_module

        return [name for name in names if should_convert_module(name.removesuffix(".weight"), skipped)]

    def optional(self) -> set[str]:
        """Returns the tensors that the class can load without."""
        patterns = self.model._keys_to_ignore_on_load_missing or ()
        return {name for name in self.shapes if any(re.search(pattern, name) for pattern in patterns)}

    def ignores(self, disk_name: str) -> bool:
        """Whether the class is declared to ignore this stored tensor."""
        return any(re.search(pattern, disk_name) for pattern in self.model._keys_to_ignore_on_load_unexpected or ())

    def unfilled(self, stored: Collection[str], *, is_untied: bool) -> list[str]:
        """Returns the tensors that the class needs and the stored ones do not supply."""
        filled = {self.name_on_load(disk_name)[0] for disk_name in stored} | self.split_products(stored)
        # transformers 5 ties a missing T5 head silently, whatever the config says.
        kept_apart = {self.head()} if is_untied and not self._is_head_tied_by_a_part() else set()
        filled |= {name for group in self.ties() if filled & set(group) for name in group if name not in kept_apart}
        return sorted(self.shapes.keys() - filled - self.optional())

    def _is_head_tied_by_a_part(self) -> bool:
        """Whether the head is in a part, such as TrOCR's decoder, whose own config ties it."""
        head = self.head() or ""
        return any(
            name
            and head.startswith(f"{name}.")
            and getattr(getattr(part, "config", None), "tie_word_embeddings", False)
            and getattr(part.config, "scale_decoder_outputs", True)
            for name, part in self.model.named_modules()
        )

    def head(self) -> str | None:
        head = self.model.get_output_embeddings()
        return next((f"{name}.weight" for name, module in self.model.named_modules() if module is head), None)


def check_keys(folder: Path, stock: StockClass, stored: Mapping[str, Shape]) -> list[str]:
    """Raises unless `stored` fills the class. Returns the tensors that the class has no use for."""
    meta_model = MetaModel(read_config(folder, stock), stock)
    loaded = {disk_name: meta_model.name_on_load(disk_name) for disk_name in stored}
    is_untied = read_json(folder / "config.json").get("tie_word_embeddings") is False
    missing = meta_model.unfilled(stored, is_untied=is_untied)
    if missing := [name for name in missing if not name.startswith(stock.may_lack)]:
        raise CheckFailed(f"{stock.name} needs {first_few(missing)}, which the weights lack.")
    if misshapen := [
        f"{disk_name} is {list(stored[disk_name])}, not {list(meta_model.shapes[name])}"
        for disk_name, (name, converted) in loaded.items()
        if not converted and meta_model.shapes.get(name, stored[disk_name]) != stored[disk_name]
    ]:
        raise CheckFailed(f"The weights do not fit {stock.name} with this config: {first_few(misshapen)}.")
    return [disk_name for disk_name, (name, _) in loaded.items() if name not in meta_model.shapes]
