"""T5's reference model and its runtimes: the stock class, and the release's own class where it has one."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from hubtool.common.workers import TENSORFLOW, Worker
from hubtool.models.behaviour import GENERATION, SETTINGS, STOP_TOKENS
from hubtool.models.inputs import PAST_EVERY_BUCKET, padded_row, token_batch
from hubtool.models.running import run_model
from hubtool.models.stock import StockClass
from hubtool.routes.tensorflow.shipped_code import has_code_to_run
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.t5.reference import run_t5
from hubtool.routes.tensorflow.tokenizer_check import TokenizerKind, WithShippedTokenizer, expected_ids
from hubtool.verification.base import Artifact, Expected, Reference, Run, Runtime, Samples

_WITHOUT_CROSS_BIAS = "logits_without_cross_attention_bias"
_UNUSED = ("EncDecAttention.relative_attention_bias",)


@dataclass(frozen=True)
class T5Reference(Reference):
    worker: ClassVar[Worker] = TENSORFLOW

    source: TfSource
    trained_with: str
    tokenizer: TokenizerKind | None
    lowercase: bool
    token_ids: dict[str, int]

    @property
    def title(self) -> str:
        return "a TensorFlow forward pass over the original checkpoint"

    def run(self) -> Expected:
        source = self.source
        texts, facts = expected_ids(source, self.tokenizer, lowercase=self.lowercase, is_encoder=False)
        vocab_size, pad_id = source.matrix_shape("shared/embedding")[0], self.token_ids["pad_token_id"]
        ids, mask = padded_row(1, vocab_size, PAST_EVERY_BUCKET, pad_id)
        decoder_ids = token_batch(2, vocab_size, PAST_EVERY_BUCKET, pad_id)[0][:1]
        inputs = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": decoder_ids}
        runs = run_t5(source.checkpoint.prefix, source.config, source.gin_file, self.trained_with, inputs)
        run = runs.plain
        if runs.with_cross_bias:
            run = replace(run, outputs=runs.with_cross_bias.outputs | {_WITHOUT_CROSS_BIAS: run.outputs["logits"]})
        facts |= {
            SETTINGS: {"layer_norm_epsilon": 1e-6, "relative_attention_max_distance": 128},
            GENERATION: {"decoder_start_token_id": self.token_ids["decoder_start_token_id"]},
            STOP_TOKENS: [self.token_ids["eos_token_id"]],
        }
        checks = ("The inputs covered padding and every relative-position bucket.",)
        return Expected(Samples(inputs, texts), replace(run, facts=facts), checks=checks)


@dataclass(frozen=True)
class _StockT5(WithShippedTokenizer):
    lacks_cross_bias: bool = False

    def outputs(self, model: Any, artifact: Artifact, samples: Samples) -> Run:
        run = run_model(model, samples.inputs)
        if self.lacks_cross_bias:
            run.outputs[_WITHOUT_CROSS_BIAS] = run.outputs.pop("logits")
        return run


@dataclass(frozen=True)
class _OwnT5(WithShippedTokenizer):
    def applies_to(self, artifact: Artifact) -> bool:
        return has_code_to_run(artifact.folder, "config.json", trusted=self.trusted)

    def outputs(self, model: Any, artifact: Artifact, samples: Samples) -> Run:
        return Run(outputs={"logits": run_model(model, samples.inputs).outputs["logits"]})

    def facts(self, model: Any, config: Any, artifact: Artifact, samples: Samples) -> dict[str, Any]:
        return {}  # they are the stock class's


def t5_runtimes(*, has_cross_bias: bool, trusted: bool) -> tuple[Runtime, ...]:
    return (
        _StockT5(StockClass("AutoModelForSeq2SeqLM"), _UNUSED, trusted, lacks_cross_bias=has_cross_bias),
        _OwnT5(StockClass("AutoModelForSeq2SeqLM", trust_remote_code=True), _UNUSED, trusted),
    )
