"""The gate for BERT: the encoder and each head that the checkpoint has, against the reference."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hubtool.checkpoints.weights import read_folder
from hubtool.gate.judge import TOLERANCE, Outcome, Run, judge
from hubtool.gate.skeleton import check_keys
from hubtool.gate.stock import StockClass, load
from hubtool.gate.tokens import token_batch
from hubtool.gate.torch_run import run_transformers_model
from hubtool.routes.base import Proof
from hubtool.routes.tensorflow.bert.reference import run_bert
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.tokenizer_check import ExpectedIds, check_tokenizer
from hubtool.runtime.errors import CheckFailed, first_few
from hubtool.runtime.progress import log
from hubtool.runtime.workers import TENSORFLOW, TORCH
from hubtool.tensors.lazy import Array, Tensors

_LONGEST_INPUT = 512
# Each optional output: a variable that shows that the source has it, and the weights that it needs.
_HEADS = {
    "pooler_output": ("bert/pooler/dense/kernel", "bert.pooler."),
    "mlm_logits": ("cls/predictions/output_bias", "cls.predictions."),
    "nsp_logits": ("cls/seq_relationship/output_bias", "cls.seq_relationship."),
}


@dataclass(frozen=True)
class BertProof(Proof):
    source: TfSource
    expected_ids: ExpectedIds

    def _left_out(self, stored: Collection[str]) -> list[str]:
        """Outputs that the source lacks, or whose whole head another tool dropped."""
        return [
            output
            for output, (variable, weights) in _HEADS.items()
            if not self.source.has(variable) or not any(weights in f"bert.{name}" for name in stored)
        ]

    def _stock(self, stored: Collection[str]) -> StockClass:
        return StockClass("BertForPreTraining", may_lack=tuple(_HEADS[output][1] for output in self._left_out(stored)))

    def check_load(self, folder: Path, stored: Tensors) -> None:
        unused = TORCH.call(check_keys, folder, self._stock(stored), {name: t.shape for name, t in stored.items()})
        if unused := [name for name in unused if not name.endswith("position_ids")]:
            raise CheckFailed(f"With this config, BERT has no use for {first_few(unused)}.")

    def check_forward(self, folder: Path, *, is_ours: bool) -> Outcome:
        source, stored = self.source, read_folder(folder)
        words, positions, types = (
            source.matrix_shape(f"bert/embeddings/{kind}_embeddings")[0] for kind in ("word", "position", "token_type")
        )
        ids, mask = token_batch(1, words, min(positions, _LONGEST_INPUT), 0)
        segments = np.arange(ids.size, dtype=np.int64).reshape(ids.shape) // 3 % types
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}
        reference = TENSORFLOW.submit(
            run_bert, source.checkpoint.prefix, source.config_file, source.recipe.shapes, inputs
        )
        actual, expected = TORCH.call(_run_all_heads, folder, self._stock(stored), inputs), reference.result()
        for output in self._left_out(stored):
            if expected.outputs.pop(output, None) is not None:
                lack = f"The source has the weights behind {output}, and the folder does not."
                if is_ours:
                    raise CheckFailed(lack)
                log.warning(lack)
        measures = judge("transformers", expected, actual)
        checks = [
            "Stock transformers against a TensorFlow forward pass over the original checkpoint: "
            + ", ".join(f"`{output}`" for output in expected.outputs)
            + ".",
            f"The inputs covered padding, every segment and {ids.shape[1]} positions.",
            *check_tokenizer(folder, self.expected_ids, is_ours=is_ours, trusted=source.trust_remote_code),
        ]
        return Outcome(TOLERANCE, checks, ["transformers"], measures)


def _run_all_heads(folder: Path, stock: StockClass, inputs: Mapping[str, Array]) -> Run:
    model, outputs = load(folder, stock), {}

    def keep_encoder_outputs(module: object, args: object, result: Mapping[str, Array]) -> None:
        outputs.update({name: np.asarray(result[name]) for name in ("last_hidden_state", "pooler_output")})

    model.bert.register_forward_hook(keep_encoder_outputs)
    run = run_transformers_model(model, inputs)
    heads = {"mlm_logits": run.outputs["prediction_logits"], "nsp_logits": run.outputs["seq_relationship_logits"]}
    return Run(outputs | heads, run.layers)
