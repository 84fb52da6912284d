"""Recognises the models of libraries that hubtool has no route for, so that a refusal says what the source is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hubtool.checkpoints.tree import FetchedTree, Tree, fetch_one
from hubtool.checkpoints.weights import locate_model
from hubtool.common.errors import InputError
from hubtool.common.files import read_text
from hubtool.common.nesting import parse_json


@dataclass(frozen=True)
class _Library:
    kind: str
    recognises: Callable[[Tree], bool]
    advice: str


def _json_in(tree: Tree, name: str, kind: type) -> Any:
    try:
        values = parse_json(read_text(fetch_one(tree, name))) if name in tree.names else None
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


def _is_diffusers_lora(tree: Tree) -> bool:
    return any(name in tree.names for name in _DIFFUSERS_LORAS)


_DIFFUSERS_LORAS = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
_OF_LITGPT = ("lit_model.pth", "lit_model.pth.lora")
_PUSH = "Publish it with the model's own push_to_hub()."
_LIBRARIES = (
    _Library("a diffusers model", _is_diffusers, _PUSH),
    _Library(
        "a diffusers LoRA", _is_diffusers_lora, "Publish its folder as it is, with `hf upload OWNER/NAME FOLDER`."
    ),
    _Library(
        "litgpt's own checkpoint",
        lambda tree: any(name in tree.names for name in _OF_LITGPT) and not locate_model(tree),
        "Run `litgpt merge_lora FOLDER` if it is a LoRA, and then `litgpt convert_from_litgpt FOLDER OUT`. Pass "
        "OUT/model.pth, and the model that it was trained from with --base.",
    ),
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
    if tree.chosen and tree.chosen.endswith((".keras", ".weights.h5", *_DIFFUSERS_LORAS, *_OF_LITGPT)):
        tree = FetchedTree(tree.fetch([tree.chosen]), tree.label)
    elif tree.chosen:  # the files beside it are no part of the source
        return
    for library in _LIBRARIES if has_base else (*_LIBRARIES, _HUB_MIXIN):
        if library.recognises(tree):
            raise InputError(f"{tree.label} is {library.kind}, which hubtool does not support. {library.advice}")
