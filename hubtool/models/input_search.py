"""In a worker: finds inputs that a model runs on, from its signature, its processor or the recorded outputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.checkpoints.recording import recording_in
from hubtool.common.errors import HubtoolError, summary_of
from hubtool.common.frameworks import torch, transformers
from hubtool.models.inputs import inputs_for, noise
from hubtool.models.running import NoInput, run_model
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Run

Inputs = dict[str, Array]
_TEXT = "a photo of a cat"


def run_on_some_input(model: Any, files: Mapping[str, Path], trained_tokens: Sequence[int]) -> tuple[Inputs, Run]:
    """Returns the first inputs that the model runs on, and that run."""
    from hubtool.verification.lazy_weights import NotLazy

    makers: list[Callable[[], Inputs]] = [lambda: inputs_for(model, trained_tokens)]
    if processor := next((path for name, path in files.items() if name.endswith("processor_config.json")), None):
        makers.append(lambda: _from_processor(model, processor.parent))
    if recording := recording_in(files):
        makers.append(recording.input_arrays)
    makers.append(lambda: inputs_for(model, trained_tokens, media=False))  # the card then says that only text ran
    causes = []
    for make in makers:
        try:
            inputs = make()
            return inputs, run_model(model, inputs)
        except (NotLazy, HubtoolError, MemoryError):
            raise
        except Exception as error:  # a model rejects an input in any way
            causes.append(summary_of(error, 150))
    raise NoInput(type(model).__name__, causes[0])


def _from_processor(model: Any, folder: Path) -> Inputs:
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    picture = np.random.default_rng(3).integers(0, 256, (96, 96, 3), np.uint8)
    offered: dict[str, Any] = {"images": [picture], "text": [getattr(processor, "image_token", "") + _TEXT]}
    if extractor := getattr(processor, "feature_extractor", processor if hasattr(processor, "sampling_rate") else None):
        sound = noise((extractor.sampling_rate,))
        offered = {"audio": sound, "raw_speech": sound, "sampling_rate": extractor.sampling_rate}
    accepted = inspect.signature(processor.__call__).parameters
    made = processor(**{key: value for key, value in offered.items() if key in accepted}, return_tensors="pt")
    takes = inspect.signature(model.forward).parameters
    inputs = {name: value.numpy() for name, value in made.items() if name in takes and torch.is_tensor(value)}
    if "decoder_input_ids" in takes:
        inputs.setdefault("decoder_input_ids", np.arange(1, 9)[None])
    return inputs
