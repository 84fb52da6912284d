"""The gate for T5: the stock class, and the release's own class where it has one, against the reference."""

from dataclasses import dataclass
from pathlib import Path

from hubtool.gate.judge import TOLERANCE, Outcome, judge
from hubtool.gate.skeleton import check_keys
from hubtool.gate.stock import StockClass, run_stock
from hubtool.gate.tokens import PAST_EVERY_BUCKET, token_batch
from hubtool.routes.base import Proof
from hubtool.routes.tensorflow.shipped_code import has_code_to_run
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.t5.reference import run_t5
from hubtool.routes.tensorflow.tokenizer_check import ExpectedIds, check_tokenizer
from hubtool.runtime.errors import CheckFailed, first_few
from hubtool.runtime.files import read_json
from hubtool.runtime.progress import log
from hubtool.runtime.workers import TENSORFLOW, TORCH
from hubtool.tensors.lazy import Tensors

_STOCK, _SHIPPED = StockClass("AutoModelForSeq2SeqLM"), StockClass("AutoModelForSeq2SeqLM", trust_remote_code=True)


@dataclass(frozen=True)
class T5Proof(Proof):
    source: TfSource
    trained_with: str
    expected_ids: ExpectedIds
    token_ids: dict[str, int]

    def check_load(self, folder: Path, stored: Tensors) -> None:
        unused = TORCH.call(check_keys, folder, _STOCK, {name: tensor.shape for name, tensor in stored.items()})
        if unused := [name for name in unused if "EncDecAttention.relative_attention_bias" not in name]:
            raise CheckFailed(f"With this config, T5 has no use for {first_few(unused)}.")

    def check_forward(self, folder: Path, *, is_ours: bool) -> Outcome:
        source, trusted = self.source, self.source.trust_remote_code
        has_code = has_code_to_run(folder, "config.json", trusted=trusted)
        vocab_size, pad_id = source.matrix_shape("shared/embedding")[0], self.token_ids["pad_token_id"]
        ids, mask = token_batch(1, vocab_size, PAST_EVERY_BUCKET, pad_id)
        decoder_ids = token_batch(2, vocab_size, PAST_EVERY_BUCKET, pad_id)[0]
        inputs = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": decoder_ids}

        side_files = (source.config_file, source.gin_file)
        reference = TENSORFLOW.submit(run_t5, source.checkpoint.prefix, side_files, self.trained_with, inputs)
        stock = TORCH.submit(run_stock, folder, _STOCK, inputs)
        shipped = TORCH.submit(run_stock, folder, _SHIPPED, inputs) if has_code else None
        expected = reference.result()
        measures = judge("transformers", expected[False], stock.result())
        against = "a TensorFlow forward pass over the original checkpoint"
        checks = [
            f"Stock transformers against {against}" + (", less the cross-attention bias." if True in expected else ".")
        ]
        if shipped:
            measures += judge("shipped class", expected.get(True, expected[False]), shipped.result())
            checks.insert(0, f"This release's modeling file against {against}, as trained.")
        elif True in expected:
            lack = "The folder has no code for bert4keras's cross-attention bias, so it is not the model as trained."
            if is_ours:
                raise CheckFailed(lack)
            log.warning(lack)
        checks.append("The inputs covered padding and every relative-position bucket.")
        self._check_generation(folder)
        checks += check_tokenizer(folder, self.expected_ids, is_ours=is_ours, trusted=trusted)
        return Outcome(TOLERANCE, checks, ["transformers"], measures)

    def _check_generation(self, folder: Path) -> None:
        """Logits cannot show that decoding starts or stops at the wrong token."""
        path = next(path for name in ("generation_config.json", "config.json") if (path := folder / name).exists())
        stated = read_json(path)
        for key, expected in self.token_ids.items():
            if stated.get(key, expected) not in (expected, [expected]):
                raise CheckFailed(f"{path.name} has {key} {stated[key]}, but the vocabulary calls for {expected}.")
