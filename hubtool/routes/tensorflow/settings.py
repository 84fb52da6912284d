"""Accounts for every key of the configs beside a checkpoint: each is used, known to be harmless, or refused."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from hubtool.common.errors import InputError
from hubtool.common.files import read_json
from hubtool.common.progress import log

# By the name of each rule, the patterns of the keys that cannot change what a trained model computes.
_HARMLESS_IN_ANY_CONFIG = {
    "training only": "*dropout* initializer_* gradient_checkpointing finetuning_task",
    "how the file was saved": "_* architectures transformers_version dtype torch_dtype",
    "what a call returns": "output_past output_attentions output_hidden_states return_dict use_cache",
    "presets of transformers' pipelines": "task_specific_params",
    "how transformers lays a tokenizer out": "tokenizer_class model_max_length max_len clean_up_tokenization_spaces "
    "name_or_path special_tokens_map_file tokenizer_file full_tokenizer_file init_inputs backend is_local legacy",
}
_TOKENIZER_AS_BUILT: dict[str, tuple[object, ...]] = {
    "tokenize_chinese_chars": (True,),
    "do_basic_tokenize": (True,),
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("[MASK]",),
    "bos_token": ("[CLS]",),
    "eos_token": ("[SEP]", "</s>"),
    "extra_special_tokens": ({}, []),
    "sp_model_kwargs": ({},),
}


class Setting(NamedTuple):
    value: Any
    origin: str
    """The name of the setting's file, or "[config]" for the recipe's table."""


@dataclass(frozen=True, kw_only=True)
class KnownKeys:
    used: Collection[str] = ()
    fixed: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """Keys that could change the model, each with its allowed values."""
    harmless: Mapping[str, str] = field(default_factory=dict)
    """By rule name: patterns of harmless keys, separated by spaces."""


def read_settings(files: Iterable[Path], overrides: Mapping[str, Any]) -> dict[str, Setting]:
    """Returns the settings that are not null. Raises if two files disagree on a key that the recipe does not set."""
    settings = {key: Setting(value, "[config]") for key, value in overrides.items()}
    for path in files:
        for key, value in read_json(path).items():
            if value is None or key in overrides:
                continue
            first = settings.setdefault(key, Setting(value, path.name))
            if first.origin != path.name and first.value != value and not _is_harmless(key, _HARMLESS_IN_ANY_CONFIG):
                raise InputError(
                    f"{first.origin} gives {key} as {first.value!r}, and {path.name} as {value!r}. Leave out the "
                    f"file that the model was not trained with: --set ignore={path.name}, for one."
                )
    return {key: setting for key, setting in settings.items() if setting.value is not None}


def account_for(
    settings: Mapping[str, Setting], known: KnownKeys, *, title: str, ignore: Collection[str], is_released: bool
) -> None:
    """Refuses unsupported settings. With `is_released`, unknown keys only warn, as the publisher accepted them."""
    fixed, harmless = {**_TOKENIZER_AS_BUILT, **known.fixed}, {**_HARMLESS_IN_ANY_CONFIG, **known.harmless}
    for key, (value, origin) in settings.items():
        if key in known.used or f"{origin}:{key}" in ignore:
            continue
        advice = f"If it had no effect in training, delete it or pass --set ignore={origin}:{key}."
        if key in fixed:
            if value not in fixed[key]:
                raise InputError(
                    f"{origin} sets {key} to {value!r}, but this checkpoint as {title} has "
                    f"{' or '.join(map(repr, fixed[key]))}, and hubtool supports no other value. {advice}"
                )
        elif not _is_harmless(key, harmless):
            unknown = f"{origin} sets {key}, which hubtool does not know for {title}, and which may change the model."
            if not is_released:
                raise InputError(f"{unknown} {advice}")
            log.warning(unknown)


def _is_harmless(key: str, rules: Mapping[str, str]) -> bool:
    return any(fnmatchcase(key, pattern) for patterns in rules.values() for pattern in patterns.split())
