"""Verification's inputs: a reference model, the runtimes to compare with it, and an artifact for them to load.

Each is plain data, because its methods run in a worker.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from hubtool.checkpoints.recording import IGNORE_RECORDING
from hubtool.common.errors import InputError
from hubtool.common.extras import installed_version
from hubtool.common.workers import TENSORFLOW, TORCH, Worker
from hubtool.tensors.lazy import Array, Tensors

# Relative to the largest output. See docs/reference/tolerances.md.
TOLERANCE = 5e-5


class LoadModel(Protocol):
    def __call__(self, *, whole: bool) -> Any:
        """In a worker: returns a torch model in float32, whose weights are read as they are used unless `whole`."""


class NoBaseModel(InputError):
    """The base lacks a part of the trained model, such as a new head, so it has no outputs to compare."""


@dataclass(frozen=True)
class Artifact:
    """The release that is being verified, whichever tool made it."""

    folder: Path
    """The folder of its configs, tokenizer and other small files."""
    tensors: Tensors
    is_sharded: bool = False
    is_slow_to_read: bool = False
    """Whether each pass over the tensors may cost a download."""


@dataclass(frozen=True)
class Samples:
    """The inputs that the reference model was run on. Each runtime is run on the same."""

    inputs: Mapping[str, Any]
    texts: tuple[str, ...] = ()
    """Texts for the tokenizer, if the source has one."""
    layer_inputs: Mapping[str, Array] = field(default_factory=dict)
    """By module: an input to run that layer on alone."""
    with_weights: bool = False
    """Whether to take a fingerprint of every weight too."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """A model's results on the samples. A result that the reference model has and no runtime has is a gap."""

    outputs: dict[str, Array]
    blocks: dict[str, Array] = field(default_factory=dict)
    """A sample of each block's output, in running order, to find where a fault starts."""
    layers: dict[str, Array] = field(default_factory=dict)
    """The output of each layer that was run alone."""
    weights: dict[str, Array] = field(default_factory=dict)
    """Fingerprints, by the loaded model's own names."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Plain values that must be equal, such as token ids. A runtime gives None for one that the artifact lacks."""


@dataclass(frozen=True)
class Expected:
    samples: Samples
    run: Run
    output_scales: dict[str, float] = field(default_factory=dict)
    """Scales for the norm of an output's error. Without one, the error is relative to the output's largest value."""
    layer_scales: dict[str, float] = field(default_factory=dict)
    checks: tuple[str, ...] = ()
    """Sentences for the card, on what the samples covered."""


class Reference(ABC):
    """The source, run as its own framework runs it. It uses none of the tensors or files that hubtool converts."""

    worker: ClassVar[Worker] = TORCH
    tolerance: ClassVar[float] = TOLERANCE

    @property
    def source_reader(self) -> Worker | None:
        """The worker, if only it can read the source. Writing and comparing there saves sending each value back."""
        return TENSORFLOW if self.worker is TENSORFLOW else None

    @property
    @abstractmethod
    def title(self) -> str:
        """The end of the card's sentence "Stock transformers against ..."."""

    @abstractmethod
    def run(self) -> Expected: ...

    def loader(self) -> tuple[str, LoadModel] | None:
        """Returns the library that runs the model, and its loader, if it can run on the user's own samples."""
        return None

    def memory(self) -> int:
        """Returns the bytes that `run` needs, beyond the frameworks and a few blocks of weights."""
        return 0

    def refined(self, expected: Expected) -> Expected:
        """Returns `expected` with more accurate scales. This is slow, so it runs only for errors near the tolerance."""
        return expected


class Runtime(ABC):
    """One way in which users open and run a release."""

    worker: ClassVar[Worker | None] = TORCH
    """The worker to run in, or None for a runtime that needs no framework and runs in the parent."""

    @property
    @abstractmethod
    def library(self) -> str:
        """The library's name in the verification record."""

    @property
    def title(self) -> str:
        """The start of the card's sentence "... against the reference model"."""
        return self.library

    def version(self) -> str | None:
        """Returns the library's version. Runs in the parent."""
        return installed_version(self.library)

    def applies_to(self, artifact: Artifact) -> bool:
        """Whether this runtime can load the artifact. For example, timm cannot load shards. Runs in the parent."""
        return True

    @abstractmethod
    def check_names(self, artifact: Artifact) -> None:
        """Raises CheckFailed unless the tensors' names and shapes fill the model. Reads no weights."""

    @abstractmethod
    def run(self, artifact: Artifact, samples: Samples) -> Run:
        """Runs `artifact.tensors` on the samples, with 16-bit weights replaced by their unrounded values."""

    def replay(self, artifact: Artifact, inputs: Mapping[str, Array], dtype: str = "float32") -> dict[str, Array]:
        """Returns the outputs of one forward pass on recorded inputs, with each layer's result rounded to `dtype`."""
        raise InputError(
            f"hubtool cannot run recorded inputs in {self.library}. Go on without them: {IGNORE_RECORDING}"
        )
