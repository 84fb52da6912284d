"""A PyTorch model's bert4torch_config.json: carried or written, and verified by loading the release in bert4torch."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.common import extras
from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.files import json_bytes, read_json
from hubtool.common.frameworks import torch
from hubtool.common.privacy import without_private_values
from hubtool.common.resources import require_memory
from hubtool.common.workers import TORCH
from hubtool.formats import derived
from hubtool.formats.safetensors import bert4torch_config
from hubtool.models.running import as_state, lazily_or_whole, load
from hubtool.models.stock import StockClass, read_config
from hubtool.release.checks import Check
from hubtool.routes.base import ConvertedModel
from hubtool.runtimes.bert4torch import CONFIG, NO_PADDING
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Artifact, Expected, Run, Runtime, Samples
from hubtool.verification.verifier import BYTES_PER_PARAMETER_HELD, VERIFY_LOAD_ADVICE, Verifier, verify_outputs

LEAVE_IT_OUT = f"Correct the checkpoint's {CONFIG}, or leave it out with --set ignore={CONFIG}"
_TOKENS, _PADDED = 24, 5
_FIRST_ORDINARY_TOKEN = 5


@dataclass(frozen=True)
class InBert4torch(Runtime):
    """How bert4torch is called for a model, on the card and in verification."""

    content: bytes
    stock: StockClass
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    options: dict[str, bool] = field(default_factory=dict)
    lacks_head: bool = False

    @property
    def library(self) -> str:
        return "bert4torch"

    @property
    def padding(self) -> int:
        return int(json.loads(self.content).get("pad_token_id") or 0)

    @property
    def takes_padding(self) -> bool:
        return self.padding != NO_PADDING

    def check_names(self, artifact: Artifact) -> None:
        """bert4torch renames and splits tensors as it loads them, so only its outputs show that one is missing."""
        if not (artifact.folder / CONFIG).is_file():
            raise CheckFailed(f"The release has no {CONFIG}.")

    def run(self, artifact: Artifact, samples: Samples) -> Run:
        from bert4torch.models import build_transformer_model

        on_the_cpu = {"device_map": None, "skip_init": False, "torch_dtype": "float32", "verbose": 0}
        paths = {"config_path": str(artifact.folder / CONFIG), "checkpoint_path": str(artifact.folder)}
        model = build_transformer_model(**paths, **on_the_cpu, **self.options).eval()
        inputs = [torch.from_numpy(samples.inputs[name].copy()) for name in self.inputs]
        with torch.no_grad():
            result = model([[each] for each in inputs] if "decoder_input_ids" in self.inputs else inputs)
        values = (result if isinstance(result, list) else [result])[-len(self.outputs) :]
        return Run(outputs=_without_padding(dict(zip(self.outputs, values, strict=True)), samples))


def plan_bert4torch(
    model: ConvertedModel, side_files: Callable[[], Path], *, is_asked_for: bool
) -> InBert4torch | None:
    """Returns None for a model that gets no config here. One from TensorFlow has its own, verified with the model."""
    if CONFIG in model.files or not (is_asked_for or model.bert4torch_config):
        return None
    extras.require("bert4torch", ("torch", "transformers", "bert4torch"), f"A release with {CONFIG}")
    class_name, names = derived.class_name_of(model.files), list(model.tensors)
    stock = StockClass(class_name)
    config = TORCH.call(_whole_config, side_files(), stock)
    if model.bert4torch_config:
        written = without_private_values(read_json(model.bert4torch_config))
        written.pop("checkpoint_path", None)  # a path on the trainer's machine
    else:
        generation = derived.settings_in(model.files, "generation_config.json")
        written = bert4torch_config.config_for(config, generation, class_name, names)
    planned = partial(InBert4torch, json_bytes(written), stock)
    if config.get("is_encoder_decoder"):
        return planned(("input_ids", "decoder_input_ids"), ("logits",))
    if derived.is_text_decoder(model.files):
        return planned(("input_ids",), ("logits",))
    has_segments = written.get("segment_vocab_size", written.get("type_vocab_size", 2))
    has_pooler, has_mlm = any("pooler." in name for name in names), bert4torch_config.has_masked_lm(config, class_name)
    return planned(
        ("input_ids", *(["token_type_ids"] if has_segments else [])),
        ("last_hidden_state", *(["pooler_output"] if has_pooler else []), *(["logits"] if has_mlm else [])),
        {"with_pool": has_pooler, "with_mlm": has_mlm, "with_nsp": False},
        lacks_head=not has_mlm and not class_name.endswith("Model"),
    )


def verify_in_bert4torch(verifier: Verifier, artifact: Artifact, runtime: InBert4torch) -> list[Check]:
    if verifier.level == "forward":
        parameters = sum(tensor.size for tensor in artifact.tensors.values())
        require_memory(
            2 * BYTES_PER_PARAMETER_HELD * parameters, "Running this model in bert4torch", VERIFY_LOAD_ADVICE
        )
        expect = partial(_in_transformers, artifact, runtime)
        verifier = verifier.on_other_samples("the published weights in transformers", expect)
    return verify_outputs(verifier, artifact, runtime)


def _whole_config(folder: Path, stock: StockClass) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise InputError(f"No library but its own computes this model rightly. {bert4torch_config.DO_NOT_ASK_FOR_IT}")
    return dict(read_config(folder, stock).to_dict())


def _in_transformers(artifact: Artifact, runtime: InBert4torch) -> Expected:
    config = read_config(artifact.folder, runtime.stock)
    samples = _samples(config, runtime)

    def run(whole: bool) -> dict[str, Any]:
        model, _ = load(runtime.stock, config, as_state(artifact.tensors, whole=whole))
        inputs = {name: torch.from_numpy(values.copy()) for name, values in samples.inputs.items()}
        with torch.no_grad():
            found = dict(model.base_model(**inputs)) if "last_hidden_state" in runtime.outputs else {}
            if "logits" in runtime.outputs:
                found["logits"] = model(**inputs)[0]
        return {name: found[name] for name in runtime.outputs}

    return Expected(samples, Run(outputs=_without_padding(lazily_or_whole(artifact.tensors, run), samples)))


def _samples(config: Any, runtime: InBert4torch) -> Samples:
    """Seeded tokens. An encoder's second row is padded, since bert4torch finds the padding by its id."""
    generator, padding = np.random.default_rng(0), getattr(config, "pad_token_id", None)
    hidden = {padding, runtime.padding}
    ordinary = [token for token in range(_FIRST_ORDINARY_TOKEN, config.vocab_size) if token not in hidden]
    length = min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS + 2) - 2)
    ids, mask = generator.choice(ordinary, (2, length)), np.ones((2, length), np.int64)
    if runtime.inputs != ("input_ids",) and padding is not None and runtime.takes_padding:
        ids[1, -_PADDED:], mask[1, -_PADDED:] = padding, 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    if "token_type_ids" in runtime.inputs:
        inputs["token_type_ids"] = generator.integers(0, getattr(config, "type_vocab_size", 1), ids.shape)
    if "decoder_input_ids" in runtime.inputs:
        inputs["decoder_input_ids"] = generator.choice(ordinary, ids.shape)
        inputs["decoder_input_ids"][:, 0] = getattr(config, "decoder_start_token_id", None) or padding or 0
    return Samples(inputs)


def _without_padding(outputs: dict[str, Any], samples: Samples) -> dict[str, Array]:
    """What a model gives at a padded position means nothing."""
    mask = samples.inputs["attention_mask"][..., None].astype(np.float32)
    return {name: value.numpy() * mask if value.ndim == 3 else value.numpy() for name, value in outputs.items()}
