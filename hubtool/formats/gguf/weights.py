"""Compares a file's rounded and quantized tensors with the float32 ones that they should have come from."""

import re
from collections.abc import Iterable
from pathlib import Path

import gguf
import numpy as np

from hubtool.formats.gguf.encodings import Encoding, Stored, bits_per_weight, decoded, encoded
from hubtool.formats.gguf.file import Contents, read_gguf
from hubtool.loaders.llama_programs import QUANTIZER, started
from hubtool.runtime.cores import core_count
from hubtool.runtime.errors import CheckFailed, InputError, first_few
from hubtool.runtime.progress import step
from hubtool.tensors.lazy import LazyTensor, Tensors
from hubtool.tensors.ops import distance, same_values

# The gguf package writes these as llama-quantize does.
_ENCODED_IN_PYTHON = {Encoding.F32, Encoding.F16, Encoding.BF16, Encoding.Q8_0}
# A type of n bits for each weight, scales included, errs by about 2 / 2**n of a tensor's norm. Outliers add to that.
_ERROR_FACTOR = 8.0
_MIN_SHARE_KEPT = 0.5


def needs_quantizer(contents: Contents) -> bool:
    return not {tensor.encoding for tensor in contents.tensors.values()} <= _ENCODED_IN_PYTHON


def differing_tensors(contents: Contents, exact: Tensors, float32_file: Path, scratch: Path) -> list[str]:
    """Returns the tensors whose bytes differ from `exact`, encoded again. llama-quantize reads `float32_file`."""
    again = scratch / "again.gguf"
    try:
        if needs_quantizer(contents):
            with step("Quantizing again, to compare bytes"):
                quantize(float32_file, again, str(contents.setting(gguf.Keys.General.FILE_TYPE)))
            wanted = read_gguf(again).tensors
        else:
            wanted = {name: encoded(exact[name], each.encoding, name) for name, each in contents.tensors.items()}
        differing = []
        with step("Comparing the file's tensors with the float32 ones", contents.nbytes) as advance:
            for name, stored in contents.tensors.items():
                if stored.encoding != wanted[name].encoding or not same_values(stored.content, wanted[name].content):
                    differing.append(name)
                advance(stored.content.nbytes)
        return differing
    finally:
        again.unlink(missing_ok=True)


def require_near(quantized: dict[str, Stored], exact: Tensors, before: Tensors) -> None:
    """Raises unless the tensors are near `exact`: the only check for a quantization that cannot be repeated."""
    values = {name: decoded(stored, name) for name, stored in quantized.items()}
    with step("Comparing quantized tensors roughly"):
        gaps = {name: distance(tensor, exact[name]).relative for name, tensor in values.items()}
        if far := [n for n, gap in gaps.items() if gap > _ERROR_FACTOR * 2 ** -bits_per_weight(quantized[n].encoding)]:
            raise CheckFailed(f"Verification failed. Quantizing cannot have moved these so far: {first_few(far)}.")
        kept = _share_kept((values[name], exact[name], before[name]) for name in values.keys() & before.keys())
    if kept < _MIN_SHARE_KEPT:
        raise CheckFailed(
            "Verification failed. The file has under half of the adapter's change: it was left out, or lost in "
            "rounding. Convert from a merge in float32."
        )


def _share_kept(triples: Iterable[tuple[LazyTensor, LazyTensor, LazyTensor]]) -> float:
    """Returns the share of the adapter's change that the file has, by projection, in which noise averages out."""
    along = length = noise = 0.0
    for tensors in triples:
        for blocks in zip(*(tensor.blocks() for tensor in tensors), strict=True):
            got, wanted, base = (block.astype(np.float64).ravel() for block in blocks)
            change = wanted - base
            along += float((got - base) @ change)
            length += float(change @ change)
            noise += float(np.square((got - wanted) * change).sum())
    # Four standard errors in the file's favour, for a change that is faint beside the noise.
    return float((along + 4 * noise**0.5) / length) if length else 1.0


def quantize(source: Path, target: Path, kind: str) -> str:
    """Runs llama-quantize, and returns its build. `kind` is a type's name, or its number in a file's header."""
    with started(QUANTIZER, source.absolute(), target.absolute(), kind, str(core_count())) as running:
        if running.process.wait():
            raise InputError(
                f"{QUANTIZER} failed: {running.failure()}. Upgrade llama.cpp, or use --quantize q8_0, which needs none."
            )
        build = re.search(r"build = (.+)", running.output())
    return build[1].strip() if build else "unknown"
