"""The table of formats that a quantized base may be stored in. Each is read by hubtool and by its makers' code."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from hubtool.checkpoints.bitsandbytes import stored_matrices
from hubtool.checkpoints.scaled_floats import fp8_matrices, mxfp4_matrices
from hubtool.models.in_bitsandbytes import through_bitsandbytes
from hubtool.models.in_dequantizers import fp8_in_compressed_tensors, fp8_in_transformers, mxfp4_in_transformers
from hubtool.tensors.dtypes import DType
from hubtool.tensors.lazy import LazyTensor, Tensors
from hubtool.tensors.quantization import Quantized, dequantized
from hubtool.tensors.scaled_floats import Dequantize, StoredFp8, StoredMxfp4

Settings = dict[str, Any]
Readings = dict[str, tuple[LazyTensor, LazyTensor]]
"""Each quantized weight's values: by hubtool's arithmetic, and by the library's."""


@dataclass(frozen=True)
class StoredFormat:
    library: str
    """The module that the second reading imports."""
    read: Callable[[Tensors, Settings, DType, str], Readings]
    """Takes the stored tensors, the config's `quantization_config`, the type to give, and the base's label."""
    for_kernels: re.Pattern[str]
    """Matches the tensors that only the format's own kernels read."""
    loading: str | None = None
    """The `quantization_config` that makes transformers dequantize it, as training did."""
    obstacle: Callable[[Settings], str | None] = lambda settings: None
    """Names what hubtool cannot read in a base with these settings."""
    rounds_activations: Callable[[Settings], bool] = lambda settings: False


def in_bitsandbytes(matrices: Mapping[str, Quantized]) -> Readings:
    return {name: (dequantized(matrix), through_bitsandbytes(matrix)) for name, matrix in matrices.items()}


def _readings(matrices: Mapping[str, StoredFp8 | StoredMxfp4], dtype: DType, in_library: Dequantize) -> Readings:
    return {name: (matrix.values(dtype), matrix.values(dtype, in_library)) for name, matrix in matrices.items()}


def _read_fp8(tensors: Tensors, settings: Settings, dtype: DType, label: str) -> Readings:
    blocks = [block] if (block := settings.get("weight_block_size")) else []
    return _readings(fp8_matrices(tensors, "_scale_inv", blocks, label), dtype, fp8_in_transformers)


def _read_mxfp4(tensors: Tensors, settings: Settings, dtype: DType, label: str) -> Readings:
    return _readings(mxfp4_matrices(tensors, label), dtype, mxfp4_in_transformers)


def _read_compressed(tensors: Tensors, settings: Settings, dtype: DType, label: str) -> Readings:
    blocks = [
        block for scheme in _schemes(settings, "weights") if isinstance(block := scheme.get("block_structure"), list)
    ]
    return _readings(fp8_matrices(tensors, "_scale", blocks, label), dtype, fp8_in_compressed_tensors)


def _schemes(settings: Settings, part: str) -> list[Settings]:
    groups = (settings.get("config_groups") or {}).values()
    return [group[part] for group in groups if isinstance(group, dict) and group.get(part)]


def _obstacle_in_compressed(settings: Settings) -> str | None:
    schemes = _schemes(settings, "weights")
    obstacles = {
        "another type than FP8": not schemes
        or any((s.get("type"), s.get("num_bits")) != ("float", 8) for s in schemes),
        "zero points or reordered columns": any(s.get("symmetric") is False or s.get("actorder") for s in schemes),
        "sparse storage": (settings.get("sparsity_config") or {}).get("format", "dense") != "dense",
        "rotated weights": settings.get("transform_config"),
    }
    return next((f"compressed-tensors and {what}" for what, applies in obstacles.items() if applies), None)


BITSANDBYTES = StoredFormat(
    "bitsandbytes",
    lambda tensors, settings, dtype, label: in_bitsandbytes(stored_matrices(tensors, label)),
    re.compile(r"\.weight_format$"),
)
STORED_FORMATS = {
    "bitsandbytes": BITSANDBYTES,
    "fp8": StoredFormat(
        "transformers", _read_fp8, re.compile(r"[._](activation|input)_scale$"), "FineGrainedFP8Config(dequantize=True)"
    ),
    "mxfp4": StoredFormat("transformers", _read_mxfp4, re.compile("(?!)"), "Mxfp4Config(dequantize=True)"),
    "compressed-tensors": StoredFormat(
        "compressed_tensors",
        _read_compressed,
        re.compile(r"\.((input|output|[qkv])_scale|(input|output|weight|[qkv])_zero_point)$"),
        "CompressedTensorsConfig(dequantize=True)",
        _obstacle_in_compressed,
        lambda settings: bool(_schemes(settings, "input_activations") or settings.get("kv_cache_scheme")),
    ),
}


def format_of(settings: Settings) -> StoredFormat | None:
    """Returns the format that a `quantization_config` names. Older ones name none, and are bitsandbytes'."""
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return STORED_FORMATS.get(str(settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "")))
