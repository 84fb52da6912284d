"""The config keys and tensor names that llama.cpp's converter expects, where transformers 5 has changed them."""

import re
from collections.abc import Callable
from typing import Any

Config = dict[str, Any]

_OLD_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}
_NEMOTRON_LETTERS = {"mamba": "M", "attention": "*", "moe": "E", "mlp": "-"}


def _granite(config: Config) -> None:
    config["layer_types"] = [_OLD_LAYER_TYPES.get(name, name) for name in config.get("layer_types") or ()]


def _nemotron(config: Config) -> None:
    config.setdefault("rms_norm_eps", config.get("layer_norm_epsilon"))
    if not config.get("layers_block_type"):
        return
    pattern = "".join(_NEMOTRON_LETTERS[_OLD_LAYER_TYPES.get(name, name)] for name in config["layers_block_type"])
    config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    if "E" not in pattern:  # the converter takes this key to mean that the model has experts
        config.pop("num_experts_per_tok", None)


def _gemma4(config: Config) -> None:
    """The sizes of the layers with full attention are now stored for each layer."""
    first = config["layer_types"].index("full_attention")
    own = {int(layer): values for layer, values in (config.get("per_layer_config") or {}).items()}.get(first, {})
    config.setdefault("global_head_dim", own.get("head_dim", config["head_dim"]))
    if "num_key_value_heads" in own:
        config.setdefault("num_global_key_value_heads", own["num_key_value_heads"])


def _glm_lite(config: Config) -> None:
    config.setdefault("scoring_func", "sigmoid")  # llama.cpp guesses it from the size of the vocabulary
    if "mlp_layer_types" in config:
        config["first_k_dense_replace"] = config["mlp_layer_types"].count("dense")


# By model_type, of the whole model or of its text part.
_CONFIG_FIXES: dict[str, Callable[[Config], None]] = {
    "granitemoehybrid": _granite,
    "nemotron_h": _nemotron,
    "gemma4_text": _gemma4,
    "glm4_moe_lite": _glm_lite,
}
_RENAMES = {
    "gemma3": (r"^(model\.)?vision_tower\.(?!vision_model\.)", "vision_tower.vision_model."),
    # The projector needs a row of the embedding, and the converter skips the text model's tensors by their prefix.
    "mistral3": (r"^.*language_model\.(model\.)?(?=embed_tokens)", "model."),
}


def config_for_converter(config: Config) -> Config:
    for part in (config, config.get("text_config") or {}):
        if part.get("model_type") in _CONFIG_FIXES:
            _CONFIG_FIXES[part["model_type"]](part)
    return config


def name_for_converter(name: str, model_type: str) -> str:
    return re.sub(*_RENAMES[model_type], name) if model_type in _RENAMES else name


def config_in_llama_cpp(config: Config) -> Config:
    """Returns the config, changed only where no file can make llama.cpp agree: gpt-oss's YaRN is not truncated."""
    ropes = [key for key in ("rope_parameters", "rope_scaling") if (config.get(key) or {}).get("truncate") is False]
    return config | {key: config[key] | {"truncate": True} for key in ropes}
