"""The language that a multilingual model was trained to write. Without it, generation guesses, and often wrongly."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hubtool.checkpoints.recording import Recording, recording_in
from hubtool.common.errors import InputError
from hubtool.common.files import json_among
from hubtool.common.progress import log
from hubtool.models.side_files import carried_paths
from hubtool.models.vocabulary import read_vocabulary
from hubtool.models.whisper_languages import CODES_BY_NAME, code_of
from hubtool.recipes.schema import Recipe

Files = Mapping[str, Path]
_GENERATION, _TOKENIZER = "generation_config.json", "tokenizer_config.json"
_TRANSLATORS = ("m2m_100", "nllb-moe", "mbart")
# The tokens by which NLLB, mBART and M2M100 are told what to write.
_LANGUAGE_TOKEN = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}|__[a-z]{2,3}__")
_FEWEST_LANGUAGES = 2
_TASKS = ("transcribe", "translate")
_ENGLISH_ONLY_VOCABULARY = 51_864


@dataclass(frozen=True)
class Language:
    generation: dict[str, Any] = field(default_factory=dict)
    """The generation settings that make the model write it."""
    code: str | None = None
    """What a card calls it."""
    is_unknown: bool = False
    """Whether the model has many languages, and nothing says if it was trained for one."""

    def applied_to(self, recipe: Recipe) -> Recipe:
        return recipe.model_copy(update={"generation": recipe.generation | self.generation})


def language_of(config: dict[str, Any], class_name: str, recipe: Recipe, own: Files, base: Files) -> Language:
    if not class_name.endswith("ForConditionalGeneration"):
        return Language()
    if config.get("model_type") == "whisper":
        return _of_whisper(config, recipe, own, base)
    return _of_translator(config, recipe, own, base)


def _of_whisper(config: dict[str, Any], recipe: Recipe, own: Files, base: Files) -> Language:
    generation: dict[str, Any] = json_among({**base, **own}, _GENERATION) | recipe.generation
    if generation.get("is_multilingual") is False or config.get("vocab_size") == _ENGLISH_ONLY_VOCABULARY:
        return Language()
    tables = {} if generation.get("lang_to_id") else _tables_from_tokenizer(carried_paths(base, own))
    ids, tasks = ((generation | tables).get(key) or {} for key in ("lang_to_id", "task_to_id"))
    tokens = {index: token for token, index in (ids | tasks).items()}
    recording, tokenizer = recording_in(own), json_among(own, _TOKENIZER)
    saved = _changed_in_training(own, base, _GENERATION)
    _refuse_two_languages(saved, tokenizer, recipe)
    # A base's config.json forces English as a placeholder, so only a prompt that training changed is a sign.
    own_prompt = _changed_in_training(own, base, "config.json").get("forced_decoder_ids") if base else None
    signs = [
        recipe.generation,
        saved,
        tokenizer,
        recording.notes.languages if recording and recording.notes else {},
        _prompted(_recorded_prompt(recording), tokens),
        _prompted(_forced(own_prompt), tokens),
        {"language": recipe.language[0]} if len(recipe.language) == 1 and code_of(recipe.language[0]) else {},
        generation,
        _prompted(_forced(generation.get("forced_decoder_ids")), tokens),
    ]
    sign = next((sign for sign in signs if isinstance(sign.get("language"), str)), None)
    if sign is None or recipe.generation.get("language", "") is None:
        is_left_open = len(recipe.language) >= _FEWEST_LANGUAGES or "language" in recipe.generation
        return Language(is_unknown=bool(ids) and not is_left_open)
    code, as_token = code_of(sign["language"]), f"<|{sign['language'].strip('<|>')}|>"
    if code is None and as_token in ids:  # a language that training added
        return Language(tables | {"language": as_token})
    if code is None or (ids and f"<|{code}|>" not in ids):
        raise InputError(f"This Whisper has no language {sign['language']!r}. Pass --set generation.language=CODE")
    task = next((sign["task"] for sign in signs if sign.get("task") in _TASKS), _TASKS[0])
    log.info(f"Generation will {task} speech as {code}, and not guess the language of each clip")
    return Language(tables | {"language": code, "task": task}, code)


def _changed_in_training(own: Files, base: Files, name: str) -> dict[str, Any]:
    inherited = json_among(base, name)
    return {key: value for key, value in json_among(own, name).items() if value != inherited.get(key)}


def _refuse_two_languages(generation: dict[str, Any], tokenizer: dict[str, Any], recipe: Recipe) -> None:
    first, second = (code_of(str(settings.get("language"))) for settings in (generation, tokenizer))
    if first and second and first != second and "language" not in recipe.generation:
        raise InputError(
            f"The generation config has the language {first}, and the tokenizer has {second}. Say which it was trained "
            f"for, most likely with --set generation.language={second}"
        )


def _tables_from_tokenizer(files: Files) -> dict[str, Any]:
    """Returns what `generate` needs to take a language, for a model whose generation config is too old to have it."""
    ids = read_vocabulary(files).ids
    languages = {token: ids[token] for code in CODES_BY_NAME.values() if (token := f"<|{code}|>") in ids}
    if not languages or not ids.keys() >= {f"<|{name}|>" for name in (*_TASKS, "notimestamps")}:
        return {}
    return {
        "is_multilingual": True,
        "lang_to_id": languages,
        "task_to_id": {task: ids[f"<|{task}|>"] for task in _TASKS},
        "no_timestamps_token_id": ids["<|notimestamps|>"],
    }


def _forced(pairs: Any) -> list[Any]:
    return [pair[-1] for pair in pairs or () if isinstance(pair, list) and pair]


def _recorded_prompt(recording: Recording | None) -> list[int]:
    """Returns the second and third tokens of the recorded decoder's input, where all its rows have the same."""
    tensor = recording.inputs.get("decoder_input_ids") if recording else None
    rows = tensor.whole().reshape(-1, tensor.shape[-1])[:, 1:3] if tensor else None
    return [] if rows is None else [int(column[0]) for column in rows.T if (column == column[0]).all()]


def _prompted(prompt: list[Any], tokens: dict[int, str]) -> dict[str, str]:
    named = [tokens[index] for index in prompt if isinstance(index, int) and index in tokens]
    return {"language" if token.startswith("<|") else "task": token for token in named}


def _of_translator(config: dict[str, Any], recipe: Recipe, own: Files, base: Files) -> Language:
    target = json_among(own, _TOKENIZER).get("tgt_lang")
    if config.get("model_type") not in _TRANSLATORS and not (target and config.get("is_encoder_decoder")):
        return Language()
    files = carried_paths(base, own)
    vocabulary = read_vocabulary(files).ids.items()
    ids = {
        token: index for token, index in vocabulary if _LANGUAGE_TOKEN.fullmatch(token) or token.strip("_") == target
    }
    # The first mBART and PLBart start the decoder with the language. The others force it as the second token.
    is_first = str(json_among(files, _TOKENIZER).get("tokenizer_class")).startswith(
        ("MBartTokenizer", "PLBartTokenizer")
    )
    key = "decoder_start_token_id" if is_first else "forced_bos_token_id"
    saved, inherited = (json_among(each, "config.json") | json_among(each, _GENERATION) for each in (own, base))
    is_saved = saved.get(key) in ids.values() and saved.get(key) != inherited.get(key)
    if not ids or key in recipe.generation or is_saved:
        return Language()
    recording = recording_in(own)
    named = [
        target,
        recording.notes.languages.get("tgt_lang") if recording and recording.notes else None,
        recipe.language[0] if len(recipe.language) == 1 else None,
    ]
    for language in filter(None, named):
        found = [token for token in ids if language in (token, token.strip("_"), token.partition("_")[0])]
        if len(found) == 1:
            log.info(f"Generation will start with {found[0]}, so that the model translates into that language")
            return Language({key: ids[found[0]]})
    return Language(is_unknown=(config | inherited).get(key) not in ids.values())
