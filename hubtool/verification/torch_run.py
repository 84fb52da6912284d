"""In a worker: watches a torch model run, for progress, samples of its blocks and the fingerprints of its weights."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from hubtool.common.frameworks import torch
from hubtool.common.progress import layers_step
from hubtool.common.turns import end_turn
from hubtool.tensors.lazy import Array
from hubtool.verification.compare import sample
from hubtool.verification.weight_values import probe_for, sketch

_PROBED_TOKENS = 1024


def blocks_of(model: Any) -> dict[str, Any]:
    """Returns the model's blocks: the numbered children of its lists of layers, such as `encoder.block.3`."""

    def is_block(name: str) -> bool:
        *parents, last = name.split(".")
        return last.isdigit() and not any(part.isdigit() for part in parents)

    return {name: module for name, module in model.named_modules() if is_block(name)}


@contextmanager
def sampling_blocks(model: Any) -> Iterator[dict[str, Array]]:
    samples: dict[str, Array] = {}
    blocks = blocks_of(model)

    def keep(name: str, module: Any, inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) else output
        if torch.is_tensor(first) and first.ndim and first.numel():
            samples[name] = sample(first[0].float().numpy())
            show(len(samples), len(blocks))
        end_turn()

    with ExitStack() as hooks, layers_step("Running the model") as show, torch.no_grad():
        for name, module in blocks.items():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        yield samples


def rounding_results(model: Any, dtype: str) -> Any:
    """Returns the model, which now rounds each layer's input and result to `dtype`, as computing in that type would."""

    def rounded(value: Any) -> Any:
        is_float = torch.is_tensor(value) and value.is_floating_point()
        return value.to(getattr(torch, dtype)).to(value.dtype) if is_float else value

    if dtype != "float32":
        for module in model.modules():
            module.register_forward_pre_hook(lambda module, inputs: tuple(map(rounded, inputs)))
            module.register_forward_hook(lambda module, inputs, output: rounded(output))
    return model


def watch_weights(model: Any) -> None:
    """Takes each fingerprint as its layer runs, so that no weight is read again for it."""
    from hubtool.verification.lazy_weights import LazyWeight

    def lazy_in(module: Any) -> list[Any]:
        return [weight.lazy for weight in module.state_dict().values() if isinstance(weight, LazyWeight)]

    def finish(module: Any, inputs: Any, output: Any) -> None:
        for values in lazy_in(module):
            values.fingerprint()

    for values in lazy_in(model):
        values.watch()
    embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    for module in (*blocks_of(model).values(), *embeddings):
        module.register_forward_hook(finish)


def fingerprint(weight: Any) -> Array:
    from hubtool.verification.lazy_weights import values_of

    return values_of(weight).fingerprint()


def fingerprints(weights: Mapping[str, Any]) -> dict[str, Array]:
    tensors = {name: weight for name, weight in weights.items() if torch.is_tensor(weight)}
    return {name: sketch(fingerprint(weight)) for name, weight in tensors.items() if weight.is_floating_point()}


def run_layer(module: Any, values: Array) -> Array:
    """Runs one layer alone, in float64. In a whole model's run, rounding noise can hide one skipped layer."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    wide = {name: tensor.detach().double() for name, tensor in tensors if tensor.is_floating_point()}
    with torch.no_grad():
        return sketch(np.asarray(torch.func.functional_call(module, wide, (torch.from_numpy(values),))))


def run_layers(model: Any, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Runs alone each of the named layers that the model has."""
    modules = dict(model.named_modules())
    return {name: run_layer(modules[name], values) for name, values in inputs.items() if name in modules}


def input_for(layer: Any, name: str, trained_tokens: Sequence[int]) -> Array | None:
    """Returns a seeded input for the layer, or None for an unusual layer, which the whole model's run covers."""
    generator, kind = np.random.default_rng(zlib.crc32(name.encode())), type(layer)
    if kind is torch.nn.Embedding or kind.__name__.endswith("ScaledWordEmbedding"):
        some = generator.permutation(layer.num_embeddings)[:_PROBED_TOKENS]
        return np.array([*some, *(token for token in trained_tokens if token < layer.num_embeddings)], np.int64)
    if kind is torch.nn.Linear:
        return probe_for(layer.in_features)
    if kind.__name__ == "Conv1D":
        return probe_for(layer.weight.shape[0])
    if kind in (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d):
        extent = (size * step + 2 for size, step in zip(layer.kernel_size, layer.dilation, strict=True))
        return generator.standard_normal((1, layer.in_channels, *extent))
    return None
