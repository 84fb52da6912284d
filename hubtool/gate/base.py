"""What the gate is given: a truth, the loaders to hold to it, and a candidate for them to load.

Each is plain data, because its methods run in a worker.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from hubtool.runtime.workers import TORCH, Worker
from hubtool.tensors.lazy import Array, Tensors

# Of the largest output. docs/verification.md gives the honest and the planted errors on either side of it.
TOLERANCE = 5e-5


@dataclass(frozen=True)
class Candidate:
    """What is being judged, whichever tool made it."""

    folder: Path
    """Its configs, tokenizer and other small files."""
    tensors: Tensors
    is_sharded: bool = False
    is_slow_to_read: bool = False
    """Whether each pass over the tensors may cost a download."""


@dataclass(frozen=True)
class Trial:
    """What the truth was run on, and so what each loader is run on."""

    inputs: Mapping[str, Any]
    texts: tuple[str, ...] = ()
    """For the tokenizer, if the source has one."""
    layer_inputs: Mapping[str, Array] = field(default_factory=dict)
    """By module: an input to run that layer on alone."""
    with_weights: bool = False
    """Whether to take a fingerprint of every weight too."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """What a model did in a trial. What the truth's run has, some loader's must have too, or that is a gap."""

    outputs: dict[str, Array]
    blocks: dict[str, Array] = field(default_factory=dict)
    """A sample of each block's output, in running order, to find where a fault starts."""
    layers: dict[str, Array] = field(default_factory=dict)
    """The output of each layer that was run alone."""
    weights: dict[str, Array] = field(default_factory=dict)
    """Fingerprints, by the loaded model's own names."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Plain values that must be equal, such as token ids. A loader gives None for one that the candidate lacks."""


@dataclass(frozen=True)
class Expected:
    trial: Trial
    run: Run
    output_scales: dict[str, float] = field(default_factory=dict)
    """An output that is named here is judged by the norm of its error over this. Others go by their largest value."""
    layer_scales: dict[str, float] = field(default_factory=dict)
    checks: tuple[str, ...] = ()
    """Sentences for the card, on what the trial covered."""


class Truth(ABC):
    """The source, run as its own framework runs it. It shares no reading of the source with the plan."""

    worker: ClassVar[Worker] = TORCH
    tolerance: ClassVar[float] = TOLERANCE

    @property
    @abstractmethod
    def title(self) -> str:
        """Ends the card's sentence "Stock transformers against ..."."""

    @abstractmethod
    def run(self) -> Expected: ...

    def memory(self) -> int:
        """The bytes that `run` holds, beyond the frameworks and a few blocks of weights."""
        return 0

    def check_lazy_run(self) -> None:  # noqa: B027
        """Raises if the model can run only whole. It is asked before any work, where a whole one would not fit."""

    def refined(self, expected: Expected) -> Expected:
        """Fairer scales that take more work to find. They are asked for only when an error nears the tolerance."""
        return expected


class Loader(ABC):
    """One way in which users open and run a release."""

    worker: ClassVar[Worker | None] = TORCH
    """None for one that needs no framework, and so runs in the parent."""

    @property
    @abstractmethod
    def library(self) -> str:
        """Its name in the record."""

    @property
    def title(self) -> str:
        """Starts the card's sentence "... against the truth"."""
        return self.library

    def applies_to(self, candidate: Candidate) -> bool:
        """Asked in the parent. Such as false for timm and shards, which it cannot load."""
        return True

    @abstractmethod
    def check_names(self, candidate: Candidate) -> None:
        """Raises CheckFailed unless the tensors' names and shapes fill the model. Reads no weights."""

    @abstractmethod
    def run(self, candidate: Candidate, trial: Trial) -> Run:
        """Takes the weights from `candidate.tensors`, where 16-bit ones have their values from before rounding."""
