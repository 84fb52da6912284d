"""Lets verification read a file that has been uploaded and deleted.

Before a file goes, it is read back as any loader would read it, and each block's digest is kept. Verification then gets
each block computed again, and only if its digest is the same: so it reads exactly the bytes that were sent.
"""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from hubtool.common.cores import on_every_core
from hubtool.common.errors import CheckFailed
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Tensors, raw_bytes

_DIGEST_BYTES = 16


def recomputed_tensors(written: Tensors, made_from: Tensors, file: str) -> dict[str, LazyTensor]:
    """Returns the tensors that were read back from `file`, in a form that can be read after it is deleted."""
    tensors = {}
    for name, tensor in written.items():
        if name not in made_from or (made_from[name].shape, made_from[name].dtype) != (tensor.shape, tensor.dtype):
            raise _differs(name, file)
        tensors[name] = replace(made_from[name], origin=_Recomputed(made_from[name], _digests(tensor), name, file))
    return tensors


@dataclass(frozen=True, eq=False)
class _Recomputed(Rows):
    tensor: LazyTensor
    digests: bytes
    name: str
    file: str

    def read(self, start: int, stop: int) -> Array:
        spans = self.tensor.spans()
        height = spans[0][1]
        blocks = []
        for index in range(start // height, -(-stop // height)):
            first = spans[index][0]
            block = self.tensor.read_rows(*spans[index])
            if _digest(block) != self.digests[index * _DIGEST_BYTES : (index + 1) * _DIGEST_BYTES]:
                raise _differs(self.name, self.file)
            blocks.append(block[max(0, start - first) : stop - first])
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def _digests(tensor: LazyTensor) -> bytes:
    return b"".join(on_every_core(lambda span: _digest(tensor.read_rows(*span)), tensor.spans()))


def _digest(block: Array) -> bytes:
    return hashlib.sha256(raw_bytes(block)).digest()[:_DIGEST_BYTES]


def _differs(name: str, file: str) -> CheckFailed:
    return CheckFailed(f"Verification failed. {name}, as it was written to {file}, differs from the checkpoint.")
