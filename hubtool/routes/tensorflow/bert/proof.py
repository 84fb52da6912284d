"""BERT's truth and its loader: the encoder, and each head that the checkpoint has."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from hubtool.gate.pieces import Candidate, Expected, Run, Trial, Truth
from hubtool.models.running import run_model
from hubtool.models.stock import StockClass
from hubtool.models.tokens import token_batch
from hubtool.routes.tensorflow.bert.reference import run_bert
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.tokenizer_check import ExpectedIds, WithShippedTokenizer
from hubtool.runtime.workers import TENSORFLOW, Worker
from hubtool.tensors.lazy import Array

_LONGEST_INPUT = 512
# Each optional output, and the weights that it needs.
_HEADS = {"pooler_output": "bert.pooler.", "mlm_logits": "cls.predictions.", "nsp_logits": "cls.seq_relationship."}


@dataclass(frozen=True)
class BertTruth(Truth):
    worker: ClassVar[Worker] = TENSORFLOW

    source: TfSource
    expected_ids: ExpectedIds

    @property
    def title(self) -> str:
        return "a TensorFlow forward pass over the original checkpoint"

    def run(self) -> Expected:
        source = self.source
        words, positions, types = (
            source.matrix_shape(f"bert/embeddings/{kind}_embeddings")[0] for kind in ("word", "position", "token_type")
        )
        ids, mask = token_batch(1, words, min(positions, _LONGEST_INPUT), 0)
        segments = np.arange(ids.size, dtype=np.int64).reshape(ids.shape) // 3 % types
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}
        run = run_bert(source.checkpoint.prefix, source.config_file, source.recipe.shapes, inputs)
        return Expected(
            Trial(inputs, self.expected_ids.texts),
            replace(run, facts=self.expected_ids.facts()),
            checks=(f"The inputs covered padding, every segment and {ids.shape[1]} positions.",),
        )


@dataclass(frozen=True)
class BertLoader(WithShippedTokenizer):
    stock: StockClass = StockClass("BertForPreTraining")  # noqa: RUF009
    may_ignore: tuple[str, ...] = ("position_ids",)

    def stock_for(self, candidate: Candidate) -> StockClass:
        absent = (head for head in _HEADS.values() if not any(head in f"bert.{name}" for name in candidate.tensors))
        return replace(self.stock, may_lack=tuple(absent))

    def outputs(self, model: Any, candidate: Candidate, trial: Trial) -> Run:
        outputs: dict[str, Array] = {}

        def keep_encoder_outputs(module: object, args: object, result: dict[str, Any]) -> None:
            outputs.update({name: np.asarray(result[name]) for name in ("last_hidden_state", "pooler_output")})

        model.bert.register_forward_hook(keep_encoder_outputs)
        run = run_model(model, trial.inputs)
        outputs.update(mlm_logits=run.outputs["prediction_logits"], nsp_logits=run.outputs["seq_relationship_logits"])
        absent = self.stock_for(candidate).may_lack
        return replace(run, outputs={name: value for name, value in outputs.items() if _HEADS.get(name) not in absent})
