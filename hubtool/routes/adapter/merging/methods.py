"""One rule for each method that is streamed. To add a method, add its rule to `METHODS`."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from hubtool.common.errors import InputError, first_few
from hubtool.routes.adapter.saved.config import AdapterConfig
from hubtool.tensors.lazy import Array, LazyTensor, Tensors


@dataclass(frozen=True)
class Update:
    """What a method does to one module: `W + scale * up @ down`, with `W` seen as [out, in]."""

    up: LazyTensor
    down: LazyTensor
    scale: float
    rank_weights: LazyTensor | None = None
    """A factor for each rank."""
    magnitude: LazyTensor | None = None
    """DoRA's norm for each output's weights, which they are scaled to after the update."""
    bias: LazyTensor | None = None
    """Added to the module's bias, times `scale`."""
    is_embedding: bool = False

    @property
    def rank(self) -> int:
        return self.down.rows

    def factors(self) -> tuple[Array, Array]:
        """Returns `up` as [out, rank] and `down` as [rank, in], in float64 and without the scale."""
        up = self.up.whole().astype(np.float64).reshape(self.up.rows, self.rank)
        down = self.down.whole().astype(np.float64).reshape(self.rank, self.down.width)
        if self.rank_weights:
            down *= self.rank_weights.whole().astype(np.float64).reshape(self.rank, 1)
        return up, down

    def is_zero(self) -> bool:
        """Whether the update is still zero. Every method starts with one factor at zero."""
        tensors = filter(None, (self.up, self.rank_weights, self.down))
        return any(not tensor.whole().any() for tensor in tensors) and not (self.bias and self.bias.whole().any())


def _lora(module: str, parts: Tensors, config: AdapterConfig) -> Update:
    is_embedding = any(part.startswith("lora_embedding") for part in parts)
    down, up = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A", "lora_B")
    expected = [down, up]
    if config.use_dora:
        expected.append("lora_magnitude_vector")
    if config.lora_bias:
        expected.append("lora_B.bias")
    _require_parts(module, parts, expected)
    rank = _by_pattern(config.rank_pattern, module, config.r)
    if parts[down].rows != rank or not rank:
        raise InputError(
            f"{module} has rank {parts[down].rows}, but adapter_config.json says {rank}, so its scale is unknown. "
            "Use the config that was saved with these weights."
        )
    alpha = _by_pattern(config.alpha_pattern, module, config.lora_alpha)
    scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
    magnitude, bias = parts.get("lora_magnitude_vector"), parts.get("lora_B.bias")
    return Update(parts[up], parts[down], scale, magnitude=magnitude, bias=bias, is_embedding=is_embedding)


def _lora_title(config: AdapterConfig) -> str:
    if config.use_dora:
        return "DoRA"
    return "rsLoRA" if config.use_rslora else "LoRA"


def _adalora(module: str, parts: Tensors, config: AdapterConfig) -> Update:
    """Returns AdaLoRA's update. Its scale uses `init_r` even after pruning, never `r`, rsLoRA or `alpha_pattern`."""
    _require_parts(module, parts, ["lora_A", "lora_B", "lora_E"])
    kept = config.rank_pattern.get(f"{module}.lora_E", config.rank_pattern.get(f"{module}.lora_E.default"))
    if parts["lora_A"].rows != config.init_r and (not isinstance(kept, list) or len(kept) != config.init_r):
        raise InputError(
            f"{module} has rank {parts['lora_A'].rows}, which init_r and rank_pattern in adapter_config.json do not "
            "explain, so its scale is unknown. Use the config that was saved with these weights."
        )
    return Update(parts["lora_B"], parts["lora_A"], config.lora_alpha / (config.init_r + 1e-5), parts["lora_E"])


@dataclass(frozen=True)
class Method:
    title: Callable[[AdapterConfig], str]
    update: Callable[[str, Tensors, AdapterConfig], Update]


METHODS = {
    "LORA": Method(_lora_title, _lora),
    "ADALORA": Method(lambda config: "AdaLoRA", _adalora),
}


def _by_pattern(patterns: Mapping[str, Any], module: str, default: Any) -> Any:
    """Returns the value of the first pattern, in the file's order, that matches the module."""
    return next((value for key, value in patterns.items() if _compiled(key).match(module)), default)


@cache  # `re` keeps only 512, and a config may have a pattern for every layer
def _compiled(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({key})$")


def _require_parts(module: str, parts: Tensors, expected: list[str]) -> None:
    if missing := [part for part in expected if part not in parts]:
        raise InputError(f"The adapter is partial: {module} lacks {first_few(missing)}. Save the whole adapter again.")
    if extra := [part for part in parts if part not in expected]:
        raise InputError(
            f"{module} has {first_few(extra)}, which adapter_config.json does not call for. "
            "Use the config that was saved with these weights."
        )
