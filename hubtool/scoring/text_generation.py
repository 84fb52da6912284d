"""The loss of a language model on samples in trl's forms, which are tokenized as its SFTTrainer does."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError, summary_of
from hubtool.common.workers import TORCH
from hubtool.models.behaviour import token_list
from hubtool.release.scores import LOSS
from hubtool.scoring.base import Predictor, Sample, Task, Tokens, run
from hubtool.scoring.rows import ChosenRows, Columns, Row

_PAIR, _MESSAGES, _TEXT = ("prompt", "completion"), ("messages",), ("text",)
_NOTICEABLE_LOSS = 0.01  # for each token
Message = dict[str, Any]


@dataclass(frozen=True)
class _Question:
    text: str
    tokens: Tokens
    """All that comes before the last answer."""


class TextGeneration(Task):
    def samples(self, chosen: ChosenRows, scratch: Path) -> list[Sample]:
        is_seq2seq = bool(self._decoder_start())
        form = chosen.first_present([_PAIR] if is_seq2seq else [_PAIR, _MESSAGES, _TEXT])
        if {"image", "images"} & set(chosen.columns):
            raise InputError(f"{chosen.origin} has pictures, and hubtool scores a chat model only on text.")
        tokenizer, limit = self.files.tokenizer(), self.files.longest_input()
        samples = [
            self._for_seq2seq(row, tokenizer, limit) if is_seq2seq else _for_decoder(row, form, tokenizer, limit)
            for row in chosen.rows
        ]
        return sorted(samples, key=lambda sample: len(sample.input.ids))  # so that batches need little padding

    def predict(self, predictor: Predictor, inputs: Sequence[Any]) -> Iterator[Any]:
        return predictor.losses(inputs)

    def metrics(self, samples: Sequence[Sample], results: Sequence[Any], trained: Sequence[Any]) -> dict[str, float]:
        return {LOSS: math.fsum(results) / sum(len(sample.input.scored) for sample in samples)}

    def distances(self, samples: Sequence[Sample], results: Sequence[Any], trained: Sequence[Any]) -> list[float]:
        gaps = [
            abs(result - wanted) / len(sample.input.scored) if sample.target else 0
            for sample, result, wanted in zip(samples, results, trained, strict=True)
        ]
        return [gap if gap >= _NOTICEABLE_LOSS else 0 for gap in gaps]

    def answers(self, predictor: Predictor, samples: Sequence[Sample], results: Sequence[Any], title: str) -> list[str]:
        settings = self.files.json("generation_config.json") or self.files.json("config.json")
        prompts, stops = [sample.target.tokens for sample in samples], token_list(settings.get("eos_token_id"))
        answers = run(
            predictor, partial(predictor.answers, prompts, stops), len(prompts), f"Getting answers from {title}"
        )
        return TORCH.call(self._decoded, answers)

    def shown(self, sample: Sample) -> str:
        return str(sample.target.text)

    def _decoded(self, answers: list[list[int]]) -> list[str]:
        return [self.files.tokenizer().decode(ids, skip_special_tokens=True) for ids in answers]

    def _decoder_start(self) -> list[int]:
        config = self.files.json("config.json")
        return token_list(config.get("decoder_start_token_id")) if config.get("is_encoder_decoder") else []

    def _for_seq2seq(self, row: Row, tokenizer: Any, limit: int) -> Sample:
        prompt, completion = row.text("prompt"), row.text("completion")
        encoder_ids = tokenizer(prompt, truncation=True, max_length=limit)["input_ids"]
        ids = [*self._decoder_start(), *tokenizer(text_target=completion)["input_ids"]]
        is_cut = len(ids) > limit or len(tokenizer(prompt)["input_ids"]) > limit
        tokens = Tokens(ids[:limit], list(range(1, min(len(ids), limit))), encoder_ids)
        return Sample(row.number, tokens, _Question(prompt, Tokens(ids[:1], [], encoder_ids)), is_cut)


def _for_decoder(row: Row, form: Columns, tokenizer: Any, limit: int) -> Sample:
    end, question = tokenizer.eos_token or "", None
    if form == _TEXT:
        ids = tokenizer(row.text("text").removesuffix(end) + end)["input_ids"]
        scored = list(range(len(ids)))
    elif form == _MESSAGES or _as_messages(row.values["prompt"]):
        ids, scored, question = _chat(row, form, tokenizer)
    else:
        question = row.text("prompt")
        ids = tokenizer(question + row.text("completion", may_be_empty=True).removesuffix(end) + end)["input_ids"]
        scored = list(range(_shared_start(tokenizer(question)["input_ids"], ids), len(ids)))
    tokens = _within(limit, ids, scored)
    if not tokens.scored:
        raise row.error("has no answer to score. Add one, or remove the row.")
    last_answer = max(set(tokens.scored) - {position + 1 for position in tokens.scored})
    asked = _Question(question, Tokens(tokens.ids[:last_answer], [])) if question is not None else None
    return Sample(row.number, tokens, asked, is_cut=len(ids) > limit)


def _within(limit: int, ids: list[int], scored: list[int]) -> Tokens:
    """Cuts the end off a long sample. If that would leave little of the answer, it cuts the prompt's start too."""
    dropped = max(0, min(len(ids) - limit, min(scored, default=0) - 3 * limit // 4))
    kept = [*ids[:1], *ids[1 + dropped :]][:limit]  # many models need their first token
    return Tokens(kept, [position - dropped for position in scored if 0 < position - dropped < len(kept)])


def _chat(row: Row, form: Columns, tokenizer: Any) -> tuple[list[int], list[int], str]:
    """Returns a chat's tokens, the positions of the assistant's turns, and the message before the last of those."""
    parts = [_as_messages(row.values[column]) for column in form]
    if not all(parts):
        raise row.error(f"has no list of messages, each with a role and content, under '{form[-1]}'. Fix the row.")
    if not tokenizer.chat_template:
        raise InputError(
            "The samples are chats, and the model has no chat template. Save them as prompt and completion."
        )
    messages = [message for part in parts for message in part]
    first = len(parts[0]) if form == _PAIR else 1
    turns = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
    if not turns:
        raise row.error("has no answer from the role 'assistant'. Add one, or remove the row.")

    def encoded(count: int, *, asks: bool = False) -> list[int]:
        options = {"tools": _from_json(row.values.get("tools")), **(row.values.get("chat_template_kwargs") or {})}
        try:
            return list(
                tokenizer.apply_chat_template(messages[:count], add_generation_prompt=asks, **options).input_ids
            )
        except Exception as error:  # a template raises what it likes
            raise row.error(f"is refused by the chat template: {summary_of(error, 200)}. Fix the row.") from None

    ids, scored = encoded(turns[-1] + 1), list[int]()
    for turn in turns:
        answered = encoded(turn + 1)
        if answered == ids[: len(answered)]:  # some templates rewrite earlier answers, which then do not count
            scored += range(_shared_start(encoded(turn, asks=True), ids), len(answered))
    return ids, scored, str(messages[turns[-1] - 1].get("content", ""))


def _from_json(value: Any) -> Any:
    """A CSV file holds a list as JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        return None
    return value


def _as_messages(value: Any) -> list[Message]:
    """Returns the messages without the empty keys that Arrow adds, or [] if the value is anything else."""
    listed = _from_json(value)
    if not isinstance(listed, list) or not all(isinstance(each, dict) and each.get("role") for each in listed):
        return []
    return [{key: part for key, part in each.items() if part is not None} for each in listed]


def _shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = zip(first, second, strict=False)
    return next((index for index, (one, other) in enumerate(pairs) if one != other), min(len(first), len(second)))
