"""In a worker: a class of transformers, and the config that it is built from."""

import copy
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError
from hubtool.common.frameworks import preload_module, transformers


@dataclass(frozen=True)
class StockClass:
    name: str
    """A class that transformers exports."""
    trust_remote_code: bool = False
    may_lack: tuple[str, ...] = ()
    """Weights that the source does not have either, and whose outputs are not compared."""

    def resolve(self) -> Any:
        found = getattr(transformers, self.name, None)
        if found is None or not hasattr(found, "from_pretrained"):
            raise InputError(f"transformers {transformers.__version__} has no {self.name}. Upgrade transformers.")
        return found

    @property
    def is_auto(self) -> bool:
        return self.name.startswith("Auto")

    @property
    def trust(self) -> dict[str, bool]:
        return {"trust_remote_code": self.trust_remote_code} if self.is_auto else {}


def preload(*class_names: str) -> None:
    """Imports what all models share, and these classes, ahead of time, while the parent is still writing."""
    preload_module("transformers.modeling_utils")
    for name in class_names:
        getattr(transformers, name, None)


def read_config(folder: Path, stock: StockClass, values: Mapping[str, Any] | None = None) -> Any:
    """Returns the folder's config or, given `values`, the config as if its config.json held those."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=stock.trust_remote_code)
    if values is None:
        return config
    with tempfile.TemporaryDirectory() as other:
        Path(other, "config.json").write_text(json.dumps(values))
        changed = type(config).from_pretrained(other)
    changed.name_or_path = config.name_or_path  # where a model's own code is found
    return changed


def config_for(model_class: Any, config: Any) -> Any:
    """Returns a copy of the config as an auto class would pass it: only the text part, for a language model."""
    is_text_part = model_class.config_class is config.sub_configs.get("text_config")
    return copy.deepcopy(config.get_text_config() if is_text_part else config)


def with_sizes(config: Any, sizes: Mapping[str, int]) -> Any:
    """Returns a copy of the config with another `vocab_size` or `num_labels`."""
    config = copy.deepcopy(config)
    for key, value in sizes.items():
        setattr(config.get_text_config(decoder=True) if key == "vocab_size" else config, key, value)
        if key == "vocab_size" and key in vars(config):
            config.vocab_size = value
    return config
