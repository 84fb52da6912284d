"""`adapter_config.json`, and the decision to stream the merge, hand it to peft, or refuse it."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hubtool.common.errors import InputError
from hubtool.recipes.schema import first_problem

CONFIG_NAME = "adapter_config.json"
KEEP_AS_ADAPTER = "Upload the adapter as it is, with `hf upload`, and load it with peft."

_NOT_WEIGHTS = {
    **dict.fromkeys(
        (
            "PROMPT_TUNING",
            "MULTITASK_PROMPT_TUNING",
            "P_TUNING",
            "PREFIX_TUNING",
            "ADAPTION_PROMPT",
            "CPT",
            "CARTRIDGE",
        ),
        "adds virtual tokens to the input",
    ),
    **dict.fromkeys(("XLORA", "POLY"), "mixes several adapters, differently for each input"),
}
_NOT_WEIGHTS_OPTIONS = {
    "alora_invocation_tokens": "aLoRA acts only from its invocation tokens on",
    "arrow_config": "Arrow mixes several adapters, differently for each token",
}
_LEAVES_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal")
_REPEATABLE_CHANGE = ("pissa", "olora", "mica", "nora")
_NEEDS_PEFT = ("layer_replication",)
# These steer training or loading, and say nothing of what the saved tensors compute.
_WITHOUT_EFFECT = frozenset(
    "inference_mode lora_dropout peft_version merge_weights megatron_core qalora_group_size runtime_config eva_config "  # noqa: SIM905
    "loftq_config corda_config lora_ga_config astra_config target_r tinit tfinal deltaT beta1 beta2 orth_reg_weight "
    "total_step".split()
)


def _valid_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return pattern


Pattern = Annotated[str, AfterValidator(_valid_pattern)]
Number = Annotated[float, Field(allow_inf_nan=False)]
_NONE_IS_EMPTY = BeforeValidator(lambda value: value or {})


class AdapterConfig(BaseModel):
    """The keys that hubtool reads, with peft's defaults. The rest are in `model_extra`."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    peft_type: Annotated[str, Field(min_length=1)]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    auto_mapping: Annotated[dict[str, Any], _NONE_IS_EMPTY] = {}

    target_modules: list[str] | Pattern | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | Pattern | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[Pattern] | Pattern | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool | None = False
    bias: str | None = "none"
    fan_in_fan_out: bool | None = False
    init_lora_weights: bool | str | None = True

    r: int = 8
    init_r: int = 12
    lora_alpha: Number = 8
    rank_pattern: Annotated[dict[Pattern, Any], _NONE_IS_EMPTY] = {}
    alpha_pattern: Annotated[dict[Pattern, Number], _NONE_IS_EMPTY] = {}
    use_rslora: bool | None = False
    use_dora: bool | None = False
    lora_bias: bool | None = False

    @property
    def changes_base(self) -> bool:
        """Whether peft alters the base's weights when it adds this adapter."""
        return str(self.init_lora_weights).lower() in _REPEATABLE_CHANGE

    @property
    def base_class(self) -> str:
        """The class that the adapter was trained on, or "" if peft did not record it."""
        return str(self.auto_mapping.get("base_model_class") or "")

    def targets_parameter(self, name: str) -> bool:
        return _names(self.target_parameters, name)

    def switched_on(self) -> list[str]:
        return [key for key, value in (self.model_extra or {}).items() if value and key not in _WITHOUT_EFFECT]

    def saves(self, module: str) -> bool:
        """Whether `modules_to_save` names the module, or one that holds it."""
        return any(f".{saved}." in f".{module}." for saved in self.modules_to_save or ())

    def targets(self, module: str) -> bool | None:
        """Whether peft adapts the module. None where the config leaves the choice to peft."""
        if self.target_modules in (None, "all-linear"):
            return None
        if self.saves(module) or _names(self.exclude_modules, module) or not _names(self.target_modules, module):
            return False
        layers = self.layers_to_transform
        if layers in (None, []) or isinstance(self.target_modules, str) or module in (self.target_modules or ()):
            return True
        lists = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        patterns = [rf"(?:^|.*?\.){name}\." for name in lists or () if name] or [r".*?\.[^.]*\."]
        found = next(filter(None, (re.match(rf"{pattern}(?P<layer>\d+)\.", module) for pattern in patterns)), None)
        return bool(found and int(found["layer"]) in (layers if isinstance(layers, list) else [layers]))


def _names(selector: list[str] | str | None, module: str) -> bool:
    if isinstance(selector, str):
        return bool(selector and re.fullmatch(selector, module))
    return any(f".{module}".endswith(f".{name}") for name in selector or ())


def parse_adapter_config(values: dict[str, Any], path: Path) -> AdapterConfig:
    try:
        config = AdapterConfig.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)} Save the adapter again with peft.") from None
    reasons = [reason for key, reason in _NOT_WEIGHTS_OPTIONS.items() if key in config.switched_on()]
    if config.peft_type in _NOT_WEIGHTS:
        reasons.append(f"{config.peft_type} {_NOT_WEIGHTS[config.peft_type]}")
    if reasons:
        raise InputError(f"{path}: {reasons[0]}, so it cannot be merged into the weights. {KEEP_AS_ADAPTER}")
    return config


def reason_for_peft(config: AdapterConfig, path: Path) -> str | None:
    """Returns why a LoRA-like adapter cannot be streamed, or None. Raises if peft cannot merge it either."""
    start = str(config.init_lora_weights or False).lower()
    if start not in (*_LEAVES_THE_BASE, *_REPEATABLE_CHANGE):
        raise InputError(
            f"{path}: init_lora_weights={config.init_lora_weights!r} changed the base model before training, from "
            "random numbers or data that were not saved. Save the adapter from the training run as plain LoRA, with "
            "peft's path_initial_model_for_weight_conversion, or merge it there."
        )
    if unknown := [key for key in config.switched_on() if key not in _NEEDS_PEFT]:
        raise unknown_option(path, unknown[0])
    if config.changes_base:
        return f"init_lora_weights={config.init_lora_weights}"
    return next(iter(config.switched_on()), None)


def unknown_option(path: Path, key: str) -> InputError:
    return InputError(
        f"{path} enables '{key}', which hubtool does not know, so a merge could be wrong. Upgrade hubtool and peft "
        "or, if you know that it does not affect the outputs, remove it."
    )
