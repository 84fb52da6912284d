"""Gives an adapter's base the values that it had in training, if it was quantized."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from hubtool.checkpoints.recording import NotedQuantization
from hubtool.checkpoints.wrappers import without_repeated_prefix
from hubtool.common.errors import InputError, first_few
from hubtool.common.text import natural_order
from hubtool.release.checks import Assumption
from hubtool.routes.adapter.saved.quantization import BaseQuantization
from hubtool.routes.adapter.stored_formats import BITSANDBYTES, Readings, Settings, format_of, in_bitsandbytes
from hubtool.routes.base import ConvertedModel, Question
from hubtool.tensors import ops
from hubtool.tensors.dtypes import DType, is_float, named
from hubtool.tensors.lazy import LazyTensor, Tensors
from hubtool.tensors.quantization import BLOCK_SIZE, ToQuantize

_EXPERT_OF_UNSLOTH = re.compile(r"(?P<stack>.+\.experts\.(gate_up|down)_proj)s\.\d+\.(?P<part>weight|bias)")
# Dequantizing rounds to the type that the base was loaded as, which only the recorder's notes tell.
_UNKNOWN_TYPE_ALLOWANCE = 0.01
_SAVE_THE_BASE = "For the exact weights, save the quantized base and pass it with --base."
_UNQUANTIZED = Assumption(
    "the base was not quantized in training", "State it with --base-quantization (none, nf4, ...), or record outputs."
)
_WAS_IT_UNQUANTIZED = Question(
    "No file says how training loaded the base. Pass --base-quantization to skip this question.",
    "Was the base loaded in full precision? Answer no for QLoRA, which loads it in 4 or 8 bits.",
    "A QLoRA must be merged into the quantized weights. Say how training loaded them, most likely with "
    "--base-quantization nf4-double (the others are nf4, fp4, fp4-double and int8).",
)
# By kind: why a rebuilt base is not exactly the trained one, and how far that may move the outputs.
_INEXACT = {
    "nf4-double": (
        Assumption(
            "the base's nf4 scales, which hubtool computed again, are close enough (they vary by device in the fourth "
            "digit)",
            _SAVE_THE_BASE,
        ),
        0.005,
    ),
    **dict.fromkeys(
        ("fp4", "fp4-double"),
        (
            Assumption(
                "the base's fp4 values, which hubtool computed again, are close enough (a GPU rounds about 1% of them "
                "differently)",
                _SAVE_THE_BASE,
            ),
            0.05,
        ),
    ),
    **dict.fromkeys(
        ("int8", "fp8-activations"),
        (
            Assumption(
                "the rounding of activations in 8-bit training did not matter",
                "No merged model can reproduce that rounding.",
            ),
            0.25,
        ),
    ),
}


@dataclass(frozen=True)
class TrainedBase:
    tensors: Tensors
    """What the adapter is merged into."""
    in_library: Tensors
    """The same from the library that quantized it, for the reference model."""
    quantized: frozenset[str]
    kind: str | None = None


def stored_base(tensors: Tensors, settings: Settings, dtype: DType, label: str) -> TrainedBase:
    """Returns a base as transformers would load it today. FP8 and MXFP4 are dequantized to `dtype`."""
    stored = format_of(settings) or BITSANDBYTES
    readings = stored.read(tensors, settings, dtype, label)
    base = _with_values_of(readings, {name: t for name, t in tensors.items() if not stored.for_kernels.search(name)})
    if packed := [name for name, t in base.tensors.items() if not is_float(t.dtype) and name.endswith("weight")]:
        raise InputError(
            f"The base {label} is quantized ({first_few(packed, 1)}), in a format that hubtool does not read. Pass "
            "the full-precision model that it was made from with --base, and --merge-into original."
        )
    is_int8 = any(name in tensors and tensors[name].dtype == np.int8 for name in readings)
    kind = "int8" if is_int8 else "fp8-activations" if stored.rounds_activations(settings) else None
    return TrainedBase(_in_stock_names(base.tensors), _in_stock_names(base.in_library), base.quantized, kind)


def quantized_base(base: Tensors, quantization: BaseQuantization, names: Collection[str]) -> TrainedBase:
    """Returns a full-precision base with the named weights quantized, as training loaded it."""
    kind, _, double = str(quantization.kind).partition("-")
    noted = quantization.noted or NotedQuantization(kind=kind)
    matrices = {
        name: ToQuantize(
            base[name], kind, bool(double), named(noted.dtype or "float32"), noted.block_size or BLOCK_SIZE
        )
        for name in names
    }
    return replace(_with_values_of(in_bitsandbytes(matrices), base), kind=quantization.kind)


def _with_values_of(readings: Readings, tensors: Tensors) -> TrainedBase:
    ours, theirs = ({name: pair[side] for name, pair in readings.items()} for side in (0, 1))
    used = {source for tensor in ours.values() for source in tensor.sources}
    rest = {name: tensor for name, tensor in tensors.items() if name in ours or name not in used}
    return TrainedBase(rest | ours, rest | theirs, frozenset(ours))


def _in_stock_names(tensors: Tensors) -> dict[str, LazyTensor]:
    """Unsloth's 4-bit gpt-oss has two Linear layers for each expert, where the stock class has stacks of [in, out]."""
    stacks: dict[str, list[LazyTensor]] = {}
    for name in sorted(filter(_EXPERT_OF_UNSLOTH.fullmatch, tensors), key=natural_order):
        tensor, stack = tensors[name], _EXPERT_OF_UNSLOTH.sub(r"\g<stack>", name)
        one = ops.rearranged(tensor, (tensor.rows, tensor.width), (1, 0), (1, *tensor.shape[::-1]))
        stacks.setdefault(stack + "_bias" * name.endswith("bias"), []).append(one)
    renamed = {
        without_repeated_prefix(name.replace(".router.linear.", ".router.") if stacks else name): tensor
        for name, tensor in tensors.items()
        if not _EXPERT_OF_UNSLOTH.fullmatch(name)
    }
    renamed |= {name: ops.joined_rows(experts) for name, experts in stacks.items()}
    # The converted model accounts for the base's tensors by these names.
    return {name: t if name in t.sources else replace(t, sources=t.sources | {name}) for name, t in renamed.items()}


def with_assumptions(converted: ConvertedModel, quantization: BaseQuantization, base: TrainedBase) -> ConvertedModel:
    """Returns the model with what its verdict must say of the base."""
    caveat, allowance = _INEXACT.get(str(base.kind), (None, 0.0))
    is_type_known = quantization.stored is BITSANDBYTES or (quantization.noted and quantization.noted.dtype)
    if base.quantized and not is_type_known:
        allowance = max(allowance, _UNKNOWN_TYPE_ALLOWANCE)
    return replace(
        converted,
        assumptions=converted.assumptions if quantization.is_known else (_UNQUANTIZED, *converted.assumptions),
        caveats=(caveat, *converted.caveats) if caveat else converted.caveats,
        questions=converted.questions if quantization.is_known else (_WAS_IT_UNQUANTIZED, *converted.questions),
        allowance=allowance,
        is_merged_into_original=quantization.merges_into_original,
    )
