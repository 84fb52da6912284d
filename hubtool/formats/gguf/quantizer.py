"""llama-quantize, for the types that the gguf package cannot write."""

import re
from pathlib import Path

from hubtool.loaders.llama_programs import QUANTIZER, started
from hubtool.runtime.cores import core_count
from hubtool.runtime.errors import InputError


def quantize(source: Path, target: Path, kind: str) -> str:
    """Returns the program's build. `kind` is its name for a type, or the number in a file's header."""
    with started(QUANTIZER, source.absolute(), target.absolute(), kind, str(core_count())) as running:
        if running.process.wait():
            raise InputError(
                f"{QUANTIZER} failed: {running.failure()}. Upgrade llama.cpp, or use --quantize q8_0, which needs none."
            )
        build = re.search(r"build = (.+)", running.output())
    return build[1].strip() if build else "unknown"
