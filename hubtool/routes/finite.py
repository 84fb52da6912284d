"""Refuses the weights of a run that diverged as they are read, so that it holds with no verification too."""

from dataclasses import dataclass, replace

from hubtool.gate.stored import not_finite
from hubtool.tensors.dtypes import is_float
from hubtool.tensors.lazy import Array, LazyTensor, Rows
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


def refusing_nan(tensor: LazyTensor, name: str) -> LazyTensor:
    return replace(tensor, origin=_Finite(tensor, name)) if is_float(tensor.dtype) else tensor
