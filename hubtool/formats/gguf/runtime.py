"""Runs a GGUF file in llama.cpp, and puts the results to expect in a form that llama.cpp can give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from hubtool.common.workers import Worker
from hubtool.formats.gguf.go_template import Chat
from hubtool.formats.gguf.llama_programs import LIBRARY, version_of_server
from hubtool.formats.gguf.llama_server import Refused, Server, serving
from hubtool.formats.gguf.llama_tokenizer import REQUESTS, TEMPLATE_VARIABLES, SourceTokenizer
from hubtool.formats.gguf.ollama import ExpectedPrompts
from hubtool.models.behaviour import CHAT_TEMPLATE, STOP_TOKENS, TOKEN_IDS
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Artifact, Expected, Run, Runtime, Samples

# The server gives float32 probabilities, and these run out of digits a little further below the top logit than this.
_LOWEST = -70.0

Prompt = tuple[int, ...]


def relative_to_max(logits: Array) -> Array:
    """Subtracts each position's top value, which makes logits and log-probabilities comparable."""
    return np.asarray(np.maximum(logits - logits.max(axis=-1, keepdims=True), _LOWEST))


@dataclass(frozen=True, kw_only=True)
class NextTokens:
    """The source's logits at only a few positions, since the server takes a second or more for each."""

    logits: Mapping[Prompt, Array]
    stop_tokens: Sequence[int]
    named_stops: Sequence[int]
    """The stop tokens that the file's header names."""
    side_files: Path
    vocab_size: int
    strips_as_phi3: bool

    def expected(self) -> Expected:
        tokenizer, logits = self._tokenizer(), np.stack(list(self.logits.values()))
        texts, chats = tokenizer.texts(), tokenizer.chats(tokenizer.requests(), TEMPLATE_VARIABLES)
        facts: dict[str, Any] = {TOKEN_IDS: {text: tokenizer.ids(text) for text in texts}}
        if chats:
            facts[CHAT_TEMPLATE] = chats
        facts[STOP_TOKENS] = self._stops()
        # llama.cpp also stops at special tokens whose names it knows. A file must not add an ordinary one.
        could_stop = {*self.stop_tokens, *(set(self.named_stops) - tokenizer.added.keys())}
        inputs = {"prompts": list(self.logits), "width": logits.shape[1], "chats": list(chats), "stops": could_stop}
        return Expected(Samples(inputs, texts), Run(outputs={"logits": relative_to_max(logits)}, facts=facts))

    def for_ollama(self, chats: Mapping[str, Chat], *, runs_jinja: bool) -> ExpectedPrompts:
        """Returns how transformers prompts the model, with the date as llama-server or a Go template writes it."""
        tokenizer, today = self._tokenizer(), date.today()
        requests = {name: {"messages": chat} for name, chat in chats.items()}
        if runs_jinja:
            prompts = tokenizer.chats(requests, TEMPLATE_VARIABLES | {"date_string": today.strftime("%d %b %Y")})
        else:
            prompts = tokenizer.chats(requests, {}, today=today.isoformat())
        if not tokenizer.has_template:
            prompts = {name: chat[0]["content"] for name, chat in chats.items()}
        counts = {name: len(tokenizer.ids(prompt)) for name, prompt in prompts.items()}
        return ExpectedPrompts(chats, prompts, counts, {tokenizer.text_of(token) for token in self._stops()})

    def _stops(self) -> list[int]:
        return sorted(token for token in self.stop_tokens if 0 <= token < self.vocab_size)

    def _tokenizer(self) -> SourceTokenizer:
        return SourceTokenizer(self.side_files, self.vocab_size, strips_as_phi3=self.strips_as_phi3)


@dataclass(frozen=True)
class LlamaCpp(Runtime):
    worker: ClassVar[Worker | None] = None

    published: Path
    """The file that must load, and whose tokenizer is used."""
    in_float32: Path
    """The file whose logits are compared."""

    @property
    def library(self) -> str:
        return LIBRARY

    def version(self) -> str:
        return version_of_server()

    def check_names(self, artifact: Artifact) -> None:
        with serving(self.published):  # it starts only if the tensors fill the architecture, with none left over
            pass

    def run(self, artifact: Artifact, samples: Samples) -> Run:
        with serving(self.in_float32) as server:
            rows = [server.log_probabilities(prompt)[: samples.inputs["width"]] for prompt in samples.inputs["prompts"]]
        with serving(self.published) as server:
            facts = {
                TOKEN_IDS: {text: server.tokenize(text) for text in samples.texts},
                CHAT_TEMPLATE: {name: _rendered(server, name) for name in samples.inputs["chats"]},
                STOP_TOKENS: sorted(server.stop_tokens() & samples.inputs["stops"]),
            }
        return Run(outputs={"logits": relative_to_max(np.stack(rows))}, facts=facts)


def _rendered(server: Server, chat: str) -> str:
    variables = TEMPLATE_VARIABLES | REQUESTS[chat].get("chat_template_kwargs", {})
    try:
        return server.render(REQUESTS[chat] | {"chat_template_kwargs": variables})
    except Refused as refusal:
        return str(refusal)
