"""The importance matrix, which tells llama-quantize which weights matter most on ordinary text."""

import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from hubtool.common.cores import core_count
from hubtool.common.errors import InputError
from hubtool.common.progress import step
from hubtool.formats.gguf.llama_programs import IMATRIX, started
from hubtool.formats.gguf.quant_types import WITHOUT_IMATRIX
from hubtool.formats.gguf.refusal import Unsupported
from hubtool.tensors.lazy import Shape

_TEXT = Path(__file__).with_name("calibration.txt")
_TOKENS, _CHUNK_TOKENS = 2048, 512
_BYTES_OF_AN_ENTRY = 400


def compute_imatrix(model: Path, context_length: int, target: Path) -> None:
    """The program writes its arguments into the matrix, so it runs beside its files, and gets only their names."""
    folder, chunk = model.parent, min(_CHUNK_TOKENS, context_length)
    (folder / _TEXT.name).write_text(_TEXT.read_text("utf-8"), "utf-8", newline="\n")
    files = ("--model", model.name, "--file", _TEXT.name, "--output", "imatrix.gguf")
    sizes = ("--ctx-size", str(chunk), "--batch-size", str(chunk), "--chunks", str(_TOKENS // chunk))
    machine = ("--threads", str(core_count()), "--device", "none", "--offline")
    with (
        step("Computing the importance matrix"),
        started(IMATRIX, *files, *sizes, *machine, "--no-ppl", cwd=folder) as running,
    ):
        if running.process.wait():
            if "loading model" in running.failure():
                raise Unsupported(f"llama.cpp does not load the converted model ({running.failure()})", is_too_old=True)
            raise InputError(f"{IMATRIX} failed: {running.failure()}. {WITHOUT_IMATRIX}")
    shutil.move(folder / "imatrix.gguf", target)


def imatrix_bytes(shapes: Mapping[str, Shape]) -> int:
    """Returns at least its size: a float for each column of each matrix, and of each expert's."""
    layers = [shape for name, shape in shapes.items() if len(shape) > 1 and re.search(r"\.\d+\.", name)]
    return sum(4 * math.prod(shape) // min(shape[-2:]) + _BYTES_OF_AN_ENTRY for shape in layers)
