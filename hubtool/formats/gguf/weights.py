"""Compares a file's rounded and quantized tensors with the float32 ones that they should have come from."""

import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from hubtool.common.cores import core_count, on_every_core
from hubtool.common.errors import CheckFailed, InputError, first_few
from hubtool.common.progress import Advance, follow, step
from hubtool.formats.gguf.file import FILE_TYPE, Contents, read_gguf
from hubtool.formats.gguf.llama_programs import QUANTIZER, started
from hubtool.formats.gguf.tensor_types import StoredTensor, TensorType, bits_per_weight, decoded, encoded_rows
from hubtool.tensors.lazy import Tensors, raw_bytes
from hubtool.tensors.ops import in_float32, same_values
from hubtool.verification.effect import change_kept_in_weights

# The gguf package writes these as llama-quantize does.
_ENCODED_IN_PYTHON = {TensorType.F32, TensorType.F16, TensorType.BF16, TensorType.Q8_0}
# A type of n bits for each weight, scales included, errs by about 2 / 2**n of a tensor's norm. Outliers add to that.
_ERROR_FACTOR = 8.0
_MIN_SHARE_KEPT = 0.5
_FEWEST_BITS_JUDGED = 3.4


def needs_quantizer(contents: Contents) -> bool:
    return not {tensor.tensor_type for tensor in contents.tensors.values()} <= _ENCODED_IN_PYTHON


def differing_tensors(files: Sequence[Contents], exact: Mapping[str, StoredTensor]) -> list[list[str]]:
    """Returns, for each file, the tensors that are not `exact` encoded again. Each exact block is computed once."""
    differing: list[list[str]] = [[] for _ in files]

    def compare(name: str, span: tuple[int, int]) -> list[bool]:
        tensor, stored = exact[name].content, [file.tensors[name] for file in files]
        values = tensor.read_rows(*span)
        with np.errstate(over="ignore", invalid="ignore"):
            wanted = [encoded_rows(tensor, values, span[0], each.tensor_type) for each in stored]
        found = [each.content.read_rows(*span) for each in stored]
        return [np.array_equal(raw_bytes(one), raw_bytes(other)) for one, other in zip(found, wanted, strict=True)]

    names = list(files[0].tensors) if files else []
    with step("Comparing tensors with the checkpoint", sum(file.nbytes for file in files)) as advance:
        for name in names:
            for found, same in zip(
                differing,
                zip(*on_every_core(partial(compare, name), exact[name].content.spans()), strict=True),
                strict=True,
            ):
                if not all(same):
                    found.append(name)
            advance(sum(file.tensors[name].content.nbytes for file in files))
    return differing


def differing_from_quantizing(contents: Contents, floats: Path, imatrix: Path | None) -> list[str]:
    """Returns the tensors whose bytes llama-quantize does not give again, from a file of floats."""
    again = floats.with_name("again.gguf")
    try:
        with step("Quantizing again, to compare bytes", contents.nbytes) as advance:
            quantize(floats, again, str(contents.setting(FILE_TYPE)), advance, imatrix)
        wanted = read_gguf(again).tensors
        return [
            name
            for name, stored in contents.tensors.items()
            if stored.tensor_type != wanted[name].tensor_type or not same_values(stored.content, wanted[name].content)
        ]
    finally:
        again.unlink(missing_ok=True)


def require_quantized_from(contents: Contents, floats: Path, imatrix: Path | None) -> None:
    """Raises unless the file that llama-quantize has just made stands for `floats`, tensor by tensor.

    Quantizing again would double a build's time, so that is kept for types too coarse to be judged by their error.
    """
    if min(bits_per_weight(tensor.tensor_type) for tensor in contents.tensors.values()) < _FEWEST_BITS_JUDGED:
        far = differing_from_quantizing(contents, floats, imatrix)
    else:
        far = _far_tensors(contents.tensors, {name: each.content for name, each in read_gguf(floats).tensors.items()})
    if far:
        raise _too_far(far)


def _far_tensors(quantized: Mapping[str, StoredTensor], exact: Tensors) -> list[str]:
    """Returns the tensors in which some block of rows is further from `exact` than their type explains."""

    def is_near(name: str, span: tuple[int, int]) -> bool:
        got, wanted = decoded(quantized[name], name).read_rows(*span), in_float32(exact[name].read_rows(*span)).ravel()
        gap, bound = got.ravel() - wanted, _ERROR_FACTOR * 2 ** -min(bits_per_weight(quantized[name].tensor_type), 9)
        with np.errstate(over="ignore"):  # some constants stand for infinity
            return bool(gap @ gap <= bound**2 * (wanted @ wanted))

    far = []
    with step(
        "Measuring the quantization error of each tensor", sum(each.content.nbytes for each in quantized.values())
    ) as advance:
        for name, stored in quantized.items():
            if not all(on_every_core(partial(is_near, name), exact[name].spans())):
                far.append(name)
            advance(stored.content.nbytes)
    return far


def _too_far(names: list[str]) -> CheckFailed:
    return CheckFailed(
        f"Verification failed. These tensors differ by more than quantization can explain: {first_few(names)}."
    )


def require_near(quantized: dict[str, StoredTensor], exact: Tensors, before: Tensors) -> None:
    """Raises unless the tensors are near `exact`: the only check for a quantization that cannot be repeated."""
    if far := _far_tensors(quantized, exact):
        raise _too_far(far)
    if share_kept(quantized, exact, before) < _MIN_SHARE_KEPT:
        raise CheckFailed(
            "Verification failed. The file has under half of the adapter's change: it was left out, or lost in "
            "rounding. Publish it again from the adapter, with hubtool."
        )


def share_kept(stored: Mapping[str, StoredTensor], exact: Tensors, before: Tensors) -> float:
    return change_kept_in_weights({name: decoded(each, name) for name, each in stored.items()}, exact, before)


def quantize(source: Path, target: Path, quant_type: str, advance: Advance, imatrix: Path | None) -> str:
    """Runs llama-quantize, and returns its build. `quant_type` is a type's name, or its number in a file's header."""
    arguments = (source.absolute(), target.absolute(), quant_type, str(core_count()))
    # It writes the matrix's path into the file, so it runs in that folder, and gets only the name.
    with_matrix = ("--imatrix", imatrix.name) if imatrix else ()
    with started(QUANTIZER, *with_matrix, *arguments, cwd=imatrix.parent if imatrix else None) as running:

        def has_ended(seconds: float) -> bool:
            with suppress(subprocess.TimeoutExpired):
                running.process.wait(seconds)
            return running.process.poll() is not None

        follow(advance, lambda: target.stat().st_size if target.exists() else 0, has_ended)
        if running.process.wait():
            raise InputError(
                f"{QUANTIZER} failed: {running.failure()}. Upgrade llama.cpp, or use --quantize q8_0, which does not "
                "need it."
            )
        build = re.search(r"(?:build = |version: )(.+)", running.output())
    return build[1].strip() if build else "unknown"
