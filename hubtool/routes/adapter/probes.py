"""In a worker: runs each adapted layer alone, in float64.

One skipped layer among hundreds can vanish in a whole model's rounding noise. It cannot here.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hubtool.runtime.frameworks import peft, torch
from hubtool.tensors.lazy import Array

_ROWS, _TOKENS = 4, 1024


@dataclass(frozen=True)
class Probe:
    input: Array
    output: Array
    effect: float
    """How far the adapter moves this layer's output."""


def is_tuner(module: Any) -> bool:
    return isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer)


def probe_layers(model: Any, reach: Sequence[int]) -> dict[str, Probe]:
    probes = {}
    for name, module in model.named_modules():
        is_wrapper = isinstance(module, peft.utils.other.AuxiliaryTrainingWrapper)
        if not (is_tuner(module) or is_wrapper) or name.endswith(("base_layer", "token_adapter")):
            continue
        plain = module.original_module if is_wrapper else module.get_base_layer()
        if (values := _input_for(plain, name, reach)) is not None:
            output = run_layer(module, values)
            effect = 0.0 if is_wrapper else float(np.linalg.norm(output - run_layer(plain, values)))
            probes[name] = Probe(values, output, effect)
    return probes


def run_layer(module: Any, values: Array) -> Array:
    tensors = (*module.named_parameters(), *module.named_buffers())
    wide = {name: tensor.detach().double() for name, tensor in tensors if tensor.is_floating_point()}
    with torch.no_grad():
        return np.asarray(torch.func.functional_call(module, wide, (torch.from_numpy(values),)))


def _input_for(layer: Any, name: str, reach: Sequence[int]) -> Array | None:
    """None for a layer with its own idea of what it takes or returns. The whole model's run covers those."""
    generator, kind = np.random.default_rng(zlib.crc32(name.encode())), type(layer)
    if kind is torch.nn.Embedding or kind.__name__.endswith("ScaledWordEmbedding"):
        some = generator.permutation(layer.num_embeddings)[:_TOKENS]
        return np.array([*some, *(token for token in reach if token < layer.num_embeddings)], np.int64)
    if kind is torch.nn.Linear:
        return generator.standard_normal((_ROWS, layer.in_features))
    if kind.__name__ == "Conv1D":
        return generator.standard_normal((_ROWS, layer.weight.shape[0]))
    if kind in (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d):
        extent = (size * step + 2 for size, step in zip(layer.kernel_size, layer.dilation, strict=True))
        return generator.standard_normal((1, layer.in_channels, *extent))
    return None
