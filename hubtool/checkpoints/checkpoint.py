"""What every reader gives: a source's tensors, and a second reading that they can be held to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hubtool.checkpoints.tree import Tree
from hubtool.tensors.lazy import LazyTensor


@dataclass(frozen=True)
class SecondReading:
    """The same tensors by another way: the framework's own reader, or a copy that the trainer saved.

    Read them in the torch worker, in long runs of rows, as `second_readings.cross_check` does.
    """

    claim: str
    """What agreeing with it shows, as a sentence for the card."""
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
    """What the tensors were saved under, such as `state_dict`."""
    is_averaged: bool | None = None
    """Whether these are a running average (an EMA) of the trained weights. None where there is only one set."""
    alternative: "Checkpoint | None" = None
    """The other of those two sets."""
    others: list[str] = field(default_factory=list)
    """The keys of further sets of tensors in the file."""
    modules: frozenset[str] = frozenset()
    """The model's layers, with those that have no weights, where the file lists them."""
    has_master_weights: bool = False
    """Whether the trainer keeps float32 weights whatever the model's type, so that their type says nothing."""


@dataclass(frozen=True)
class Reader:
    description: str
    locate: Callable[[Tree], list[str]]
    """The names of the files to read, or none if the tree holds no such checkpoint. Raises if it holds a broken one."""
    read: Callable[[Mapping[str, Path]], Checkpoint]
    """From those files, by their names and in their order."""
