"""In a worker: runs a torch model, and samples its blocks on the way."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from hubtool.gate.judge import Run, sample
from hubtool.runtime.frameworks import torch
from hubtool.tensors.lazy import Array


@contextmanager
def sampling_blocks(model: Any) -> Iterator[dict[str, Array]]:
    """A block is a numbered child of a list of layers, such as `encoder.block.3`."""
    layers: dict[str, Array] = {}

    def keep(name: str, module: Any, inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) else output
        if torch.is_tensor(first):
            layers[name] = sample(first[0].float().numpy())

    def is_block(name: str) -> bool:
        *parents, last = name.split(".")
        return last.isdigit() and not any(part.isdigit() for part in parents)

    hooks = [m.register_forward_hook(partial(keep, name)) for name, m in model.named_modules() if is_block(name)]
    try:
        with torch.no_grad():
            yield layers
    finally:
        for hook in hooks:
            hook.remove()


def run_transformers_model(model: Any, inputs: Mapping[str, Array]) -> Run:
    torch.manual_seed(0)  # a few models draw masks even when evaluating
    with sampling_blocks(model.base_model) as layers:
        result = model(**{name: torch.from_numpy(values) for name, values in inputs.items()}, return_dict=True)
    floats = {name: value for name, value in result.items() if torch.is_tensor(value) and value.is_floating_point()}
    return Run({name: value.float().numpy() for name, value in floats.items() if value.numel()}, layers)
