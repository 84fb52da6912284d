"""hubtool turns checkpoints into verified, reproducible Hugging Face Hub releases.

The names in `__all__` are the whole public API; docs/python.md describes them. Each loads on first use, so that the
command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

from hubtool.runtime.errors import CheckFailed, HubError, HubtoolError, InputError
from hubtool.runtime.version import __version__

if TYPE_CHECKING:
    from hubtool.pipeline.convert import convert
    from hubtool.pipeline.diff import diff
    from hubtool.pipeline.export import export
    from hubtool.pipeline.inspect import inspect
    from hubtool.pipeline.options import Options
    from hubtool.pipeline.publish import publish
    from hubtool.pipeline.pull import pull
    from hubtool.pipeline.reproduce import reproduce
    from hubtool.pipeline.verify import verify

__all__ = [
    "CheckFailed",
    "HubError",
    "HubtoolError",
    "InputError",
    "Options",
    "__version__",
    "convert",
    "diff",
    "export",
    "inspect",
    "publish",
    "pull",
    "reproduce",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'hubtool' has no attribute {name!r}")
        return getattr(importlib.import_module(f"hubtool.pipeline.{name.lower()}"), name)
