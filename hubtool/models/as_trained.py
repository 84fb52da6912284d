"""A transformers model as its trainer had it. Truths start from this, and read it through transformers alone."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hubtool.models import behaviour
from hubtool.models.stock import StockClass, read_config, with_sizes
from hubtool.tensors.lazy import Tensors


@dataclass(frozen=True, kw_only=True)
class AsTrained:
    stock: StockClass
    tensors: Tensors
    folders: tuple[Path, ...]
    """Where the trainer's small files lie: its own folder, then the base's. The last has a config.json."""
    config: dict[str, Any]
    size_changes: dict[str, int] = field(default_factory=dict)

    def read_config(self) -> Any:
        return with_sizes(read_config(self.folders[-1], self.stock, self.config), self.size_changes)

    def facts(self, model: Any) -> dict[str, Any]:
        facts: dict[str, Any] = {behaviour.SETTINGS: behaviour.settings_of(model)}
        if model.can_generate():
            folder = next((f for f in self.folders if (f / "generation_config.json").is_file()), self.folders[0])
            facts |= behaviour.generation_facts(behaviour.generation_config_in(folder, model))
        return facts
