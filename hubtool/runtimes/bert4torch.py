"""An encoder as bert4torch loads it. bert4torch holds the whole model, so verification runs it only where it must."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from hubtool.common.errors import CheckFailed, first_few
from hubtool.common.files import read_json
from hubtool.common.frameworks import torch
from hubtool.common.resources import require_memory
from hubtool.models.side_files import BERT4TORCH_CONFIG
from hubtool.verification.base import Artifact, Run, Runtime, Samples
from hubtool.verification.verifier import BYTES_PER_PARAMETER_HELD, VERIFY_LOAD_ADVICE

CONFIG = BERT4TORCH_CONFIG
# Without most of these, bert4torch gives wrong logits for a T5, and no error.
T5_SETTINGS = {
    "layer_type": "T5Layer",
    "pos_emb_type": "t5_relative",
    "layer_norm_mode": "rmsnorm",
    "layer_norm_eps": 1e-6,
    "use_bias": False,
    "segment_vocab_size": 0,
    "initializer_range": 0.02,
    "attention_scale": False,
    "is_dropout": True,
}
NO_PADDING = -1
_TENSORS_AT_A_TIME = 64


def t5_padding(pad_token_id: int, decoder_start_token_id: int) -> int:
    """bert4torch hides every token that has the padding id, and Google's T5 starts decoding with that very token."""
    return NO_PADDING if pad_token_id == decoder_start_token_id else pad_token_id


@dataclass(frozen=True)
class Bert4torchRuntime(Runtime):
    options: dict[str, bool | str]
    """Arguments of `build_transformer_model`, as on the card, such as `with_mlm`."""
    outputs: tuple[str, ...]
    """The reference model's names for the model's outputs, in order."""

    @property
    def library(self) -> str:
        return "bert4torch"

    def check_names(self, artifact: Artifact) -> None:
        if not (artifact.folder / CONFIG).is_file():
            raise CheckFailed(f"There is no {CONFIG}, and only bert4torch can compute this model.")
        with torch.device("meta"):
            model = self._build(artifact)
        mapping = self._mapping(artifact) or model.variable_mapping()
        # Tied weights come once. A norm that the mapping leaves out has no weights in the source, and stays at one.
        needed = {mapping[name]: tuple(value.shape) for name, value in model.named_parameters() if name in mapping}
        stored = {name: tensor.shape for name, tensor in artifact.tensors.items()}
        if absent := [f"{name} {list(shape)}" for name, shape in needed.items() if stored.get(name) != shape]:
            raise CheckFailed(f"bert4torch needs {first_few(absent)}, which the weights lack.")

    def run(self, artifact: Artifact, samples: Samples) -> Run:
        parameters = sum(tensor.size for tensor in artifact.tensors.values())
        require_memory(BYTES_PER_PARAMETER_HELD * parameters, "Running this model in bert4torch", VERIFY_LOAD_ADVICE)
        model, names = self._build(artifact), iter(artifact.tensors)
        while some := list(itertools.islice(names, _TENSORS_AT_A_TIME)):
            shard = {name: torch.from_numpy(artifact.tensors[name].whole().astype(np.float32)) for name in some}
            _load_shard(model, shard, self._mapping(artifact))
        model.tie_weights()
        with torch.no_grad():
            results = model.eval()(**{name: torch.from_numpy(values.copy()) for name, values in samples.inputs.items()})
        values = results if isinstance(results, list) else [results]
        outputs = {name: value.numpy() for name, value in zip(self.outputs, values, strict=True)}
        return Run(outputs=outputs, facts=self.facts(artifact, samples))

    def facts(self, artifact: Artifact, samples: Samples) -> dict[str, Any]:
        return {}

    def _build(self, artifact: Artifact) -> Any:
        from bert4torch.models import build_transformer_model

        # Given this key, bert4torch would read whatever file it names.
        if "checkpoint_path" in read_json(artifact.folder / CONFIG):
            raise CheckFailed(f"{CONFIG} names weights outside the release, in checkpoint_path.")
        return build_transformer_model(config_path=str(artifact.folder / CONFIG), **self.options)

    @staticmethod
    def _mapping(artifact: Artifact) -> dict[str, str] | None:
        return read_json(artifact.folder / CONFIG).get("mapping")


def _load_shard(model: Any, tensors: dict[str, Any], mapping: dict[str, str] | None) -> None:
    """Loads tensors through bert4torch, replacing its private step that opens a file, as there may be no files."""
    model.load_trans_ckpt = lambda path: tensors
    model.from_pretrained("shard.safetensors", mapping=mapping, verbose=0)
