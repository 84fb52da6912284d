"""Adds to the configs that transformers 5 saved what version 4 needs, so that both compute the same.

Version 4 passes over keys that it does not know, with no error: without `rope_theta`, it takes 10,000.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

OLDEST_TESTED, OLDEST_SUPPORTED = "4.57", "5.27"
# A test loads a release of each in the real transformers 4.57.
TESTED_IN_OLDEST = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "gemma2", "gemma3_text", "gemma3"),
    *("phi3", "smollm3", "gpt2", "gpt_neox", "bert", "roberta", "modernbert", "t5", "whisper", "vit"),
)
# By model type: version 4's name for a key, where it is another.
_OLD_NAMES = {
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "modernbert": {"rope_theta": "global_rope_theta", "rope_local_base_freq": "local_rope_theta"},
    "qwen3_moe": {"num_local_experts": "num_experts"},
}
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
# In version 4 these classes make the start and end tokens from the settings, and not from tokenizer.json.
_REMAKE_THEIR_ENDS = ("Llama", "Gemma")


def config_for_both_versions(config: dict[str, Any], tensor_names: Collection[str] = ()) -> dict[str, Any]:
    added = _old_rope_keys(config)
    names = _OLD_NAMES.get(str(config.get("model_type")), {})
    added = {names.get(key, key): value for key, value in added.items()}
    added |= {old: config[key] for key, old in names.items() if key in config and old not in added}
    # Version 5 calls every T5 tied, and then 4 would scale its logits.
    if config.get("scale_decoder_outputs") is False and "lm_head.weight" in tensor_names:
        added["tie_word_embeddings"] = False
    parts = {
        key: config_for_both_versions(part)
        for key, part in config.items()
        if isinstance(part, dict) and "model_type" in part
    }
    return config | added | parts


def _old_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    stated = config.get("rope_parameters")
    if not isinstance(stated, dict) or config.get("rope_scaling"):  # then version 5 reads the old keys too
        return {}
    rope = stated.get("full_attention") or stated
    # Version 5 lets `rope_scaling` replace settings by layer type, except in the classes that had them in version 4.
    if rope is not stated and config.get("model_type") not in TESTED_IN_OLDEST:
        return {}
    keys = {key: rope[key] for key in _BESIDE_SCALING if rope.get(key) is not None}
    if local := (stated.get("sliding_attention") or {}).get("rope_theta"):
        keys["rope_local_base_freq"] = local
    if rope.get("rope_type") == "longrope" and config.get("model_type") == "phi3":  # which allows exactly these
        keys["rope_scaling"] = {
            "type": "longrope",
            "short_factor": rope["short_factor"],
            "long_factor": rope["long_factor"],
        }
    elif rope.get("rope_type", "default") != "default" or rope.get("mrope_section"):
        keys["rope_scaling"] = {key: value for key, value in rope.items() if key not in _BESIDE_SCALING}
    return keys


def tokenizer_settings_for_both_versions(
    settings: dict[str, Any], tokenizer: Callable[[], Mapping[str, Any]], *, generates: bool
) -> dict[str, Any]:
    """Returns tokenizer_config.json's values. `tokenizer` gives the parsed tokenizer.json, which is seldom needed."""
    settings = dict(settings)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if settings.get("tokenizer_class") == "PreTrainedTokenizerFast" and (generates or "backend" in settings):
        # Version 4 would add token_type_ids, which generate() refuses.
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.get("model_specific_special_tokens"):
        settings.setdefault("extra_special_tokens", named)
    if "backend" in settings and str(settings.get("tokenizer_class")).startswith(_REMAKE_THEIR_ENDS):
        pieces = (tokenizer().get("post_processor") or {}).get("single") or [{}]
        settings |= {
            "add_bos_token": "SpecialToken" in pieces[0],
            "add_eos_token": len(pieces) > 1 and "SpecialToken" in pieces[-1],
        }
    return settings


def oldest_reader(config: Mapping[str, Any], tensor_names: Iterable[str]) -> str:
    """Returns the oldest transformers that is known to load such a release."""
    is_fused = any(name.endswith("experts.gate_up_proj") for name in tensor_names)  # which only version 5 reads
    is_tied_unscaled = config.get("scale_decoder_outputs") is False and config.get("tie_word_embeddings") is not False
    is_tested = config.get("model_type") in TESTED_IN_OLDEST and "auto_map" not in config
    return OLDEST_TESTED if is_tested and not (is_fused or is_tied_unscaled) else OLDEST_SUPPORTED
