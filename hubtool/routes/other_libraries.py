"""Recognises the models of libraries that hubtool has no route for, so that a refusal says what the source is."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hubtool.checkpoints.tree import FetchedTree, Tree, fetch_one
from hubtool.runtime.errors import InputError
from hubtool.runtime.files import read_text


@dataclass(frozen=True)
class _Library:
    kind: str
    recognises: Callable[[Tree], bool]
    advice: str


def _json_in(tree: Tree, name: str, kind: type) -> Any:
    try:
        values = json.loads(read_text(fetch_one(tree, name))) if name in tree.names else None
    except (ValueError, InputError):  # the route reports a broken file
        values = None
    return values if isinstance(values, kind) else kind()


def _is_diffusers(tree: Tree) -> bool:
    return "model_index.json" in tree.names or "_diffusers_version" in _json_in(tree, "config.json", dict)


def _is_keras(tree: Tree) -> bool:
    return any(name.endswith((".keras", ".weights.h5")) for name in tree.names) and not any(
        name.endswith((".safetensors", ".bin", ".index")) for name in tree.names
    )


def _has_module(*classes: str) -> Callable[[Tree], bool]:
    def recognises(tree: Tree) -> bool:
        modules = [module for module in _json_in(tree, "modules.json", list) if isinstance(module, dict)]
        return any(str(module.get("type")).rpartition(".")[2] in classes for module in modules)

    return recognises


def _is_hub_mixin(tree: Tree) -> bool:
    if "README.md" not in tree.names or "model_type" in _json_in(tree, "config.json", dict):
        return False
    return b"pytorch_model_hub_mixin" in fetch_one(tree, "README.md").read_bytes()


_PUSH = "Publish it with the model's own push_to_hub()."
_LIBRARIES = (
    _Library("a diffusers model", _is_diffusers, _PUSH),
    _Library(
        "a SetFit model", lambda tree: "config_setfit.json" in tree.names or "model_head.pkl" in tree.names, _PUSH
    ),
    _Library("a Keras 3 model", _is_keras, 'Publish it with model.save("hf://OWNER/NAME").'),
    _Library("a static sentence-transformers model", _has_module("StaticEmbedding"), _PUSH),
    _Library("a routed sentence-transformers model", _has_module("Router", "Asym"), _PUSH),
)
_HUB_MIXIN = _Library(
    "a PyTorchModelHubMixin model, whose class is your own code",
    _is_hub_mixin,
    f"{_PUSH} If it only wraps a transformers model, pass that with --base.",
)


def refuse_other_libraries(tree: Tree, *, has_base: bool) -> None:
    if tree.chosen and tree.chosen.endswith((".keras", ".weights.h5")):
        tree = FetchedTree(tree.fetch([tree.chosen]), tree.label)
    elif tree.chosen:  # the files beside it are no part of the source
        return
    for library in _LIBRARIES if has_base else (*_LIBRARIES, _HUB_MIXIN):
        if library.recognises(tree):
            raise InputError(f"{tree.label} is {library.kind}, which hubtool does not support. {library.advice}")
