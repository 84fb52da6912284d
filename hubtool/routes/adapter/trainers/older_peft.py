"""Versions of peft whose tensors today's peft would read differently."""

import re
from pathlib import Path

import numpy as np

from hubtool.common.errors import InputError
from hubtool.routes.adapter.saved.run import Run, Values
from hubtool.routes.adapter.trainers.base import Adapter, Base, Trainer
from hubtool.tensors import ops
from hubtool.tensors.lazy import LazyTensor, from_array

_FIRST_WITH_TODAYS_AXES = (0, 19)


def peft_version(config: Values) -> tuple[int, int] | None:
    """Returns the version that saved a config, or None for those before 0.18, which did not say."""
    found = re.match(r"(\d+)\.(\d+)", str(config.get("peft_version")))
    return (int(found[1]), int(found[2])) if found else None


class OlderPeft(Trainer):
    def applies_to(self, run: Run) -> bool:
        return bool(run.adapter_config.get("enable_lora") or run.adapter_config.get("target_parameters"))

    def config(self, values: Values, path: Path) -> Values:
        return {key: value for key, value in values.items() if key != "enable_lora" or not value}

    def adapter(self, adapter: Adapter, run: Run, base: Base) -> Adapter:
        if enabled := run.adapter_config.get("enable_lora"):
            return _on_whole_layers(adapter, enabled)
        return _with_todays_axes(adapter, base)


def _on_whole_layers(adapter: Adapter, enabled: object) -> Adapter:
    """peft 0.2 gave some equal parts of a fused layer a LoRA each. Together they are one LoRA of a higher rank."""
    if not isinstance(enabled, list) or not any(enabled):
        raise InputError("enable_lora must list which parts of a layer were adapted. Use the config that peft saved.")
    count = sum(map(bool, enabled))
    spread = {key: _spread(key, up, enabled) for key, up in adapter.tensors.items() if key.endswith("lora_B.weight")}
    sizes = {key: count * adapter.config.get(key, 8) for key in ("r", "lora_alpha")}
    return adapter.with_tensors({**adapter.tensors, **spread}, **sizes)


def _spread(key: str, up: LazyTensor, enabled: list[object]) -> LazyTensor:
    """Returns lora_B with each part's block in that part's rows and its own columns, and zeros elsewhere."""
    parts = [index for index, is_enabled in enumerate(enabled) if is_enabled]
    if len(up.shape) != 3 or up.rows % len(parts):
        raise InputError(f"{key} does not fit enable_lora. Use the config that was saved with these weights.")
    blocks = up.whole().reshape(len(parts), -1, up.width)
    spread = np.zeros((len(enabled), blocks.shape[1], len(parts), up.width), up.dtype)
    for column, part in enumerate(parts):
        spread[part, :, column] = blocks[column]
    return from_array(spread.reshape(-1, len(parts) * up.width))


def _with_todays_axes(adapter: Adapter, base: Base) -> Adapter:
    """Until 0.19, peft took every expert's matrix as [in, out]. Where it is [out, in], the factors swap roles."""
    is_old = (peft_version(adapter.config) or (0, 0)) < _FIRST_WITH_TODAYS_AXES
    swapped = {}
    for experts in base.experts():
        down, up = adapter.tensors[experts.down_key], adapter.tensors[experts.up_key]
        (count, height, width), ranks = experts.shape, down.rows
        fits_old_axes = (down.shape, up.shape) == ((ranks, height), (width, ranks)) and ranks % count == 0
        if fits_old_axes and not experts.keeps_inputs_first and (is_old or height != width):
            rank = ranks // count
            swapped[experts.down_key] = ops.rearranged(up, (width, rank, count), (2, 1, 0), (ranks, width))
            swapped[experts.up_key] = ops.rearranged(down, (count, rank, height), (2, 1, 0), (height, ranks))
    if not swapped:
        return adapter
    version = "{}.{}.0".format(*_FIRST_WITH_TODAYS_AXES) if is_old else adapter.config["peft_version"]
    return adapter.with_tensors({**adapter.tensors, **swapped}, peft_version=version)
