"""Gives each value of a new build's `[generation]` its type, and refuses keys and labels that must be mistakes.

A release's own recipe is not held to this, so that whatever an earlier version accepted can still be verified.
"""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, TypeAdapter, ValidationError

from hubtool.common.errors import InputError, did_you_mean
from hubtool.recipes.labels import refuse_repeated
from hubtool.recipes.schema import Recipe, split_list


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it takes a number")
    return value


_Integer = Annotated[int, BeforeValidator(_not_a_switch)]
_Number = Annotated[float, BeforeValidator(_not_a_switch), Field(allow_inf_nan=False)]
_Ids = Annotated[list[_Integer], BeforeValidator(split_list)]
_Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
# What `generate` reads, by type: transformers' GenerationConfig, and the keys that Whisper adds.
_KINDS: dict[str, tuple[Any, str]] = {
    "true or false": (
        bool,
        "do_sample use_cache use_mtp renormalize_logits remove_invalid_values token_healing output_attentions "
        "output_hidden_states output_scores output_logits return_dict_in_generate is_assistant disable_compile "
        "low_memory is_multilingual condition_on_prev_tokens",
    ),
    "a whole number": (
        _Integer,
        "max_length max_new_tokens min_length min_new_tokens num_beams num_beam_groups top_k no_repeat_ngram_size "
        "encoder_no_repeat_ngram_size num_return_sequences max_cache_len pad_token_id bos_token_id forced_bos_token_id "
        "num_assistant_tokens prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit "
        "assistant_lookbehind target_lookbehind prefill_chunk_size no_timestamps_token_id prev_sot_token_id "
        "max_initial_timestamp_index",
    ),
    "a number": (
        _Number,
        "max_time temperature top_p min_p top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty length_penalty "
        "encoder_repetition_penalty guidance_scale penalty_alpha diversity_penalty assistant_confidence_threshold "
        "assistant_ensemble_weight compression_ratio_threshold logprob_threshold no_speech_threshold",
    ),
    "a token's id, or a list of ids": (_Integer | _Ids, "eos_token_id forced_eos_token_id decoder_start_token_id"),
    "a list of tokens' ids": (_Ids, "suppress_tokens begin_suppress_tokens"),
    "text, or a list of texts": (str | _Texts, "stop_strings"),
    "true, false or never": (bool | Literal["never"], "early_stopping"),
    "true, false or word": (bool | Literal["word"], "return_timestamps"),
    "transcribe or translate": (Literal["transcribe", "translate"], "task"),
    "text": (str, "language cache_implementation num_assistant_tokens_schedule speculation_type"),
    "a list or a table, in JSON": (
        list[JsonValue] | dict[str, JsonValue],
        "bad_words_ids force_words_ids constraints sequence_bias exponential_decay_length_penalty cache_config "
        "watermarking_config compile_config continuous_batching_config forced_decoder_ids alignment_heads lang_to_id "
        "task_to_id",
    ),
    "low, high or a list of layers": (Literal["low", "high"] | _Ids, "dola_layers"),
}
GENERATION_KINDS = {key: kind for kind, (_, keys) in _KINDS.items() for key in keys.split()}
_SAME_BUT_FOR_A_TYPO = 0.92


def with_typed_settings(recipe: Recipe) -> Recipe:
    refuse_repeated(recipe.labels or [], "labels", "entry")
    return recipe.model_copy(update={"generation": {key: _typed(key, v) for key, v in recipe.generation.items()}})


def _typed(key: str, value: JsonValue) -> Any:
    if key not in GENERATION_KINDS:
        advice = did_you_mean(key, GENERATION_KINDS) or " Put a model's own key in its generation_config.json."
        raise InputError(f"generation.{key} is not a setting of `generate`, so it would do nothing.{advice}")
    if value is None or value == "none":
        return None
    try:
        return TypeAdapter(_KINDS[GENERATION_KINDS[key]][0]).validate_python(value)
    except ValidationError:
        raise InputError(f"generation.{key} is {value!r}. Give {GENERATION_KINDS[key]}.") from None


def refuse_misspelt_config(stated: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """Raises for a key that the config lacks and nearly has. Others may be defaults that the file leaves out."""
    known = {**config, **(config.get("text_config") or {})}
    for key, value in stated.items():
        if isinstance(value, dict) and isinstance(known.get(key), dict):
            refuse_misspelt_config(value, known[key])
        elif key not in known and not key.endswith("_token_id") and not key.isdigit():
            for close in difflib.get_close_matches(key, list(known), n=1, cutoff=_SAME_BUT_FOR_A_TYPO):
                raise InputError(f"The config has no {key}, so setting it would do nothing. Did you mean '{close}'?")
