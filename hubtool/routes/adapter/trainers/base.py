"""The interface of a trainer: how to recognise its files, and how to read them as today's peft would save them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from hubtool.checkpoints.recording import NotedQuantization
from hubtool.release.checks import Assumption
from hubtool.routes.adapter.saved.run import Run, Values
from hubtool.tensors.lazy import LazyTensor, Shape, Tensors, as_source_tensors


@dataclass(frozen=True)
class Adapter:
    """An adapter on its way from a trainer's files to today's peft."""

    config: Values
    tensors: Tensors
    skipped: dict[str, str] = field(default_factory=dict)
    """The keys that were left out, each with the reason."""
    assumptions: tuple[Assumption, ...] = ()

    def with_tensors(self, tensors: Mapping[str, LazyTensor], **config: object) -> "Adapter":
        """Returns the adapter with other tensors, each of which now counts as saved under its key."""
        return replace(self, tensors=as_source_tensors(tensors), config=self.config | config)


@dataclass(frozen=True)
class AdaptedExperts:
    """A parameter with a matrix for each expert, and the keys of the factors that adapt it."""

    name: str
    shape: Shape
    keeps_inputs_first: bool
    """Whether each matrix is [in, out], as gpt-oss's are."""
    down_key: str
    up_key: str


@dataclass(frozen=True)
class Base:
    """What a trainer's files need to know of the model that they adapt."""

    config: Values
    tensors: Tensors
    experts: Callable[[], list[AdaptedExperts]]
    """Asks transformers, unless the adapter is on no bare parameter."""


@dataclass(frozen=True)
class QuantizationSign:
    """A sign in a run's files that training quantized the base on loading it."""

    finding: str
    """What was seen, as the start of a sentence."""
    likely_kind: str = "nf4-double"
    is_proof: bool = False
    """Whether the base was certainly quantized. Otherwise the sign is only a hint."""
    settings: NotedQuantization | None = None
    """Exactly how, if the file says."""


class Trainer(ABC):
    """A library that had a hand in an adapter's files. Several may apply to one run, in the order of the table."""

    @abstractmethod
    def applies_to(self, run: Run) -> bool: ...

    def weights_file(self, run: Run) -> str | None:
        """Returns the file to read the adapter from, if it is not peft's."""
        return None

    def leftovers(self, run: Run) -> list[str]:
        """Returns the trainer's other files that hold weights, and that the release does not need."""
        return []

    def config(self, values: Values, path: Path) -> Values:
        """Returns the config in today's keys, as far as that is possible without the tensors."""
        return values

    def adapter(self, adapter: Adapter, run: Run, base: Base) -> Adapter:
        """Returns the adapter in today's keys and axes, or the very same one if it has them already."""
        return adapter

    def quantization(self, run: Run, tensors: Tensors) -> QuantizationSign | None:
        return None

    def quantized_experts(self, run: Run, base_config: Values, base: Tensors) -> str | None:
        """Returns the recipe's `quantized_experts` for a QLoRA on a mixture of experts, or None if it cannot tell."""
        return None

    def earlier_adapters(self, run: Run) -> tuple[Path, list[str]] | None:
        """Returns a file that names the adapters that were merged before training, and their names, first to last."""
        return None

    def later_stage(self, run: Run) -> str | None:
        """Returns the method of training, such as DPO, if it is one that usually follows another fine-tune."""
        return None
