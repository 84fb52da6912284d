"""Refuses the weights of a run that diverged, with or without verification."""

from dataclasses import dataclass, replace

from hubtool.tensors.dtypes import is_float
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Tensors
from hubtool.verification.stored import has_sound_values, is_clipping_bound, not_finite


@dataclass(frozen=True)
class _Finite(Rows):
    tensor: LazyTensor
    name: str

    def read(self, start: int, stop: int) -> Array:
        block = self.tensor.read_rows(start, stop)
        if not has_sound_values(block, may_be_infinite=is_clipping_bound(self.name)):
            raise not_finite([self.name])
        return block


def require_finite(tensors: Tensors) -> None:
    """Reads the tensors now, and raises if any holds NaN or infinity."""
    broken = [
        name
        for name, tensor in tensors.items()
        if is_float(tensor.dtype)
        and not all(has_sound_values(block, may_be_infinite=is_clipping_bound(name)) for block in tensor.blocks())
    ]
    if broken:
        raise not_finite(broken)


def refusing_nan(tensor: LazyTensor, name: str) -> LazyTensor:
    """Returns the same tensor, which now raises if NaN or infinity is read from it."""
    return replace(tensor, origin=_Finite(tensor, name)) if is_float(tensor.dtype) else tensor
