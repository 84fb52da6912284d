"""In a worker: restates an adapter that was saved before transformers renamed its base's modules, so peft loads it."""

import re
from typing import Any

from hubtool.models.skeleton import Skeleton
from hubtool.models.stock import StockClass
from hubtool.routes.adapter.saved.keys import PEFT_PREFIX
from hubtool.runtime.frameworks import peft, torch

_KEY = re.compile(rf"{re.escape(PEFT_PREFIX)}(?P<module>.+?)(?P<rest>(\.base_layer)?\.(lora_.+|weight|bias))")


def in_current_names(
    state: dict[str, Any], config: dict[str, Any], model: Any, stock: StockClass
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The adapter's tensors, and the changes to its config."""
    modules = dict(model.named_modules())
    keys = {key: match for key in state if (match := _KEY.fullmatch(key))}
    if not (unknown := {match["module"] for match in keys.values()} - modules.keys()):
        return state, {}
    skeleton = Skeleton(model.config, stock)
    loaded = {old: skeleton.name_on_load(f"{old}.weight") for old in unknown}
    renamed = {old: name.removesuffix(".weight") for old, (name, fused) in loaded.items() if not fused}
    adapted = {match["module"] for match in keys.values() if ".lora_" in match["rest"]}
    if not adapted & unknown or not all(
        isinstance(modules.get(renamed.get(old, "")), torch.nn.Linear) for old in adapted & unknown
    ):
        return state, {}  # what became a fused expert or a router, peft converts by itself

    def by_module(patterns: dict[str, Any]) -> dict[str, Any]:
        chosen = {old: peft.utils.other.get_pattern_key(patterns, old) for old in adapted}
        return {renamed.get(old, old): patterns[key] for old, key in chosen.items() if key in patterns}

    def current(key: str) -> str:
        match = _KEY.fullmatch(key)
        return PEFT_PREFIX + renamed.get(match["module"], match["module"]) + match["rest"] if match else key

    ranks = config.get("rank_pattern") or {}
    kept = {current(PEFT_PREFIX + key).removeprefix(PEFT_PREFIX): mask for key, mask in ranks.items()}
    changes = dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")) | {
        "target_modules": sorted(renamed.get(old, old) for old in adapted),
        "rank_pattern": (kept or None) if config["peft_type"] == "ADALORA" else by_module(ranks),
        "alpha_pattern": by_module(config.get("alpha_pattern") or {}),
    }
    return {current(key): tensor for key, tensor in state.items()}, changes
