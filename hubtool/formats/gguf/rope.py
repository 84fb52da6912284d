"""Rotary position embeddings (RoPE), and the ways of stretching them that hubtool can state in GGUF."""

import math
from typing import Any

import gguf
import numpy as np

from hubtool.formats.gguf.architectures import Config, head_size
from hubtool.formats.gguf.refusal import Unsupported
from hubtool.runtime.errors import first_few
from hubtool.tensors.dtypes import FLOAT32
from hubtool.tensors.lazy import LazyTensor, from_array

_ORIGINAL_LENGTH = "original_max_position_embeddings"
# By type, the settings that are written. Any other must have the value at which it changes nothing.
_SETTINGS_BY_TYPE = {
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor", _ORIGINAL_LENGTH},
    "llama3": {"factor", _ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"},
}
_NEUTRAL_VALUES = {"partial_rotary_factor": 1.0, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def rope_of(config: Config) -> dict[str, Any]:
    """Returns the RoPE settings in transformers 5's form, whichever version wrote the config."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {"rope_theta": config["rope_theta"], "partial_rotary_factor": config.get("partial_rotary_factor"), **stated}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if (kind := rope["rope_type"]) not in _SETTINGS_BY_TYPE:
        raise Unsupported(f"its RoPE type is {kind!r}, and not one of {', '.join(_SETTINGS_BY_TYPE)}")
    others = rope.keys() - _SETTINGS_BY_TYPE[kind] - {"rope_type", "rope_theta"}
    if unknown := sorted(key for key in others if rope[key] not in (None, _NEUTRAL_VALUES.get(key))):
        raise Unsupported(f"its RoPE sets {first_few(unknown)}")
    rope.setdefault(_ORIGINAL_LENGTH, config["max_position_embeddings"])
    if missing := sorted(key for key in _SETTINGS_BY_TYPE[kind] if rope.get(key) is None):
        raise Unsupported(f"its {kind} RoPE does not state {first_few(missing)}")
    return rope


def add_rope(header: gguf.GGUFWriter, config: Config) -> None:
    rope = rope_of(config)
    header.add_rope_dimension_count(head_size(config))
    header.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        header.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        header.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        header.add_rope_scaling_orig_ctx_len(rope[_ORIGINAL_LENGTH])


def rope_tensors(config: Config) -> dict[str, LazyTensor]:
    """Returns the tensor of factors, one for each frequency, that llama.cpp needs for Llama 3's RoPE, if any."""
    rope, size = rope_of(config), head_size(config)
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
    return {"rope_freqs.weight": from_array(np.array(slowdowns, FLOAT32))}
