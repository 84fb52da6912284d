"""Rotary position embeddings (RoPE), and the ways of stretching them that hubtool can state in GGUF."""

import math
from collections.abc import Sequence
from typing import Any

import gguf
import numpy as np

from hubtool.common.errors import first_few
from hubtool.formats.gguf.architectures import Decoder
from hubtool.formats.gguf.refusal import Unsupported
from hubtool.formats.gguf.tensor_types import StoredTensor, TensorType
from hubtool.tensors.dtypes import FLOAT32
from hubtool.tensors.lazy import from_array

_ORIGINAL_LENGTH = "original_max_position_embeddings"
# By type, the settings that are written. Any other must have the value at which it changes nothing.
_SETTINGS_BY_TYPE = {
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor", _ORIGINAL_LENGTH},
    "llama3": {"factor", _ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"},
    "longrope": {_ORIGINAL_LENGTH, "short_factor", "long_factor"},
}
_ONLY_IN = {"longrope": ("phi3",), "llama3": ("llama", "smollm3")}
_NEUTRAL_VALUES = {"partial_rotary_factor": 1.0, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def rope_of(decoder: Decoder) -> dict[str, Any]:
    """Returns the RoPE settings in transformers 5's form, whichever version wrote the config."""
    config, name = decoder.config, decoder.architecture.name
    stated: Any = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {"rope_theta": config["rope_theta"], "partial_rotary_factor": config.get("partial_rotary_factor")}
    rope |= stated.get("full_attention", stated)
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if (kind := rope["rope_type"]) not in _SETTINGS_BY_TYPE or name not in _ONLY_IN.get(kind, (name,)):
        raise Unsupported(f"its RoPE type is {kind!r}, which it cannot state for llama.cpp's {name}")
    rope["dimensions"] = int(decoder.head_size * ((rope.pop("partial_rotary_factor") if name == "phi3" else 1) or 1))
    others = rope.keys() - _SETTINGS_BY_TYPE[kind] - {"rope_type", "type", "rope_theta", "dimensions"}
    if unknown := sorted(key for key in others if rope[key] not in (None, _NEUTRAL_VALUES.get(key))):
        raise Unsupported(f"its RoPE sets {first_few(unknown)}")
    rope[_ORIGINAL_LENGTH] = (
        config.get(_ORIGINAL_LENGTH) or rope.get(_ORIGINAL_LENGTH) or config["max_position_embeddings"]
    )
    if missing := sorted(key for key in _SETTINGS_BY_TYPE[kind] if rope.get(key) is None):
        raise Unsupported(f"its {kind} RoPE does not state {first_few(missing)}")
    return rope


def add_rope(header: gguf.GGUFWriter, decoder: Decoder) -> None:
    rope, config = rope_of(decoder), decoder.config
    header.add_rope_dimension_count(rope["dimensions"])
    header.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        header.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        header.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        header.add_rope_scaling_orig_ctx_len(rope[_ORIGINAL_LENGTH])
    if rope["rope_type"] == "longrope" and (stretch := config["max_position_embeddings"] / rope[_ORIGINAL_LENGTH]) > 1:
        header.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(stretch) / math.log(rope[_ORIGINAL_LENGTH])))
    if decoder.architecture.name == "gemma3":
        sliding = (config.get("rope_parameters") or {}).get("sliding_attention") or {}
        header.add_rope_freq_base_swa(sliding.get("rope_theta") or config.get("rope_local_base_freq") or 10_000.0)


def rope_tensors(decoder: Decoder) -> dict[str, StoredTensor]:
    """Returns the factors, one for each frequency, that llama.cpp needs for Llama 3's and Phi-3's RoPE."""
    rope, size = rope_of(decoder), decoder.head_size
    if rope["rope_type"] == "longrope":
        return {f"rope_factors_{span}.weight": _vector(rope[f"{span}_factor"]) for span in ("long", "short")}
    if rope["rope_type"] != "llama3":
        return {}
    low, high, slowdowns = rope["low_freq_factor"], rope["high_freq_factor"], []
    for pair in range(size // 2):
        turns = rope[_ORIGINAL_LENGTH] / (math.tau * rope["rope_theta"] ** (2 * pair / size))
        if turns >= high:
            kept = 1.0
        elif turns <= low:
            kept = 0.0
        else:
            kept = (turns - low) / (high - low)
        slowdowns.append(1 / (kept + (1 - kept) / rope["factor"]))
    return {"rope_freqs.weight": _vector(slowdowns)}


def _vector(values: Sequence[float]) -> StoredTensor:
    return StoredTensor((len(values),), TensorType.F32, from_array(np.array(values, FLOAT32)))
