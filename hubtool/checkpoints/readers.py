"""The table of readers. Each recognises its kind of checkpoint by the files that a source holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hubtool.checkpoints import dcp, dcp_safetensors, ranks, tf_checkpoint, weights, zero
from hubtool.checkpoints.checkpoint import Checkpoint, Reader
from hubtool.checkpoints.tf_checkpoint import TfCheckpoint
from hubtool.checkpoints.tree import Tree
from hubtool.common.errors import InputError, first_few


def _locate_tensorflow(tree: Tree) -> list[str]:
    return tf_checkpoint.checkpoint_names(tree) if tf_checkpoint.holds_checkpoint(tree) else []


def _read_tensorflow(paths: Mapping[str, Path]) -> Checkpoint:
    """Returns the variables, with no second reading, because TensorFlow's own reader is the first."""
    return Checkpoint(format="tensorflow", tensors=TfCheckpoint(list(paths.values())).variables)


def _read_files(paths: Mapping[str, Path]) -> Checkpoint:
    return weights.open_weights(paths.values())


ZERO = Reader("a DeepSpeed ZeRO checkpoint", zero.locate, zero.read)
DCP = Reader("an FSDP checkpoint", dcp.locate, dcp.read)
DCP_SAFETENSORS = Reader("FSDP's safetensors shards", dcp_safetensors.locate, dcp_safetensors.read)
RANKS = Reader("a state dict saved by each rank", ranks.locate, ranks.read)
MODEL_FOLDER = Reader("a model's folder", weights.locate_model, _read_files)
TENSORFLOW = Reader("a TensorFlow checkpoint", _locate_tensorflow, _read_tensorflow)
LONE_FILE = Reader(f"a file ending in {', '.join(weights.TENSOR_SUFFIXES)}", weights.locate_lone_file, _read_files)
READERS = (ZERO, DCP, DCP_SAFETENSORS, RANKS, MODEL_FOLDER, TENSORFLOW, LONE_FILE)


@dataclass(frozen=True)
class Located:
    reader: Reader
    names: list[str]


def locate(tree: Tree) -> Located | None:
    for reader in READERS:
        if names := reader.locate(tree):
            return Located(reader, names)
    return None


def require_located(tree: Tree) -> Located:
    if located := locate(tree):
        return located
    holds = "" if tree.chosen else f" It holds {first_few(tree.names) or 'no files'}."
    kinds = "; ".join(reader.description for reader in READERS)
    raise InputError(f"{tree.label} has no weights that hubtool reads.{holds} Pass one of these: an adapter; {kinds}.")
