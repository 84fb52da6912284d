"""The card's facts for a transformers model: a merged adapter, a full checkpoint or a sentence embedder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hubtool.cards.carried import InheritedCard
from hubtool.cards.examples import sentence_example, transformers_example
from hubtool.cards.facts import CardFacts
from hubtool.cards.metadata import words
from hubtool.cards.tasks import purpose_of, task_of
from hubtool.common.errors import first_few
from hubtool.release.manifest import LoaderRecord

_SENTENCE_TASKS = {
    "SentenceTransformer": "sentence-similarity",
    "SparseEncoder": "feature-extraction",
    "CrossEncoder": "text-ranking",
}
_SENTENCE_TITLES = {
    "SentenceTransformer": "Sentence embedding model",
    "SparseEncoder": "Sparse embedding model",
    "CrossEncoder": "Reranker",
}
LOADS_IN = "Loads in"
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")
_WHISPER_FRAMES_PER_SECOND = 50
_LABELS_SHOWN = 12


@dataclass(frozen=True, kw_only=True)
class ReleasedModel:
    class_name: str
    loader: LoaderRecord
    config: dict[str, Any]
    files: Mapping[str, bytes]
    """The release's small files."""
    has_class_of_base: bool
    oldest_reader: str
    """The oldest version of transformers that is known to load it."""
    has_seen_pictures: bool
    """Whether training may have shown it pictures, if it takes them."""


def card_facts(model: ReleasedModel, carried: InheritedCard, template: str, **values: object) -> CardFacts:
    """Returns the facts for the model's card. `values` are the route's own variables for `template`."""
    config, files, row = model.config, model.files, task_of(model.class_name, model.config)
    task = row.tag if row else None
    rows = {"Architecture": model.class_name} | _table(task, model)
    title = f"Fine-tuned {config.get('model_type', 'transformers')} model"
    if model.loader.library == "sentence-transformers":
        title = _SENTENCE_TITLES[model.loader.name] + (f" based on {carried.base}" if carried.base else "")
        prompts = _json(files, "config_sentence_transformers.json").get("prompts")
        is_for_search = isinstance(prompts, dict) and bool(prompts.get("query"))
        task = _SENTENCE_TASKS[model.loader.name]
        example = sentence_example(model.loader.name, carried.metadata.get("widget"), is_for_search=is_for_search)
    else:
        rows[LOADS_IN] = f"transformers {model.oldest_reader} or later"
        is_chat = "chat_template.jinja" in files or "chat_template.json" in files
        is_chat = is_chat or bool(_json(files, "tokenizer_config.json").get("chat_template"))
        is_seq2seq = bool(config.get("is_encoder_decoder")) or "decoder_start_token_id" in config
        is_seq2seq = is_seq2seq and not model.class_name.endswith(("ForCausalLM", "LMHeadModel"))
        example = transformers_example(
            row, files, is_chat=is_chat, is_seq2seq=is_seq2seq, with_picture=model.has_seen_pictures
        )
        if example.task == "automatic-speech-recognition" and (spoken := speech_settings(files)):
            example = replace(
                example, code=example.code.replace('.wav")', f'.wav", generate_kwargs={json.dumps(spoken)})')
            )
        if model.has_class_of_base and example.kind != "pipeline":  # the class cannot tell translation from summary
            task = carried.task_of_base or task
    metadata = carried.metadata | {"library_name": model.loader.library}
    metadata["pipeline_tag"] = next(iter(words(metadata.get("pipeline_tag"))), task)
    values |= {
        "base": carried.base,
        "purpose": task and purpose_of(task),
        "auto_class": model.loader.name,
        "remote_code": model.loader.trust_remote_code,
        "example": example,
    }
    return CardFacts(template, title, metadata, values, carried.prose, rows, front_matter=carried.front_matter)


def speech_settings(files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns the language and the task that a Whisper release is set to, or {} if it detects the language."""
    generation = _json(files, "generation_config.json")
    found = {key: str(generation.get(key)) for key in ("language", "task")}
    return found if found["language"].isalpha() and all(map(generation.get, found)) and found["task"].isalpha() else {}


def _table(task: str | None, model: ReleasedModel) -> dict[str, str]:
    config, files = model.config, model.files
    text = config.get("text_config") or config
    lengths = [next((text[key] for key in _LENGTH_KEYS if key in text), None)]
    if "modules.json" in files or str(text.get("model_type")).endswith(("roberta", "camembert", "mpnet")):
        # These cut their input shorter than their table of positions.
        lengths.append(_json(files, "tokenizer_config.json").get("model_max_length"))
        lengths.append(_json(files, "sentence_bert_config.json").get("max_seq_length"))
    rows = {}
    if known := [length for length in lengths if isinstance(length, int) and 0 < length < 1 << 32]:
        rows["Context length"] = f"{min(known):,} tokens"
    if config.get("model_type") == "whisper" and isinstance(frames := config.get("max_source_positions"), int):
        rows["Context length"] = f"{frames / _WHISPER_FRAMES_PER_SECOND:g} seconds of audio"
    labels = config.get("id2label")
    if str(task).endswith(("classification", "detection", "segmentation")) and isinstance(labels, dict):
        if list(labels.values()) == ["LABEL_0"]:  # what transformers calls the score of a reranker or a reward model
            rows["Output"] = "One score"
        else:
            rows["Labels"] = first_few(map(str, labels.values()), _LABELS_SHOWN)
    return rows


def _json(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError):  # verification reports a broken file, if it runs
        return {}
