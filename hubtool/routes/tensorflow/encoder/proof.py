"""An encoder's truth: the reference forward pass, its tokenizer's ids, and the settings that no output shows."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from hubtool.gate.pieces import Expected, Trial, Truth
from hubtool.models.behaviour import LABELS, SETTINGS
from hubtool.models.tokens import token_batch
from hubtool.routes.tensorflow.encoder.reference import run_encoder
from hubtool.routes.tensorflow.encoder.tokenizer import Tokenizer
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.tokenizer_check import expected_ids
from hubtool.runtime.workers import TENSORFLOW, Worker

# What transformers must make of a config. Version 4 reads the position type, though version 5 no longer does.
AS_TRAINED = {"is_decoder": False, "position_embedding_type": "absolute", "is_multi_label": False}
_LONGEST_INPUT = 512


@dataclass(frozen=True, kw_only=True)
class EncoderTruth(Truth):
    worker: ClassVar[Worker] = TENSORFLOW

    source: TfSource
    family: str
    trained_with: str | None
    tokenizer: Tokenizer
    labels: list[str] | None
    """None where the classes have no names."""
    sizes: dict[str, int]
    """Only to make inputs that fit."""
    has_transformers_config: bool

    @property
    def title(self) -> str:
        return "a TensorFlow forward pass over the original checkpoint"

    def run(self) -> Expected:
        source, sizes = self.source, self.sizes
        texts, facts = expected_ids(source, self.tokenizer.kind, lowercase=self.tokenizer.lowercase, is_encoder=True)
        if self.has_transformers_config:
            facts[SETTINGS] = AS_TRAINED
        if self.labels:
            facts[LABELS] = self.labels

        length = min(sizes["max_position_embeddings"], _LONGEST_INPUT)
        ids, mask = token_batch(1, sizes["vocab_size"], length, self.tokenizer.pad_id)
        segments = np.arange(ids.size, dtype=np.int64).reshape(ids.shape) // 3 % sizes["type_vocab_size"]
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}
        config = source.recipe.shapes | source.config
        run = run_encoder(source.checkpoint.prefix, config, self.family, self.trained_with, inputs)
        checks = (f"The inputs covered padding, every segment and {length} positions.",)
        return Expected(Trial(inputs, texts), replace(run, facts=facts), checks=checks)
