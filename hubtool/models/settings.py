"""The config that a model was trained with, and the one that its release gets."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hubtool.checkpoints.accounting import advice_to_ignore, is_training_arguments
from hubtool.checkpoints.recording import Notes, notes_in
from hubtool.common.errors import InputError
from hubtool.common.files import read_json
from hubtool.common.privacy import without_private_values
from hubtool.common.progress import log
from hubtool.models.behaviour import steers_behaviour, token_list
from hubtool.models.layout import Layout
from hubtool.recipes.schema import Recipe

ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
# Keys that say how or where training ran. The release has the base's value for each, or none.
_TRAINING_ONLY = re.compile(
    r"use_cache|quantization_config|gradient_checkpointing|output_(attentions|hidden_states|router_logits)"
    r"|_?name_or_path|_?attn_implementation.*|_pre_quantization_dtype|_flash_attn_2_enabled|unsloth_.*"
)
# In a script's own settings, other keys may share a name with the model's and mean something else.
_AMONG_ARGUMENTS = (*ROPE_KEYS, "id2label", "label2id", "problem_type", "max_position_embeddings", "sliding_window")
_DTYPE_KEYS = ("dtype", "torch_dtype")
# What transformers takes from an old config.json, but only while there is no generation config.
GENERATION_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id"),
    *("forced_eos_token_id", "max_length", "min_length", "num_beams", "early_stopping", "length_penalty", "do_sample"),
    *("no_repeat_ngram_size", "repetition_penalty", "temperature", "top_k", "top_p", "bad_words_ids"),
    *("suppress_tokens", "begin_suppress_tokens"),
)


def overlaid(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of `values` with `changes` applied. A nested table changes only the keys that it has."""
    result = copy.deepcopy(dict(values))
    for key, value in changes.items():
        is_text = isinstance(value, str) and value != "never"  # early_stopping is true, false or "never"
        if is_text and isinstance(result.get(key), int | float):
            raise InputError(f"The setting {key} is the text {value!r}, where the model has {result[key]}. Unquote it.")
        both_tables = (
            isinstance(value, dict) and isinstance(result.get(key), dict) and key not in ("id2label", "label2id")
        )
        result[key] = overlaid(result[key], value) if both_tables else copy.deepcopy(value)
    return result


def text_part(config: dict[str, Any]) -> dict[str, Any]:
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def trained_config(base: dict[str, Any] | None, own_files: Mapping[str, Path], recipe: Recipe) -> dict[str, Any]:
    """Returns the config.json that training saved, or else the base's, with the recipe's `[config]` applied."""
    config = base or {}
    if "config.json" in own_files:
        saved = read_json(own_files["config.json"])
        if base is None:
            config = _without_training_keys(saved, {})
        elif is_training_arguments(saved):
            stated = {key: saved[key] for key in _AMONG_ARGUMENTS if saved.get(key)}
            config = overlaid(base, placed_in_config(stated, base))
        elif "model_type" not in saved:  # a few keys that a script wrote by hand
            config = overlaid(base, placed_in_config(_without_training_keys(saved, base), base))
        elif saved["model_type"] == base.get("model_type"):
            config = _with_base_dtype_and_class(_without_training_keys(saved, base), base)
        elif saved["model_type"] == text_part(base).get("model_type"):
            text = _with_base_dtype_and_class(_without_training_keys(saved, text_part(base)), text_part(base))
            config = base | {"text_config": {key: value for key, value in text.items() if key != "architectures"}}
        else:
            raise InputError(
                f"{own_files['config.json']} describes a {saved['model_type']} model, and the base is a "
                f"{base.get('model_type')}. Pass the model that it was trained on with --base or, if that file is "
                f"another model's, {advice_to_ignore(['config.json'])}"
            )
    elif notes := notes_in(own_files):
        config = overlaid(config, _noted_changes(notes.config, config))
    config = without_private_values(config)
    return overlaid(config, placed_in_config(recipe.config, config))


def _noted_changes(live: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that the live model had in place of the config's, such as those given on loading."""
    if isinstance(live.get("text_config"), dict) and isinstance(config.get("text_config"), dict):
        inner = _noted_changes(live["text_config"], config["text_config"])
        return {"text_config": inner} if inner else {}
    if live.get("model_type") != config.get("model_type"):
        return {}
    changes = {
        key: value
        for key, value in live.items()
        if isinstance(value, int | float | str) and config.get(key) not in (None, value)
        if steers_behaviour(key) and not _TRAINING_ONLY.fullmatch(key) and key not in (*GENERATION_KEYS, *ROPE_KEYS)
    }
    is_named = "LABEL_0" not in (live.get("id2label") or {"0": "LABEL_0"}).values()
    keys = ("id2label", "label2id", "problem_type") if is_named else ("problem_type",)
    changes |= {key: live[key] for key in keys if live.get(key) not in (None, config.get(key))}
    used, stated = (
        {"rope_type": "default", "rope_theta": each.get("rope_theta")} | rope_of(each) for each in (live, config)
    )
    if any(stated.get(key) not in (None, used.get(key)) for key in ("rope_type", "rope_theta", "factor")):
        changes |= _in_its_rope_spelling({"rope_parameters": {k: v for k, v in used.items() if v is not None}}, config)
    return changes


def _without_training_keys(saved: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    notes = ("model_name", "max_seq_length") if "unsloth_version" in saved and "auto_map" not in saved else ()
    for key, value in saved.items():
        if not _TRAINING_ONLY.fullmatch(key) and key not in notes:
            is_part = key.endswith(("_config", "coder")) and isinstance(value, dict)
            kept[key] = _without_training_keys(value, base.get(key) or {}) if is_part else value
        elif key in base:
            kept[key] = base[key]
    return kept


def _with_base_dtype_and_class(saved: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    """Returns the saved config with the base's dtype and class, whatever training loaded the weights as."""
    kept: dict[str, Any] = {}
    for key, value in saved.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict) and "model_type" in value:
            kept[key] = _with_base_dtype_and_class(value, base[key])
        elif key not in (*_DTYPE_KEYS, "architectures"):
            kept[key] = value
    kept |= {key: base[key] for key in (*_DTYPE_KEYS, "architectures") if key in base}
    if kept.get("scale_decoder_outputs") is False:  # transformers 5 calls every T5 tied, which misleads version 4
        kept["tie_word_embeddings"] = False
    return kept


def generation_changes(
    config: dict[str, Any], own_files: Mapping[str, Path], base_files: Mapping[str, Path]
) -> dict[str, Any]:
    """Returns the generation settings that training put in the config, which an older generation config overrules."""
    files = {**base_files, **own_files} if "generation_config.json" in own_files else base_files
    if not {"generation_config.json", "config.json"} <= files.keys():
        return {}
    before, generation = read_json(files["config.json"]), read_json(files["generation_config.json"])
    keys = [key for key in (*GENERATION_KEYS, "forced_decoder_ids") if key not in ("bos_token_id", "pad_token_id")]
    changes = {key: config[key] for key in keys if config.get(key) not in (None, before.get(key), generation.get(key))}
    if "eos_token_id" in changes:  # a new end token does not take the place of the others
        ends = [*token_list(changes["eos_token_id"]), *token_list(generation.get("eos_token_id"))]
        changes["eos_token_id"] = list(dict.fromkeys(ends))
    return changes


def release_config(trained: dict[str, Any], layout: Layout, recipe: Recipe) -> dict[str, Any]:
    config = copy.deepcopy(trained)
    if not layout.stock.trust_remote_code:  # users who trust the release would run code that was not verified
        config.pop("auto_map", None)
    if layout.is_new_to(trained):
        config["architectures"] = [layout.class_name]
    if size := layout.size_changes.get("vocab_size"):
        for part in (config, text_part(config)):
            if part is text_part(config) or "vocab_size" in part:
                part["vocab_size"] = size
    if labels := _labels(trained, layout, recipe):
        config.pop("num_labels", None)
        config.pop("_num_labels", None)
        config["id2label"] = {str(index): label for index, label in enumerate(labels)}
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    if recipe.dtype:
        config = stored_as(config, recipe.dtype)
    _warn_of_unnamed_labels(config, layout.class_name)
    return config


def stored_as(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part |= {key: dtype for key in _DTYPE_KEYS if key in part}
    return config if any(key in config for key in _DTYPE_KEYS) else config | {"dtype": dtype}


def _labels(trained: dict[str, Any], layout: Layout, recipe: Recipe) -> list[str] | None:
    """Returns new label names, or None to keep the config's."""
    resized = layout.size_changes.get("num_labels")
    count = resized or len(trained.get("id2label") or ()) or trained.get("num_labels", 2)
    if recipe.labels is None:
        return [f"LABEL_{index}" for index in range(count)] if resized else None
    if layout.class_name.endswith(("LM", "LMHeadModel", "ForConditionalGeneration")):
        raise InputError(f"{layout.class_name} predicts tokens, and has no labels. Remove them.")
    if len(recipe.labels) != count:
        raise InputError(
            f"There are {len(recipe.labels)} labels, but the model has {count} classes. Give one for each."
        )
    stated = [str(label) for _, label in sorted((trained.get("id2label") or {}).items(), key=lambda pair: int(pair[0]))]
    if stated != recipe.labels and sorted(stated) == sorted(recipe.labels):
        log.warning(f"`labels` puts the config's own labels in another order. Its order is: {','.join(stated)}")
    return recipe.labels


def _warn_of_unnamed_labels(config: dict[str, Any], class_name: str) -> None:
    names = list((config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}).values())
    if class_name.endswith("Classification") and len(names) > 1 and "LABEL_0" in names:
        log.warning(
            f"The {len(names)} classes have no names, so users will see LABEL_0. "
            "Name them in order, with --set labels=first,second or --set labels=labels.txt."
        )


def placed_in_config(changes: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the changes, each moved to the part of the config that has its key, and spelled as it is there."""
    result, text = copy.deepcopy(dict(changes)), config.get("text_config")
    if isinstance(result.get("architectures"), str):
        result["architectures"] = [result["architectures"]]
    if isinstance(text, dict) and isinstance(result.get("text_config", {}), dict):
        of_text = [key for key in result if key in ROPE_KEYS or (key in text and key not in config)]
        of_both = [key for key in result if key in text and key not in ("model_type", "architectures")]
        inner = {key: result[key] for key in (*of_text, *of_both)} | result.get("text_config", {})
        result = {key: value for key, value in result.items() if key not in of_text or key in config}
        if inner:
            result["text_config"] = placed_in_config(inner, text)
    return _in_its_rope_spelling(result, config)


def rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the RoPE settings in transformers 5's spelling. With two kinds of layers, those of the scaled kind."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = dict(rope.get("full_attention", rope)) if isinstance(rope, dict) else {}
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    return rope


def _in_its_rope_spelling(changes: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Respells RoPE changes for the config: version 4's `rope_scaling` and `rope_theta`, or version 5's table.

    In a version 5 config, the older keys would replace the whole table or have no effect.
    """
    tables = [changes[key] for key in ROPE_KEYS[:2] if key in changes]
    is_flat = all(isinstance(table, dict) and not any(isinstance(v, dict) for v in table.values()) for table in tables)
    if not changes.keys() & set(ROPE_KEYS) or not is_flat:
        return changes
    rope = rope_of(changes) | {key: changes[key] for key in ("rope_theta",) if key in changes}
    others = {key: value for key, value in changes.items() if key not in ROPE_KEYS}
    stated = config.get("rope_parameters")
    if isinstance(stated, dict) and not config.get("rope_scaling"):
        return others | {"rope_parameters": {"full_attention": rope} if "full_attention" in stated else rope}
    if "rope_theta" in rope:
        others["rope_theta"] = rope.pop("rope_theta")
    if "rope_type" in rope and "type" in (config.get("rope_scaling") or {}):
        rope["type"] = rope["rope_type"]
    return others | {"rope_scaling": rope} if rope else others


def runs_own_code(config: dict[str, Any], recipe: Recipe, notes: Notes | None, *, trusted: bool) -> bool:
    """Returns whether the model runs in its own code. Raises if it has some, and nothing says which class to use."""
    if "auto_map" not in config or trusted:
        return "auto_map" in config
    is_known_as_stock = "architectures" in recipe.config or (notes is not None and notes.is_stock_class)
    if not is_known_as_stock and any(name.startswith(("AutoModel", "AutoConfig")) for name in config["auto_map"]):
        raise InputError(
            "The model comes with its own code, which may give other outputs than the class in transformers. If it "
            "was trained with trust_remote_code=True, read that code and pass --trust-remote-code. If it was trained "
            "with the class in transformers, pass --set config.architectures=CLASS"
        )
    return False
