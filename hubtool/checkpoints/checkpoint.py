"""What every reader returns: a source's tensors, and second readings to compare them with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hubtool.checkpoints.tree import Tree
from hubtool.tensors.lazy import LazyTensor


@dataclass(frozen=True)
class SecondReading:
    """The same tensors from the framework's own reader, or from a copy that the trainer saved.

    Read them in the torch worker, many rows at a time, as `cross_check` does.
    """

    claim: str
    """The sentence for the card if both readings agree."""
    tensors: dict[str, LazyTensor]
    is_rounded: bool = False
    """Whether it is a copy that may have fewer bits."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    format: str
    tensors: dict[str, LazyTensor]
    second_readings: list[SecondReading] = field(default_factory=list)
    saved: Mapping[str, Any] = field(default_factory=dict)
    """The plain data beside the tensors, such as a training script's arguments."""
    key: str = ""
    """The key that the tensors were saved under, such as `state_dict`."""
    is_averaged: bool | None = None
    """Whether these are a running average (EMA) of the trained weights. None if the file has only one set."""
    alternative: "Checkpoint | None" = None
    """The trained weights if these are the averaged ones, and the reverse."""
    others: list[str] = field(default_factory=list)
    """The keys of further sets of tensors in the file."""
    modules: frozenset[str] = frozenset()
    """The names of the model's layers, including those without weights, if the file lists them."""
    has_master_weights: bool = False
    """Whether the trainer keeps float32 weights whatever the model's dtype, so their dtype is not the model's."""


@dataclass(frozen=True)
class Reader:
    description: str
    locate: Callable[[Tree], list[str]]
    """Returns the files to read, or [] if the tree has no such checkpoint. Raises if it has a broken one."""
    read: Callable[[Mapping[str, Path]], Checkpoint]
    """Reads the files that `locate` returned, given by name and in the same order."""
