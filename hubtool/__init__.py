"""hubtool turns checkpoints into verified, reproducible Hugging Face Hub releases.

The names in `__all__` are the whole public API; docs/reference/python.md describes them. Each loads on first use, so
that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

from hubtool.common.errors import CheckFailed, HubError, HubtoolError, InputError
from hubtool.common.version import __version__

if TYPE_CHECKING:
    from hubtool.destinations.listing import Change
    from hubtool.pipeline.convert import Converted, convert
    from hubtool.pipeline.diff import ConfigChange, Differences, TensorChange, diff
    from hubtool.pipeline.evaluate import Evaluated, evaluate
    from hubtool.pipeline.export import Exported, export
    from hubtool.pipeline.inspect import Inspected, TensorInfo, inspect
    from hubtool.pipeline.needs import Needs
    from hubtool.pipeline.options import Options
    from hubtool.pipeline.publish import Published, publish
    from hubtool.pipeline.pull import Pulled, pull
    from hubtool.pipeline.reproduce import Reproduced, reproduce
    from hubtool.pipeline.status import ReleaseStatus, Status, Version, status
    from hubtool.pipeline.verify import Verified, verify
    from hubtool.release.checks import Assumption, Check, Distance, Drift, Measure, Verification
    from hubtool.release.scores import Score

__all__ = [
    "Assumption",
    "Change",
    "Check",
    "CheckFailed",
    "ConfigChange",
    "Converted",
    "Differences",
    "Distance",
    "Drift",
    "Evaluated",
    "Exported",
    "HubError",
    "HubtoolError",
    "InputError",
    "Inspected",
    "Measure",
    "Needs",
    "Options",
    "Published",
    "Pulled",
    "ReleaseStatus",
    "Reproduced",
    "Score",
    "Status",
    "TensorChange",
    "TensorInfo",
    "Verification",
    "Verified",
    "Version",
    "__version__",
    "convert",
    "diff",
    "evaluate",
    "export",
    "inspect",
    "publish",
    "pull",
    "reproduce",
    "status",
    "verify",
]

_NAMES_BY_MODULE = {
    "pipeline.convert": ("Converted", "convert"),
    "pipeline.diff": ("ConfigChange", "Differences", "TensorChange", "diff"),
    "pipeline.evaluate": ("Evaluated", "evaluate"),
    "pipeline.export": ("Exported", "export"),
    "pipeline.inspect": ("Inspected", "TensorInfo", "inspect"),
    "pipeline.options": ("Options",),
    "pipeline.publish": ("Published", "publish"),
    "pipeline.pull": ("Pulled", "pull"),
    "pipeline.reproduce": ("Reproduced", "reproduce"),
    "pipeline.needs": ("Needs",),
    "pipeline.status": ("ReleaseStatus", "Status", "Version", "status"),
    "pipeline.verify": ("Verified", "verify"),
    "destinations.listing": ("Change",),
    "release.scores": ("Score",),
    "release.checks": ("Assumption", "Check", "Distance", "Drift", "Measure", "Verification"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(f"hubtool.{module}"), name)
        raise AttributeError(f"module 'hubtool' has no attribute {name!r}")
