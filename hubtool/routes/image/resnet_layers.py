"""A ResNet's layers as the text export names and describes them. Needs no framework."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hubtool.common.errors import InputError
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Tensors

_BATCH_NORM_EPS, _BATCH_NORM_MOMENTUM = 1e-5, 0.1
_BATCH_NORM_PARTS = ("running_mean", "running_var", "weight", "bias")
_LAYER = re.compile(r"conv1|bn1|fc|layer[1-4]\.\d+\.(conv[1-3]|bn[1-3]|downsample\.[01])")


def text_files(arch: str, tensors: Tensors) -> dict[str, LazyTensor | Array]:
    """Returns the content of each file by its name: a tensor, or a layer's parameters."""
    modules = sorted({name.rpartition(".")[0] for name in tensors})
    if other := [module for module in modules if not _LAYER.fullmatch(module)]:
        raise InputError(
            f"The text format describes a ResNet's layers, and not {other[0]} of {arch}. Use --format torch."
        )
    return {
        f"{arch}_{_layer_name(module)}_{part}.txt": values
        for module in modules
        for part, values in _parts(module, tensors)
    }


def _layer_name(module: str) -> str:
    name = module.replace("downsample.0", "downsample_conv2d").replace("downsample.1", "downsample_batchnorm")
    return re.sub(r"\.(\d+)\.", r"_bottleneck\1_", name)


def _parts(module: str, tensors: Tensors) -> Iterator[tuple[str, LazyTensor | Array]]:
    weight = tensors[f"{module}.weight"]
    if module == "fc":
        yield from ((part, tensors[f"fc.{part}"]) for part in ("weight", "bias"))
    elif len(weight.shape) == 1:
        yield "param", np.array([_BATCH_NORM_EPS, _BATCH_NORM_MOMENTUM])
        yield from ((part, tensors[f"{module}.{part}"]) for part in _BATCH_NORM_PARTS)
    else:
        outputs, inputs, kernel, _ = weight.shape
        if module.endswith("conv2") and inputs != tensors[f"{module[:-1]}1.weight"].rows:
            raise InputError(
                f"{module} is a grouped convolution, which the text format cannot describe. Use --format torch."
            )
        yield "param", np.array([inputs, outputs, kernel, _stride(module, tensors), kernel // 2], np.float64)
        yield "weight", _channels_last(weight)


def _stride(module: str, tensors: Tensors) -> int:
    """Returns 2 for the stem, and for the first 3x3 and the shortcut of each later stage's first block; else 1."""
    block = re.match(r"layer[2-4]\.0\.", module)
    if not block:
        return 2 if module == "conv1" else 1
    first_3x3 = "conv2" if f"{block[0]}conv3.weight" in tensors else "conv1"
    return 2 if module.removeprefix(block[0]) in (first_3x3, "downsample.0") else 1


@dataclass(frozen=True)
class _ChannelsLast(Rows):
    weight: LazyTensor

    def read(self, start: int, stop: int) -> Array:
        by_channel = self.weight.read_rows(start, stop).reshape(stop - start, self.weight.shape[1], -1)
        return by_channel.swapaxes(1, 2).reshape(stop - start, -1)


def _channels_last(weight: LazyTensor) -> LazyTensor:
    outputs, inputs, height, width = weight.shape
    return LazyTensor((outputs, height, width, inputs), weight.dtype, _ChannelsLast(weight))
