"""How a transformers model's tensors are named, shaped and tied, and where its files keep them."""

from dataclasses import dataclass, field
from typing import Any

from hubtool.models.stock import StockClass
from hubtool.tensors.lazy import Shape


@dataclass(frozen=True)
class StoredExperts:
    """How the files hold a tensor that has one matrix for each expert."""

    names: list[list[str]]
    """One stored tensor for all the experts, or for each expert the tensors whose rows make up its matrix."""
    is_transposed: bool = False
    """Whether each stored matrix is the model's, transposed."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A model's tensors. Names are those of the loaded model, unless a field says otherwise."""

    stock: StockClass
    class_name: str
    shapes: dict[str, Shape]
    on_disk: dict[str, str]
    """The stored name of each tensor that the files hold as it is."""
    conv1d: frozenset[str] = frozenset()
    """Modules that keep their weight as [in, out]."""
    size_changes: dict[str, int] = field(default_factory=dict)
    """A new `vocab_size` or `num_labels`."""
    renamed: dict[str, str] = field(default_factory=dict)
    """Today's name for each trained tensor that an older transformers named."""
    ties: list[list[str]] = field(default_factory=list)
    optional: frozenset[str] = frozenset()
    fused: frozenset[str] = frozenset()
    """Tensors that loading makes from several stored tensors, or from a part of one."""
    experts: dict[str, StoredExperts] = field(default_factory=dict)
    unused_on_disk: tuple[str, ...] = ()
    head: str | None = None
    is_text_part: bool = False
    """Whether the class is only the language model of what the config describes."""

    def is_new_to(self, config: dict[str, Any]) -> bool:
        """Whether the config names another class, or none."""
        return self.class_name != stated_class(config) and not self.is_text_part


def stated_class(config: dict[str, Any]) -> str | None:
    architectures = config.get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else None
