"""In a worker: samples for an ONNX graph, and a model as onnxruntime and its own library run it on them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.common.cores import core_count
from hubtool.common.errors import InputError
from hubtool.common.frameworks import torch, transformers
from hubtool.common.resources import release_earlier_models
from hubtool.models import behaviour
from hubtool.runtimes.image_models import preprocessing_in
from hubtool.scoring.in_torch import InTorch
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Artifact, Expected, Run, Runtime, Samples
from hubtool.verification.recorded import Replay

LIBRARY = "onnxruntime"
Inputs = dict[str, Array]
_CLAUSES = behaviour.PROSE.replace(",", ".").split(". ")
_LONGEST, _PICTURES = 48, 8


def tokenizer_in(side_files: Path) -> Any:
    tokenizer = behaviour.load_tokenizer(side_files, None, trust_remote_code=False)
    if tokenizer is None or not tokenizer.is_fast or tokenizer.pad_token is None:
        raise InputError(
            "An ONNX release needs a tokenizer.json with a padding token, and the source has none. Save the tokenizer "
            "beside the weights, with AutoTokenizer.from_pretrained(...).save_pretrained(...)."
        )
    return tokenizer


def tokenizer_json(side_files: Path) -> bytes:
    """transformers.js reads only this file of a tokenizer."""
    values = json.loads(tokenizer_in(side_files).backend_tokenizer.to_str())
    return json.dumps(values | {"padding": None, "truncation": None}, ensure_ascii=False).encode()


def batches(side_files: Path, *, takes_pictures: bool) -> dict[str, Inputs]:
    """Returns the batch to trace, and others of other shapes. Texts are padded, and come singly and in pairs."""
    if takes_pictures:
        pixels = _pictures(side_files)
        return {
            "traced": {"pixel_values": pixels[:2]},
            "many": {"pixel_values": pixels},
            "one": {"pixel_values": pixels[:1]},
        }
    tokenizer, config = tokenizer_in(side_files), json.loads((side_files / "config.json").read_bytes())
    longest = min(_LONGEST, config.get("max_position_embeddings", _LONGEST) - 2)

    def encoded(length: int, *texts: Sequence[str]) -> Inputs:
        batch = tokenizer(*texts, padding=True, truncation=True, max_length=length, return_tensors="np")
        return {name: values.astype(np.int64) for name, values in batch.items()}

    return {
        "traced": encoded(longest // 3, ["Hello", behaviour.PROSE]),
        "many": encoded(longest, [*_CLAUSES, *behaviour.AWKWARD_TEXTS]),
        "pairs": encoded(longest - 1, _CLAUSES[:3], ["Where?", *_CLAUSES[3:5]]),
        "one": encoded(longest, ["The ferry left."]),
    }


def _pictures(side_files: Path) -> Array:
    from PIL import Image

    config = json.loads((side_files / "config.json").read_bytes())
    coarse = np.random.default_rng(0).integers(0, 256, (_PICTURES, 6, 6, 3), np.uint8)
    pictures = [Image.fromarray(values).resize((256, 256), Image.Resampling.BICUBIC) for values in coarse]
    if (side_files / "preprocessor_config.json").is_file() and "pretrained_cfg" not in config:
        processor = transformers.AutoImageProcessor.from_pretrained(side_files, trust_remote_code=False)
        return np.asarray(processor(pictures, return_tensors="pt")["pixel_values"].numpy())
    steps = preprocessing_in(config)
    channels, height, width = (3, steps.crop, steps.crop) if steps else config["pretrained_cfg"]["input_size"]
    pixels = np.stack([np.asarray(picture.resize((width, height)), np.float32) for picture in pictures]) / 64 - 2
    return pixels.transpose(0, 3, 1, 2)[:, np.arange(channels) % 3].copy()


def in_own_library(model: Replay, outputs: Sequence[str], *, takes_pictures: bool) -> Expected:
    samples = batches(model.artifact.folder, takes_pictures=takes_pictures)
    del samples["traced"]
    results: dict[str, Array] = {}
    for batch, inputs in samples.items():
        given = model.runtime.replay(model.artifact, inputs)
        results |= _without_padding({name: given[name] for name in outputs}, batch, inputs)
    return Expected(Samples(samples), Run(outputs=results))


def _without_padding(outputs: Mapping[str, Array], batch: str, inputs: Inputs) -> dict[str, Array]:
    """Zeroes the outputs at padded positions, which mean nothing."""
    result = {}
    for name, values in outputs.items():
        if "attention_mask" in inputs and (values.ndim == 3 or name != "logits"):
            mask = inputs["attention_mask"]
            values = values * (mask[..., None] if values.ndim == 3 else mask).astype(np.float32)
        result[f"{name} ({batch})"] = values
    return result


@dataclass(frozen=True)
class OnnxRuntime(Runtime):
    file: str

    @property
    def library(self) -> str:
        return LIBRARY

    def check_names(self, artifact: Artifact) -> None:
        _session(artifact.folder / self.file)

    def run(self, artifact: Artifact, samples: Samples) -> Run:
        session = _session(artifact.folder / self.file)
        results: dict[str, Array] = {}
        names = [output.name for output in session.get_outputs()]
        for batch, inputs in samples.inputs.items():
            results |= _without_padding(dict(zip(names, session.run(names, inputs), strict=True)), batch, inputs)
        return Run(outputs=results)


@dataclass(frozen=True)
class InOnnxRuntime(InTorch):
    graph: Path

    texts_at_once = 1  # int8 scales activations by the whole batch

    def logits(self, npz_files: Sequence[Path]) -> Iterator[Array]:
        session = _session(self.graph)
        for path in npz_files:
            with np.load(path) as inputs:
                yield session.run(None, dict(inputs))[0][0]

    def _encoder(self, whole: bool) -> Any:
        """Puts the graph in the encoder's place, so that sentence-transformers pools its vectors as usual."""
        model, session = self.load(whole=False), _session(self.graph)

        @wraps(model.forward)
        def forward(**given: Any) -> Any:
            (vectors,) = session.run(None, {each.name: given[each.name].numpy() for each in session.get_inputs()})
            return transformers.modeling_outputs.BaseModelOutput(torch.from_numpy(vectors))

        model.forward = forward
        return model


def _session(graph: Path) -> Any:
    import onnxruntime

    release_earlier_models()  # loading holds the weights twice
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = core_count(), 3
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
