"""Puts a changed setting where transformers reads it. A key in any other place would be ignored with no error."""

import copy
from collections.abc import Mapping
from typing import Any

ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")


def placed(changes: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """The same changes, in the part of this config that has each key and in its spelling."""
    result, text = copy.deepcopy(dict(changes)), config.get("text_config")
    if isinstance(result.get("architectures"), str):
        result["architectures"] = [result["architectures"]]
    if isinstance(text, dict) and isinstance(result.get("text_config", {}), dict):
        of_text = [key for key in result if key in ROPE_KEYS or (key in text and key not in config)]
        of_both = [key for key in result if key in text and key not in ("model_type", "architectures")]
        inner = {key: result[key] for key in (*of_text, *of_both)} | result.get("text_config", {})
        result = {key: value for key, value in result.items() if key not in of_text or key in config}
        if inner:
            result["text_config"] = placed(inner, text)
    return _in_its_rope_spelling(result, config)


def rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """In transformers 5's spelling. Of a model with two kinds of layers, those that scaling applies to."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = dict(rope.get("full_attention", rope)) if isinstance(rope, dict) else {}
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    return rope


def _in_its_rope_spelling(changes: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Version 4 has `rope_scaling` and `rope_theta`. Version 5 has one table, which they replace or cannot reach."""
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
