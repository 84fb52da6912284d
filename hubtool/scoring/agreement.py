"""How closely an embedding model or a reranker agrees with the trained model. The samples need no labels."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.common.errors import InputError
from hubtool.models import sentences
from hubtool.release.scores import AGREEMENT
from hubtool.scoring.base import Predictor, Sample, Task
from hubtool.scoring.classification import SINGLE_TEXTS, TEXT_PAIRS, tokenized
from hubtool.scoring.rows import ChosenRows

_PAIRS = [
    *(("query", other) for other in ("passage", "document", "answer", "positive", "text")),
    ("question", "answer"),
    ("anchor", "positive"),
    *TEXT_PAIRS,
]


class Embeddings(Task):
    compares_with_trained = True

    def samples(self, chosen: ChosenRows, scratch: Path) -> list[Sample]:
        sentences.require_library()
        columns, tokenizer = chosen.first_present([*_PAIRS, *SINGLE_TEXTS]), self.files.tokenizer()
        stated = self.files.json("sentence_bert_config.json").get("max_seq_length")
        limit = min(self.files.longest_input(), stated or self.files.longest_input())
        prompt = sentences.default_prompt(self.files.json(sentences.SETTINGS_FILE))
        room = limit - len(tokenizer(prompt)["input_ids"])
        samples = []
        for row in chosen.rows:
            for text in map(row.text, columns):  # each is cut here, since llama.cpp would refuse a long one
                offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
                is_cut = len(offsets) > room
                samples.append(Sample(row.number, text[: offsets[room - 1][1]] if is_cut else text, is_cut=is_cut))
        return samples

    def predict(self, predictor: Predictor, inputs: Sequence[Any]) -> Iterator[Any]:
        return predictor.embeddings(inputs)

    def metrics(self, samples: Sequence[Sample], results: Sequence[Any], trained: Sequence[Any]) -> dict[str, float]:
        """Returns the mean cosine between a text's two vectors."""
        first, second = np.array(results, np.float64), np.array(trained, np.float64)
        cosines = (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
        return {AGREEMENT: float(cosines.mean())}


class Reranking(Task):
    compares_with_trained = True

    def samples(self, chosen: ChosenRows, scratch: Path) -> list[Sample]:
        columns = chosen.first_present(_PAIRS)
        if len(chosen.rows) < 2:
            raise InputError("A reranker is scored by the order of its scores, so it needs at least two samples.")
        inputs = {row.number: tokenized(self.files, row, columns, scratch) for row in chosen.rows}
        return [Sample(number, path, is_cut=is_cut) for number, (path, is_cut) in inputs.items()]

    def predict(self, predictor: Predictor, inputs: Sequence[Any]) -> Iterator[Any]:
        return (logits.item() for logits in predictor.logits(inputs))

    def metrics(self, samples: Sequence[Sample], results: Sequence[Any], trained: Sequence[Any]) -> dict[str, float]:
        """Returns how often two samples are in the same order as the trained model puts them."""
        first, second, count = np.array(results), np.array(trained), len(samples)
        same = sum(np.sum(np.sign(first[:i] - first[i]) == np.sign(second[:i] - second[i])) for i in range(count))
        return {AGREEMENT: float(same) / (count * (count - 1) / 2)}
