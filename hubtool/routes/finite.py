"""Refuses the weights of a run that diverged, with or without verification."""

from dataclasses import dataclass, replace

from hubtool.gate.stored import not_finite
from hubtool.tensors.dtypes import is_float
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Tensors
from hubtool.tensors.ops import all_finite


@dataclass(frozen=True)
class _Finite(Rows):
    tensor: LazyTensor
    name: str

    def read(self, start: int, stop: int) -> Array:
        block = self.tensor.read_rows(start, stop)
        if not all_finite(block):
            raise not_finite([self.name])
        return block


def require_finite(tensors: Tensors) -> None:
    """Reads the tensors now, and raises if any holds NaN or infinity."""
    floats = {name: tensor for name, tensor in tensors.items() if is_float(tensor.dtype)}
    if broken := [name for name, tensor in floats.items() if not all(map(all_finite, tensor.blocks()))]:
        raise not_finite(broken)


def refusing_nan(tensor: LazyTensor, name: str) -> LazyTensor:
    """Returns the same tensor, which now raises if NaN or infinity is read from it."""
    return replace(tensor, origin=_Finite(tensor, name)) if is_float(tensor.dtype) else tensor
