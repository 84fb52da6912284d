"""Builds one source as two very different machines would."""

import json
import platform
import shutil
from pathlib import Path

from tests.support.plain import in_new_process

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
MACHINES = {
    "first": {"OPENBLAS_NUM_THREADS": "1", "TZ": "UTC", "LC_ALL": "C", "PYTHONHASHSEED": "1", "PYTHONUTF8": "0"},
    "另一台 machine": {"OPENBLAS_NUM_THREADS": "4", "TZ": "Asia/Shanghai", "LC_ALL": "C.UTF-8", "PYTHONHASHSEED": "2"},
}


def built_everywhere(sources, inner, *flags):
    """The hashes of the release, once both machines agree on them."""
    results = []
    for (name, environment), kernel in zip(MACHINES.items(), ("Haswell", "Sandybridge"), strict=True):
        copy = Path(shutil.copytree(sources, Path(name, f"{name} sources"))).absolute()
        environment = environment | ({"OPENBLAS_CORETYPE": kernel} if _IS_X86 else {})
        done = in_new_process("convert", copy / inner, *flags, "--json", cwd=name, **environment)
        results.append(json.loads(done.stdout)["files"])
    assert results[0] == results[1]
    return results[0]
