"""Finds the matrices that bitsandbytes stored in 4 or 8 bits among a model's tensors."""

import json
import math
import re

import numpy as np

from hubtool.common.errors import InputError, summary_of
from hubtool.tensors.dtypes import named
from hubtool.tensors.lazy import Tensors
from hubtool.tensors.quantization import Stored4Bit, Stored8Bit

_STATE = re.compile(r"(?P<weight>.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
# Beside an 8-bit matrix. It names a layout for old GPUs, and 0 is plain rows.
_LAYOUT_MARK = ".weight_format"


def stored_matrices(tensors: Tensors, label: str) -> dict[str, Stored4Bit | Stored8Bit]:
    """Returns the quantized matrices by name. It goes by the tensors, since a model may keep any layer in 16 bits."""
    found: dict[str, Stored4Bit | Stored8Bit] = {}
    for name, tensor in tensors.items():
        try:
            if state := _STATE.fullmatch(name):
                found[state["weight"]] = _four_bit(state["weight"], name, tensors)
            elif name.endswith(".SCB"):
                module = name.removesuffix(".SCB")
                codes, layout = tensors[f"{module}.weight"], tensors.get(module + _LAYOUT_MARK)
                if codes.dtype != np.int8 or tensor.shape != (codes.rows,) or (layout and layout.whole().any()):
                    raise ValueError("its codes are not rows of bytes, with a scale for each")
                found[f"{module}.weight"] = Stored8Bit(codes, tensor)
        except (KeyError, ValueError, TypeError, ZeroDivisionError) as error:
            raise InputError(
                f"{name} in {label} is not as bitsandbytes saves it ({summary_of(error)}). Fetch the model again."
            ) from None
    return found


def _four_bit(name: str, state_name: str, tensors: Tensors) -> Stored4Bit:
    state = json.loads(tensors[state_name].whole().tobytes())
    wanted = _PARTS if "nested_offset" in state else _PARTS[:2]
    parts = {part: tensors[f"{name}.{part}"] for part in wanted}
    parts[state_name.removeprefix(f"{name}.")] = tensors[state_name]
    shape, block_size = tuple(map(int, state["shape"])), int(state["blocksize"])
    size = math.prod(shape)
    if tensors[name].nbytes < size / 2 or parts["absmax"].size != -(-size // block_size):
        raise ValueError("its codes and scales do not fit its shape")
    return Stored4Bit(shape, named(state["dtype"]), block_size, tensors[name], parts, state)
