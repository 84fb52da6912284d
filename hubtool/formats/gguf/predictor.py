"""A GGUF file's predictions on the user's samples, through llama-server."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from hubtool.common.workers import Worker
from hubtool.formats.gguf.llama_server import Server, serving
from hubtool.scoring.base import ANSWER_TOKENS, MOST_TOKENS, Predictor, Tokens
from hubtool.tensors.lazy import Array

_ROOM_FOR_A_SAMPLE = ("--ctx-size", str(2 * MOST_TOKENS))
_LEAST_LOG_PROBABILITY = math.log(1e-45)  # the server's float32 probabilities end here


@dataclass(frozen=True)
class InLlamaCpp(Predictor):
    worker: ClassVar[Worker | None] = None

    file: Path
    embedding_prompt: str

    def losses(self, texts: Sequence[Tokens]) -> Iterator[float]:
        """The server gives probabilities only for the next token, and keeps its state from one request to the next."""
        with serving(self.file, *_ROOM_FOR_A_SAMPLE) as server:
            for text in texts:
                yield -math.fsum(_log_probability(server, text.ids[:at], text.ids[at]) for at in text.scored)

    def answers(self, prompts: Sequence[Tokens], stop_tokens: Sequence[int]) -> Iterator[list[int]]:
        with serving(self.file, *_ROOM_FOR_A_SAMPLE) as server:
            for prompt in prompts:
                answer: list[int] = []
                while len(answer) < min(ANSWER_TOKENS, server.context_length - len(prompt.ids)):
                    (token,) = server.likeliest([*prompt.ids, *answer], 1)
                    if token in stop_tokens:
                        break
                    answer.append(token)
                yield answer

    def embeddings(self, texts: Sequence[str]) -> Iterator[Array]:
        with serving(self.file, *_ROOM_FOR_A_SAMPLE, "--embedding", "--ubatch-size", str(2 * MOST_TOKENS)) as server:
            for text in texts:
                yield server.embeddings([self.embedding_prompt + text])[0]


def _log_probability(server: Server, before: Sequence[int], token: int) -> float:
    """Listing every token's probability takes a second, so the likeliest few are tried first."""
    for count in (64, 4096, server.vocab_size):
        found = server.likeliest(before, count).get(token)
        if found is not None:
            return found if found > _LEAST_LOG_PROBABILITY else _LEAST_LOG_PROBABILITY
    return _LEAST_LOG_PROBABILITY
