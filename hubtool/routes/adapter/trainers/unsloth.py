"""Unsloth, which patches transformers and peft, and then saves an adapter in peft's format."""

import re
from dataclasses import replace
from pathlib import Path

from hubtool.common.errors import InputError, first_few
from hubtool.release.checks import Assumption
from hubtool.routes.adapter.saved.keys import bare_key
from hubtool.routes.adapter.saved.run import Run, Values
from hubtool.routes.adapter.trainers.base import Adapter, Base, Trainer
from hubtool.routes.base import RECORD_OUTPUTS
from hubtool.tensors import ops
from hubtool.tensors.lazy import Tensors

_LAYOUT, _LAYOUT_BY_PARAMETER = "lora_B_layout", "unsloth_fused_expert_lora"
_AS_PEFT, _GROUPED = "rank_major", "grouped_by_expert"
_UNMARKED = Assumption(
    "Unsloth grouped the columns of lora_B by expert, as its versions that save no marker did by default",
    f'If training had UNSLOTH_MOE_LORA_MERGED=1, add "{_LAYOUT}": "{_AS_PEFT}" to the adapter\'s config. '
    + RECORD_OUTPUTS,
)
_ADAPTED = re.compile(r"(?P<module>.+)\.lora_A\.")
_OF_ITS_OWN_GPT_OSS = re.compile(r"\.experts\.(gate_up|down)_projs\.|\.router\.linear\.")


class Unsloth(Trainer):
    def applies_to(self, run: Run) -> bool:
        values = run.adapter_config
        is_marked = _auto_mapping(values).get("unsloth_fixed") or _markers(values)
        return bool(is_marked or values.get("revision") == "unsloth")

    def config(self, values: Values, path: Path) -> Values:
        kept = {key: value for key, value in values.items() if key not in (_LAYOUT, _LAYOUT_BY_PARAMETER)}
        return kept | {"revision": None} if values.get("revision") == "unsloth" else kept  # its mark, and no branch

    def adapter(self, adapter: Adapter, run: Run, base: Base) -> Adapter:
        if own := [key for key in adapter.tensors if _OF_ITS_OWN_GPT_OSS.search(key)]:
            raise InputError(
                f"The adapter changes {first_few(map(bare_key, own), 1)}, a layer that only Unsloth's own gpt-oss "
                "has. Merge it in Unsloth, with save_pretrained_merged, and publish the folder that it writes."
            )
        return _with_experts_interleaved(_targeting_inner_layers(adapter, base), run.adapter_config, base)

    def quantized_experts(self, run: Run, base_config: Values, base: Tensors) -> str | None:
        return "experts"


def _auto_mapping(values: Values) -> Values:
    return found if isinstance(found := values.get("auto_mapping"), dict) else {}


def _markers(values: Values) -> Values:
    """Returns the keys that say how lora_B is packed. peft drops unknown keys, so auto_mapping has a copy."""
    both = _auto_mapping(values) | values
    return {key: both[key] for key in (_LAYOUT, _LAYOUT_BY_PARAMETER) if both.get(key)}


def _stated_layout(markers: Values, parameter: str) -> object:
    details = markers.get(_LAYOUT_BY_PARAMETER)
    details = details if isinstance(details, dict) else {}
    listed = details.get("parameters")
    own = [
        entry.get(_LAYOUT)
        for name, entry in (listed.items() if isinstance(listed, dict) else ())
        if f".{parameter}".endswith(f".{name}") and isinstance(entry, dict)
    ]
    return next(filter(None, (*own, markers.get(_LAYOUT), details.get(_LAYOUT))), None)


def _with_experts_interleaved(adapter: Adapter, saved_config: Values, base: Base) -> Adapter:
    """Reorders the columns of each lora_B that has an expert's side by side. peft reads every E-th as one expert's."""
    markers, regrouped, is_assumed = _markers(saved_config), {}, False
    for experts in base.experts():
        up, count = adapter.tensors[experts.up_key], experts.shape[0]
        layout = _stated_layout(markers, experts.name)
        if layout not in (None, _AS_PEFT, _GROUPED):
            raise InputError(
                f"Unsloth marked lora_B of {experts.name} as {layout!r}, which does not say how its columns are "
                "ordered. Merge it in Unsloth, with save_pretrained_merged, and publish the folder that it writes."
            )
        has_axis_of_experts = len(up.shape) == 3
        if (layout != _AS_PEFT or has_axis_of_experts) and up.width % count == 0:
            is_assumed |= layout is None and not has_axis_of_experts
            by_expert = (up.rows, count, up.width // count)
            regrouped[experts.up_key] = ops.rearranged(up, by_expert, (0, 2, 1), (up.rows, up.width))
    if not regrouped:
        return adapter
    # The marker keeps a published copy of this adapter from being reordered a second time.
    marked = _auto_mapping(adapter.config) | {_LAYOUT: _AS_PEFT, _LAYOUT_BY_PARAMETER: {_LAYOUT: _AS_PEFT}}
    adapter = adapter.with_tensors({**adapter.tensors, **regrouped}, auto_mapping=marked)
    return replace(adapter, assumptions=(*adapter.assumptions, _UNMARKED)) if is_assumed else adapter


def _targeting_inner_layers(adapter: Adapter, base: Base) -> Adapter:
    """Names the layers that were adapted, where the config names Gemma 4's clipping wrappers around them."""
    modules = sorted({found["module"] for key in adapter.tensors if (found := _ADAPTED.match(bare_key(key)))})
    if not str(base.config.get("model_type")).startswith("gemma4") or not any(m.endswith(".linear") for m in modules):
        return adapter
    selectors = dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
    return replace(adapter, config=adapter.config | selectors | {"target_modules": modules})
