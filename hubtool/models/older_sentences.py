"""Rewrites what sentence-transformers 6 saved as version 5 would have saved it, which both versions read.

A model that uses anything that version 5 lacks is left as it is, so that version 5 fails and gives no wrong vectors.
"""

import json
from collections.abc import Mapping
from typing import Any

from hubtool.common.files import json_bytes
from hubtool.models.sentences import MODULES, SETTINGS_FILE, class_name

_OLD_PACKAGE = "sentence_transformers.models"
_ON_THE_EMBEDDING = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_FOR_TEXT = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
# By module: the keys that version 5 takes, and the newer keys with the values that it always acts on.
_KEYS: dict[str, tuple[tuple[str, ...], Mapping[str, object]]] = {
    "Transformer": (("max_seq_length", "do_lower_case"), _FOR_TEXT),
    "Pooling": (("embedding_dimension", "pooling_mode", "include_prompt"), {}),
    "Dense": (("in_features", "out_features", "bias", "activation_function"), _ON_THE_EMBEDDING),
    "Normalize": ((), _ON_THE_EMBEDDING),
    "LayerNorm": (("dimension",), {}),
    "Dropout": (("dropout",), {}),
}
# In the order in which version 5 joins the vectors of several modes.
_POOLING_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def files_for_both_versions(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns the files to replace, or none."""
    modules = json.loads(files.get(MODULES, b"[]"))
    if all(module["type"].startswith(_OLD_PACKAGE) for module in modules):
        return {}
    replaced = {}
    for module in modules:
        kind = module["type"].rpartition(".")[2]
        name = f"{module['path']}/config.json" if module["path"] else "sentence_bert_config.json"
        config = _old_config(kind, json.loads(files.get(name, b"{}")))
        if config is None:
            return {}
        module["type"] = f"{_OLD_PACKAGE}.{kind}"
        if name in files:
            replaced[name] = json_bytes(config, sort_keys=False)
    return replaced | {MODULES: (json.dumps(modules, indent=2) + "\n").encode()}


def _old_config(kind: str, config: dict[str, Any]) -> dict[str, Any] | None:
    if kind not in _KEYS:
        return None
    known, implied = _KEYS[kind]
    if any(key not in known and value not in (None, implied.get(key)) for key, value in config.items()):
        return None
    old = {key: value for key, value in config.items() if key in known}
    if kind != "Pooling":
        return old
    stated = old.pop("pooling_mode", "mean")
    modes = [stated] if isinstance(stated, str) else stated
    if modes != [mode for mode in _POOLING_SWITCHES if mode in modes]:
        return None
    switches = {switch: mode in modes for mode, switch in _POOLING_SWITCHES.items()}
    return {"word_embedding_dimension": old.pop("embedding_dimension", None), **switches, **old}


def config_for_both_versions(config: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, Any]:
    """Returns the keys to add to config.json. Version 5 looks only there for a reranker's activation."""
    if class_name(files.get(SETTINGS_FILE)) != "CrossEncoder":
        return {}
    activation = json.loads(files[SETTINGS_FILE]).get("activation_fn")
    if not activation:
        return {}
    return {"sentence_transformers": (config.get("sentence_transformers") or {}) | {"activation_fn": activation}}
