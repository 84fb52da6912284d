"""Reads recorded outputs: one forward pass of the model in training, and the recorder's notes."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from safetensors import safe_open

from hubtool.checkpoints.safetensors_reader import read_safetensors
from hubtool.common.errors import InputError
from hubtool.common.text import format_size
from hubtool.tensors.dtypes import FLOAT32, is_float, named
from hubtool.tensors.lazy import Array, Tensors

# Trainer uploads no file that starts with an underscore, and vLLM loads every file that ends in .safetensors.
RECORDING_NAME = "_trained_outputs.record"
RECORDING_NAMES = (RECORDING_NAME, "trained_outputs.safetensors")
"""The recorder's name for the file, and the one that its version 1.0 used."""
IGNORE_RECORDING = f"--set ignore={RECORDING_NAME}"
_NOTES_KEY, _NOTES_FORMAT = "hubtool_record", 1
_MAX_BYTES = 500_000_000
FloatName = Literal["bfloat16", "float16", "float32"]


class NotedQuantization(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    kind: str
    layers: list[str] | None = None
    parameters: list[str] | None = None
    """Quantized weights that belong to no Linear layer, such as fused experts. Older recorders did not look."""
    skipped_layers: list[str] | None = None
    """`llm_int8_skip_modules`, from a file that does not list the `layers`."""
    dtype: FloatName | None = None
    """The type that the weights were loaded as, before they were quantized."""
    block_size: PositiveInt | None = None


class Notes(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    class_name: str
    class_module: str
    compute_dtype: FloatName
    quantization: NotedQuantization | None = None
    config: dict[str, Any] = {}
    adapter_config: dict[str, Any] | None = None
    languages: dict[str, str] = {}
    """The tokenizer's `language`, `task` and `tgt_lang`, where training set them."""

    @property
    def is_stock_class(self) -> bool:
        return self.class_module.startswith("transformers.")


@dataclass(frozen=True)
class Recording:
    name: str
    inputs: Tensors
    outputs: Tensors
    notes: Notes | None

    def input_arrays(self) -> dict[str, Array]:
        arrays = {name: tensor.whole() for name, tensor in self.inputs.items()}
        return {name: array.astype(FLOAT32) if is_float(array.dtype) else array for name, array in arrays.items()}

    def output_arrays(self) -> dict[str, Array]:
        return {name: tensor.whole().astype(FLOAT32) for name, tensor in self.outputs.items()}

    def compute_dtype(self) -> str:
        """Returns the coarsest type that the pass ran in. Logits that were widened afterwards still show it."""
        arrays = self.output_arrays().values()
        for name in ("bfloat16", "float16"):
            with np.errstate(over="ignore"):
                fits = all(np.array_equal(array.astype(named(name)).astype(FLOAT32), array) for array in arrays)
            if fits or (self.notes and self.notes.compute_dtype == name):
                return name
        return "float32"


def read_recording(path: Path) -> Recording:
    if path.stat().st_size > _MAX_BYTES:
        raise _unusable(path, f"is over the limit of {format_size(_MAX_BYTES)}")
    try:
        tensors = read_safetensors(path)
    except InputError as error:
        raise InputError(f"{error} To go on without it, pass --set ignore={path.name}") from None
    inputs, outputs = (
        {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        for prefix in ("input.", "output.")
    )
    if not inputs or not outputs:
        raise _unusable(path, "needs tensors named input.NAME and output.NAME, such as output.logits")
    for name, tensor in outputs.items():
        if not is_float(tensor.dtype) or not (values := tensor.whole().astype(FLOAT32)).any():
            raise _unusable(path, f"has no floats to compare in output.{name}")
        if not (values < math.inf).all():
            raise _unusable(path, f"has NaN or infinity in output.{name}, so training may have diverged")
    return Recording(path.name, inputs, outputs, _notes_of(path))


def recording_in(files: Mapping[str, Path]) -> Recording | None:
    return next((read_recording(files[name]) for name in RECORDING_NAMES if name in files), None)


def notes_in(files: Mapping[str, Path]) -> Notes | None:
    """Returns the notes of the recording among a source's files, if it has one with notes."""
    return recording.notes if (recording := recording_in(files)) else None


def _notes_of(path: Path) -> Notes | None:
    with safe_open(path, "numpy") as file:
        text = (file.metadata() or {}).get(_NOTES_KEY)
    if text is None:
        return None
    try:
        values = json.loads(text)
        if (stated := values["format"]) != _NOTES_FORMAT:
            raise InputError(
                f"{path} has notes of format {stated}; this hubtool reads {_NOTES_FORMAT}. Upgrade hubtool."
            )
        return Notes.model_validate(values)
    except (ValidationError, ValueError, TypeError, KeyError):
        raise _unusable(path, "has notes that the recorder did not write") from None


def _unusable(path: Path, problem: str) -> InputError:
    return InputError(f"{path} {problem}. Record it again, or go on without it: --set ignore={path.name}")
