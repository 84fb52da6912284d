"""The processor that the benchmarks run on. Hashing is several times faster with SHA instructions."""

import platform
import re
from functools import cache
from pathlib import Path

from hubtool.runtime.cores import core_count


@cache
def _cpuinfo() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def has_sha_instructions() -> bool:
    is_apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return is_apple_silicon or bool(re.search(r"\b(sha_ni|sha2)\b", _cpuinfo()))


def description() -> str:
    name = re.search(r"model name\s*: (.*)", _cpuinfo())
    kind = "with" if has_sha_instructions() else "without"
    return f"{core_count()} cores of {name[1] if name else platform.machine()}, {kind} SHA instructions"
