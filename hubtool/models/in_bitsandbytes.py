"""In a worker: quantized weights as bitsandbytes itself gives them, block by block, and the layers that it takes."""

from pathlib import Path
from typing import Any

import numpy as np

from hubtool.checkpoints.recording import NotedQuantization
from hubtool.common.cores import cached_for_threads
from hubtool.common.errors import CheckFailed, first_few
from hubtool.common.frameworks import bitsandbytes, torch
from hubtool.models.meta_model import MetaModel
from hubtool.models.stock import StockClass, read_config
from hubtool.tensors.lazy import Array, LazyTensor
from hubtool.tensors.ops import in_float32
from hubtool.tensors.quantization import (
    SCALES_BLOCK_SIZE,
    Quantized,
    Stored4Bit,
    Stored8Bit,
    ToQuantize,
    dequantized,
    double_quantized,
)

# bitsandbytes' kernels do not always pick the nearest level for a scale, so two of them differ by this much.
_SCALES_TOLERANCE = 0.005


def through_bitsandbytes(weight: Quantized) -> LazyTensor:
    """Returns the weight's values, which only the torch worker can read."""
    if isinstance(weight, ToQuantize):
        return dequantized(weight, _through_8_bits if weight.kind == "int8" else _through_4_bits)
    return dequantized(weight, _stored_4_bit if isinstance(weight, Stored4Bit) else _stored_8_bit)


def layers_to_quantize(
    folder: Path,
    stock: StockClass,
    config: dict[str, Any],
    stored: list[str],
    noted: NotedQuantization | None,
    experts: str,
) -> list[str]:
    """Returns the stored names of the `noted` weights, or else of those that transformers would quantize.

    `experts` is the recipe's `quantized_experts`, which adds to them.
    """
    meta_model = MetaModel(read_config(folder, stock, config), stock)
    noted = noted or NotedQuantization(kind="")
    layers = noted.layers or meta_model.quantizable_layers(noted.skipped_layers)
    names = [*(f"{layer}.weight" for layer in layers), *(noted.parameters or ())]
    stacks = [name for name, shape in meta_model.shapes.items() if len(shape) == 3 and ".experts." in name]
    routers = [f"{name.rpartition('.experts.')[0]}.{router}.weight" for name in stacks for router in ("gate", "router")]
    of_experts = {"none": [], "experts": stacks, "experts-and-routers": stacks + routers}[experts]
    names += meta_model.without_skipped(of_experts, noted.skipped_layers or [])
    weights = {meta_model.name_on_load(name)[0] for name in names}
    return [name for name in stored if meta_model.name_on_load(name)[0] in weights]


def _stored_4_bit(weight: Stored4Bit, first: int, last: int) -> Array:
    scales = _stored_scales(weight)[first:last]
    codes = torch.from_numpy(weight.codes(first, last))
    return _dequantize(codes, scales, weight.state["quant_type"], weight.block_size)


@cached_for_threads(per_file=2)
def _stored_scales(weight: Stored4Bit) -> Any:
    parts = {name: torch.from_numpy(np.array(part.whole())) for name, part in weight.parts.items()}
    state = bitsandbytes.QuantState.from_dict(parts, torch.device("cpu"))
    return (
        bitsandbytes.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    )


def _dequantize(codes: Any, scales: Any, kind: str, block_size: int) -> Array:
    shape = torch.Size((len(scales), block_size))
    state = bitsandbytes.QuantState(scales, shape, blocksize=block_size, quant_type=kind, dtype=torch.float32)
    return np.asarray(bitsandbytes.dequantize_4bit(codes.reshape(-1, 1), state))


def _quantize(weight: ToQuantize, first: int, last: int) -> tuple[Any, Any]:
    blocks = torch.tensor(weight.blocks(first, last))
    codes, state = bitsandbytes.quantize_4bit(blocks, blocksize=weight.block_size, quant_type=weight.kind)
    return codes, state.absmax


def _through_4_bits(weight: ToQuantize, first: int, last: int) -> Array:
    codes, scales = _quantize(weight, first, last)
    if weight.is_double:
        scales = _double_quantized_scales(weight)[first:last]
    return _dequantize(codes, scales, weight.kind, weight.block_size)


@cached_for_threads(per_file=2)
def _double_quantized_scales(weight: ToQuantize) -> Any:
    """Returns hubtool's scales once they agree with the library's, which are not the same on any two devices."""
    scales = torch.cat([torch.tensor(weight.blocks(*span)).abs().amax(dim=1) for span in weight.block_spans()])
    offset = scales.mean()
    theirs = (
        bitsandbytes.dequantize_blockwise(
            *bitsandbytes.quantize_blockwise(scales - offset, blocksize=SCALES_BLOCK_SIZE)
        )
        + offset
    )
    ours = torch.from_numpy(double_quantized(scales.numpy()))
    if (ours - theirs).norm() > _SCALES_TOLERANCE * theirs.norm():
        raise CheckFailed(
            f"Verification failed. bitsandbytes quantizes the scales of {first_few(weight.tensor.sources)} "
            f"differently. "
            "Save the quantized base with save_pretrained, and pass it with --base."
        )
    return ours


def _stored_8_bit(weight: Stored8Bit, first: int, last: int) -> Array:
    codes, scales = weight.codes.read_rows(first, last), in_float32(weight.scales.read_rows(first, last))
    return np.asarray(bitsandbytes.int8_vectorwise_dequant(torch.tensor(codes), torch.tensor(scales)))


def _through_8_bits(weight: ToQuantize, first: int, last: int) -> Array:
    rows = torch.tensor(in_float32(weight.tensor.read_rows(first, last))).half()
    codes, scales, _ = bitsandbytes.int8_vectorwise_quant(rows)
    return np.asarray(bitsandbytes.int8_vectorwise_dequant(codes, scales))
