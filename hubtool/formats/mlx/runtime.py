"""In a worker: mlx-lm's converter, and a language model as mlx-lm and transformers run it."""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.models import behaviour
from hubtool.scoring.base import ANSWER_TOKENS, Predictor, Tokens
from hubtool.verification.base import Artifact, Expected, Run, Runtime, Samples
from hubtool.verification.recorded import Replay

LIBRARY = "mlx-lm"
_TOKENS = 32  # MLX is slow on a CPU


def has_model_type(model_type: str) -> bool:
    from mlx_lm.utils import MODEL_REMAPPING

    name = MODEL_REMAPPING.get(model_type, model_type)
    return name.isidentifier() and find_spec(f"mlx_lm.models.{name}") is not None


def convert(source: Path, target: Path, bits: int | None) -> None:
    import mlx.core as mx
    import mlx_lm

    mx.set_default_device(mx.cpu)  # for the same bytes on a Mac
    with redirect_stdout(io.StringIO()):
        mlx_lm.convert(str(source), str(target), quantize=bool(bits), q_bits=bits)


def in_transformers(model: Replay, stop_tokens: list[int]) -> Expected:
    tokenizer = behaviour.load_tokenizer(model.artifact.folder, None, trust_remote_code=False)
    inputs = {"input_ids": np.array([tokenizer(behaviour.PROSE)["input_ids"][:_TOKENS]])}
    logits, texts = model.runtime.replay(model.artifact, inputs)["logits"], behaviour.texts_for(tokenizer)
    facts = _facts(tokenizer, texts) | {behaviour.STOP_TOKENS: sorted(stop_tokens)}
    return Expected(Samples(inputs | {"stops": stop_tokens}, texts), Run(outputs={"logits": logits}, facts=facts))


def _facts(tokenizer: Any, texts: tuple[str, ...]) -> dict[str, Any]:
    from jinja2 import TemplateError

    facts: dict[str, Any] = {behaviour.TOKEN_IDS: {text: list(tokenizer.encode(text)) for text in texts}}
    for name, chat in behaviour.CONVERSATIONS.items() if tokenizer.chat_template else ():
        try:  # mlx-lm switches thinking on unless it is told
            prompt = tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, enable_thinking=True
            )
        except TemplateError:
            prompt = "refused"
        facts.setdefault(behaviour.CHAT_TEMPLATE, {})[name] = prompt
    return facts


@dataclass(frozen=True)
class MlxLm(Runtime):
    @property
    def library(self) -> str:
        return LIBRARY

    def check_names(self, artifact: Artifact) -> None:
        from mlx_lm.utils import load_model

        load_model(artifact.folder, lazy=True)

    def run(self, artifact: Artifact, samples: Samples) -> Run:
        import mlx.core as mx

        model, tokenizer = _in_float32(artifact.folder)
        logits = np.array(model(mx.array(samples.inputs["input_ids"])))
        # It also stops at the tokenizer's own end token, which does no harm.
        stops = set(tokenizer.eos_token_ids) - ({tokenizer.eos_token_id} - set(samples.inputs["stops"]))
        facts: dict[str, Any] = (
            {behaviour.CHAT_TEMPLATE: {}} | _facts(tokenizer, samples.texts) | {behaviour.STOP_TOKENS: sorted(stops)}
        )
        return Run(outputs={"logits": logits}, facts=facts)


@dataclass(frozen=True)
class InMlx(Predictor):
    folder: Path

    def losses(self, texts: Sequence[Tokens]) -> Iterator[float]:
        import mlx.core as mx
        from mlx.nn.losses import cross_entropy

        model, _ = _in_float32(self.folder)
        for text in texts:
            ids, scored = mx.array(text.ids), mx.array(text.scored)
            yield cross_entropy(model(ids[None])[0, scored - 1], ids[scored], reduction="sum").item()

    def answers(self, prompts: Sequence[Tokens], stop_tokens: Sequence[int]) -> Iterator[list[int]]:
        import mlx_lm

        model, tokenizer = _in_float32(self.folder)
        for prompt in prompts:
            steps = mlx_lm.stream_generate(model, tokenizer, prompt.ids, max_tokens=ANSWER_TOKENS)
            yield [step.token for step in steps if step.token not in stop_tokens]


def _in_float32(folder: Path) -> tuple[Any, Any]:
    import mlx.core as mx
    import mlx_lm

    mx.set_default_device(mx.cpu)
    model, tokenizer = mlx_lm.load(str(folder), lazy=True)[:2]
    model.set_dtype(mx.float32)
    return model, tokenizer
