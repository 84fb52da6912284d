"""In a worker: loads the base with the adapter on it, as peft runs it. A merge is compared with this model."""

import dataclasses
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from hubtool.common.errors import InputError, first_few, summary_of
from hubtool.common.files import read_json
from hubtool.common.frameworks import peft, torch
from hubtool.models.as_trained import AsTrained
from hubtool.models.meta_model import MetaModel
from hubtool.models.running import as_state, load
from hubtool.models.stock import StockClass
from hubtool.routes.adapter.merging.merge import WRONG_BASE, unsaved_weights
from hubtool.routes.adapter.saved.config import unknown_option
from hubtool.routes.adapter.saved.keys import PEFT_PREFIX, bare_key
from hubtool.tensors.lazy import LazyTensor, Shape, Tensors
from hubtool.verification.base import NoBaseModel

_KEY = re.compile(rf"{re.escape(PEFT_PREFIX)}(?P<module>.+?)(?P<rest>(\.base_layer)?\.(lora_.+|weight|bias))")


@dataclass(frozen=True, kw_only=True)
class TrainedAdapter:
    """Everything needed to load the model as it was trained."""

    model: AsTrained
    """The base's weights, with the settings of training."""
    config_file: Path
    tensors: Tensors
    """The adapter's tensors."""
    beside: tuple[Tensors, ...]
    """The tensors of each further weights file that training saved."""
    is_resized: bool
    switched_on: tuple[str, ...]


def load_base(trained: TrainedAdapter, *, whole: bool) -> tuple[Any, list[str]]:
    """Returns the base model as training had it, and the names of the weights that its files lack."""
    base = trained.model
    config, state = base.read_config(), as_state(base.tensors, whole=whole)
    if trained.beside or trained.is_resized:
        _change_as_training_did(state, MetaModel(config, base.stock), trained, whole=whole)
    return load(base.stock, config, state, ignore_mismatched_sizes=True)


def load_base_alone(trained: TrainedAdapter, *, whole: bool) -> Any:
    """Returns the model that training started from. Raises if training added a part, such as a head."""
    model, absent = load_base(dataclasses.replace(trained, beside=()), whole=whole)
    if absent:
        raise NoBaseModel(f"it has no weights that fit {first_few(absent, 2)}")
    return model


def _change_as_training_did(
    state: dict[str, Any], meta_model: MetaModel, trained: TrainedAdapter, *, whole: bool
) -> None:
    vocabulary = getattr(meta_model.model.config.get_text_config(), "vocab_size", None)
    stored_as = {meta_model.name_on_load(name)[0]: name for name in state}
    for name, stored in stored_as.items():
        state[stored] = _resized(state[stored], meta_model.shapes.get(name, ()), vocabulary)
    for tensors in trained.beside:  # as training scripts do: `load_state_dict(..., strict=False)` on the base
        for key, tensor in as_state(tensors, whole=whole).items():
            plain = re.sub(r"\.(base_layer|original_module|modules_to_save\.default)(?=\.)", "", bare_key(key))
            name = meta_model.name_on_load(plain)[0]
            group = next((group for group in meta_model.ties() if name in group), [name])
            if name in meta_model.shapes and ".original_module." not in key:
                state |= {stored_as.get(each, each): tensor for each in group if each in stored_as or each == name}


def _resized(tensor: Any, shape: Shape, vocabulary: int | None) -> Any:
    """Resizes as `resize_token_embeddings` does, reading no weights. New rows that matter come from the adapter."""
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=False)):
        if old != new == vocabulary and tensor.ndim == len(shape):
            added = torch.zeros(*tensor.shape[:axis], max(new - old, 0), *tensor.shape[axis + 1 :])
            return torch.cat([tensor, added], axis) if new > old else tensor.narrow(axis, 0, new)
    return tensor


def load_unmerged(trained: TrainedAdapter, *, whole: bool) -> Any:
    from hubtool.verification.lazy_weights import unwrapping_not_lazy

    base, absent = load_base(trained, whole=whole)
    state = as_state(as_peft_saves(trained.tensors), whole=whole)
    values = read_json(trained.config_file)
    state, changes = _in_current_names(state, values, base, trained.model.stock)
    supplied = {key.removeprefix(PEFT_PREFIX).replace(".base_layer", "") for key in state}
    if unsaved := [name for name in absent if name not in supplied]:
        raise unsaved_weights(unsaved, type(base).__name__)

    re._MAXCACHE = 1 << 16  # type: ignore[attr-defined]  # peft tries each pattern on each layer, and `re` keeps 512
    config = _peft_config(values | changes, trained)
    try:
        with (
            # peft refuses to start training some of Mamba's layers. An adapter that has them was trained already.
            mock.patch.object(peft.tuners.tuners_utils, "_check_lora_target_modules_mamba"),
            _without_looking_for_bitsandbytes(),
            unwrapping_not_lazy(),
        ):
            model = peft.get_peft_model(base, config)
            report = peft.set_peft_model_state_dict(model, state)
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"peft cannot load the adapter onto its base ({summary_of(error)}). {WRONG_BASE}") from None
    # peft saves a copy of the trained tokens for a tied head, and then takes them from the embedding.
    spare = re.compile(r"\.ranknum|\.token_adapter\.")
    if unused := [key for key in report.unexpected_keys if not spare.search(key)]:
        raise InputError(f"peft has no place for {first_few(unused)} of the adapter. {WRONG_BASE}")
    trainable = {name for name, weight in model.named_parameters() if weight.requires_grad and ".default" in name}
    if not values.get("target_parameters"):
        trainable -= _disable_added_experts(model, report.missing_keys)
    if lacking := sorted(trainable.intersection(report.missing_keys)):
        raise InputError(f"The adapter is partial: it lacks {first_few(lacking)}. Save the whole adapter again.")
    for module in model.modules():
        if isinstance(getattr(module, "base_layer", None), torch.nn.Conv1d):
            module.stride = module.base_layer.stride  # Whisper reads it off the layer, which is now peft's wrapper
    return model.eval()


def _without_looking_for_bitsandbytes() -> AbstractContextManager[object]:
    """The base's layers are plain ones, even for QLoRA, so peft need not spend a second importing that library."""
    lora = peft.tuners.lora.model
    return mock.patch.multiple(lora, create=True, is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False)


def _disable_added_experts(model: Any, unsaved: list[str]) -> set[str]:
    """Zeroes and returns the factors that peft added to fused experts, by matching a target such as `up_proj`."""
    added = set()
    for name, module in model.named_modules():
        factors = {f"{name}.lora_{part}.default.weight" for part in "AB"}
        if isinstance(module, peft.tuners.lora.ParamWrapper) and factors <= set(unsaved):
            torch.nn.init.zeros_(module.lora_B["default"].weight)
            added |= factors
    return added


def as_peft_saves(tensors: Tensors) -> dict[str, LazyTensor]:
    """Returns the adapter's tensors under today's keys, with each saved module once."""
    state = {_peft_key(key): tensor for key, tensor in tensors.items()}
    for key in [key for key in state if ".modules_to_save." in key]:
        state.setdefault(re.sub(r"\.modules_to_save(\.default)?", "", key), state.pop(key))
    return state


def _peft_key(key: str) -> str:
    """Returns the key as today's peft saves it."""
    name = re.sub(r"(\.lora_\w+)\.default", r"\1", bare_key(key))
    return PEFT_PREFIX + name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def _peft_config(values: dict[str, Any], trained: TrainedAdapter) -> Any:
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(values["peft_type"])
    if config_class is None:
        raise InputError(f"peft {peft.__version__} has no method {values['peft_type']}. Upgrade peft.")
    known = {field.name for field in dataclasses.fields(config_class) if field.init}
    if unknown := [key for key in trained.switched_on if key not in known]:
        raise unknown_option(trained.config_file, unknown[0])
    # The task's wrapper is not needed, and would pass Whisper arguments that it does not take.
    values = {key: value for key, value in values.items() if key in known} | {"task_type": None}
    values["inference_mode"] = False  # so that what was trained can be told from what was not
    if "total_step" in known:  # AdaLoRA's schedule matters only in training, and older configs lack it
        values |= {"tinit": 0, "tfinal": 0, "total_step": 1}
    if values.get("init_lora_weights") == "eva":
        values |= {"init_lora_weights": True, "eva_config": None}
    return config_class(**values)


def _in_current_names(
    state: dict[str, Any], config: dict[str, Any], model: Any, stock: StockClass
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the adapter's tensors under today's module names, and the matching changes to its config."""
    modules = dict(model.named_modules())
    keys = {key: match for key in state if (match := _KEY.fullmatch(key))}
    if not (unknown := {match["module"] for match in keys.values()} - modules.keys()):
        return state, {}
    meta_model = MetaModel(model.config, stock)
    loaded = {old: meta_model.name_on_load(f"{old}.weight") for old in unknown}
    renamed = {old: name.removesuffix(".weight") for old, (name, fused) in loaded.items() if not fused}
    adapted = {match["module"] for match in keys.values() if ".lora_" in match["rest"]}
    if not adapted & unknown or not all(
        isinstance(modules.get(renamed.get(old, "")), torch.nn.Linear) for old in adapted & unknown
    ):
        return state, {}  # what became a fused expert or a router, peft converts by itself

    def by_module(patterns: dict[str, Any]) -> dict[str, Any]:
        chosen = {old: peft.utils.other.get_pattern_key(patterns, old) for old in adapted}
        return {renamed.get(old, old): patterns[key] for old, key in chosen.items() if key in patterns}

    def current(key: str) -> str:
        match = _KEY.fullmatch(key)
        return PEFT_PREFIX + renamed.get(match["module"], match["module"]) + match["rest"] if match else key

    ranks = config.get("rank_pattern") or {}
    kept = {current(PEFT_PREFIX + key).removeprefix(PEFT_PREFIX): mask for key, mask in ranks.items()}
    changes = dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")) | {
        "target_modules": sorted(renamed.get(old, old) for old in adapted),
        "rank_pattern": (kept or None) if config["peft_type"] == "ADALORA" else by_module(ranks),
        "alpha_pattern": by_module(config.get("alpha_pattern") or {}),
    }
    return {current(key): tensor for key, tensor in state.items()}, changes
