"""`inspect`: the tensors of a checkpoint, without loading them."""

from dataclasses import dataclass
from pathlib import Path

from hubtool.pipeline.checkpoints import open_checkpoint
from hubtool.pipeline.job import workspace
from hubtool.pipeline.options import Options
from hubtool.runtime.ordering import natural_order


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Inspected:
    format: str
    parameters: int
    size: int
    tensors: list[TensorInfo]


def inspect(path: str | Path, *, offline: bool = False) -> Inspected:
    """Reads safetensors, a torch pickle, an FSDP, ZeRO or TensorFlow checkpoint or an adapter, on disk or the Hub."""
    with workspace(Options(offline=offline)) as fetcher:
        checkpoint = open_checkpoint(path, fetcher, "source")
    tensors = checkpoint.tensors
    return Inspected(
        checkpoint.format,
        sum(tensor.size for tensor in tensors.values()),
        sum(tensor.nbytes for tensor in tensors.values()),
        [
            TensorInfo(name, tensors[name].shape, tensors[name].dtype.name)
            for name in sorted(tensors, key=natural_order)
        ],
    )
