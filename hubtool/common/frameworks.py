"""The heavy libraries, imported on first use.

Functions that touch them run in a worker. Importing such a function's module costs nothing, so the parent can name
the function in a typed call.
"""

import importlib
from typing import Any


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":  # introspection must not set off an import
            raise AttributeError(name)
        value = getattr(importlib.import_module(self._module), name)
        setattr(self, name, value)  # so that the next use does not come here
        return value


def preload_module(name: str) -> None:
    """In a worker: imports a framework ahead of time, while the parent is busy with other things."""
    importlib.import_module(name)


tf: Any = _Deferred("tensorflow")
torch: Any = _Deferred("torch")
transformers: Any = _Deferred("transformers")
peft: Any = _Deferred("peft")
torchvision: Any = _Deferred("torchvision")
timm: Any = _Deferred("timm")
bitsandbytes: Any = _Deferred("bitsandbytes.functional")
