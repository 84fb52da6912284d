"""Starts a private llama-server on loopback, and makes the verifier's requests to it."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2
import numpy as np

from hubtool.common.cores import core_count
from hubtool.common.errors import CheckFailed, summary_of
from hubtool.formats.gguf.llama_programs import SERVER, Running, started
from hubtool.tensors.lazy import Array

CONTEXT_TOKENS = 1024
_HOST = "127.0.0.1"
_POLL_SECONDS = 0.02
_CERTAIN = 1e9
# On a GPU, with flash attention or with a 16-bit cache, even a float32 file is not computed in float32.
_IN_FLOAT32 = ("--device", "none", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")
_NOTHING_ELSE = (
    "--offline",
    "--no-webui",
    "--no-slots",
    "--no-warmup",
    "--no-repack",
    "--fit",
    "off",
    "--cache-ram",
    "0",
)


class Refused(CheckFailed):
    """The server is running, and could not do what was asked."""


class Server:
    def __init__(self, client: httpx2.Client, running: Running) -> None:
        self._client, self._running = client, running
        sizes = self._ask("/v1/models")["data"][0]["meta"]
        self.vocab_size: int = sizes["n_vocab"]
        self.context_length: int = sizes["n_ctx_train"]
        # A drawn token that is part of a character is held back, and its probabilities with it.
        self._whole_token = self.tokenize("a", add_special=False)[-1]

    def _ask(self, path: str, **body: object) -> Any:
        try:
            response = self._client.post(path, json=body) if body else self._client.get(path)
        except httpx2.TransportError:
            self._running.process.kill()
            raise CheckFailed(f"llama.cpp could not run the file: {self._running.failure()}.") from None
        if response.is_error:
            raise Refused(f"llama.cpp could not answer {path}: {summary_of(ValueError(response.text))}")
        return response.json()

    def tokenize(self, text: str, *, add_special: bool = True) -> list[int]:
        return list(self._ask("/tokenize", content=text, add_special=add_special, parse_special=True)["tokens"])

    def render(self, request: Mapping[str, object]) -> str:
        """Returns the prompt for a request to /v1/chat/completions."""
        return str(self._ask("/apply-template", **request)["prompt"])

    def embeddings(self, texts: Sequence[str]) -> Array:
        return np.array([self._ask("/v1/embeddings", input=text)["data"][0]["embedding"] for text in texts])

    def likeliest_after_picture(self, prompt: str, png_in_base64: str, count: int) -> dict[int, float]:
        """The prompt is one that `render` gave for a chat with a picture."""
        return self._likeliest({"prompt_string": prompt, "multimodal_data": [png_in_base64]}, count)

    def stop_tokens(self) -> set[int]:
        """Returns the stop tokens. With `ignore_eos`, the server masks each one and lists them in its settings."""
        settings = self._sample([self._whole_token], ignore_eos=True)["generation_settings"]
        return {entry["token"] for entry in settings["logit_bias"] if entry["bias"] is None}

    def likeliest(self, ids: Sequence[int], count: int) -> dict[int, float]:
        """Returns the log-probabilities of the `count` likeliest tokens to follow `ids`."""
        return self._likeliest(list(map(int, ids)), count)

    def _likeliest(self, prompt: object, count: int) -> dict[int, float]:
        drawn = self._sample(prompt, n_probs=min(count, self.vocab_size))
        entries = drawn["completion_probabilities"][0]["top_logprobs"]
        return {entry["id"]: np.nan if entry["logprob"] is None else entry["logprob"] for entry in entries}

    def log_probabilities(self, ids: Sequence[int]) -> Array:
        values, likeliest = np.full(self.vocab_size, np.nan), self.likeliest(ids, self.vocab_size)
        values[list(likeliest)] = list(likeliest.values())
        return values

    def _sample(self, prompt: object, **options: object) -> Any:
        forced = {"logit_bias": [[self._whole_token, _CERTAIN]], "samplers": ["top_k"], "top_k": 1}
        return self._ask("/completion", prompt=prompt, n_predict=1, **forced, **options)


@contextmanager
def serving(model: Path, *flags: str | Path) -> Iterator[Server]:
    # It goes in the environment, since any user can read a command line. The server logs its last four characters.
    key = secrets.token_hex(32) + "-hubtool"
    place = ("--model", model.absolute(), "--host", _HOST, "--port", "0")
    size = ("--ctx-size", str(CONTEXT_TOKENS), "--threads", str(core_count()), "--poll", "0", "--parallel", "1")
    with (
        started(
            SERVER, *place, *size, *_IN_FLOAT32, *_NOTHING_ELSE, "--jinja", *flags, settings={"LLAMA_API_KEY": key}
        ) as running,
        httpx2.Client(headers={"Authorization": f"Bearer {key}"}, timeout=None, trust_env=False) as client,
    ):
        while not _is_ready(client, running):
            if running.process.poll() is not None:
                advice = " Upgrade llama.cpp." if "unknown model architecture" in running.failure() else ""
                raise CheckFailed(f"llama.cpp could not load the file: {running.failure()}.{advice}")
            time.sleep(_POLL_SECONDS)
        yield Server(client, running)


def _is_ready(client: httpx2.Client, running: Running) -> bool:
    with suppress(httpx2.TransportError):
        if address := running.address():
            client.base_url = httpx2.URL(f"http://{address}")
            return client.get("/health").is_success
    return False
