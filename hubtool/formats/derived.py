"""Helpers for the formats that turn a transformers model into files for another runtime."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hubtool.common.errors import CheckFailed, InputError, first_few
from hubtool.release.checks import KL_DIVERGENCE, Check
from hubtool.routes.base import ConvertedModel
from hubtool.tensors.lazy import LazyTensor, Tensors
from hubtool.verification.base import Artifact, Runtime
from hubtool.verification.published import FineTune, in_dtype, judge_effect, run_rounded_weights
from hubtool.verification.recorded import Outputs, drift_between
from hubtool.verification.verifier import Verifier

Files = Mapping[str, bytes]
RunWeights = Callable[[Tensors, str], Outputs]
"""Takes a model's weights, and a description of the step."""


def settings_in(files: Files, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"The source's {name} is not a JSON object: {error}. Fix it, or fetch it again.") from None


def to_nearest(tensor: LazyTensor) -> LazyTensor:
    return replace(tensor, rounding_key=None)


def require_nearest_keeps_adapter(verifier: Verifier, model: ConvertedModel, dtype: str, side_files: Path) -> None:
    """Raises if rounding the merge to nearest, as a file's maker did, loses the adapter."""
    rounded = in_dtype({name: to_nearest(tensor) for name, tensor in model.tensors.items()}, dtype)
    run_rounded_weights(verifier, Artifact(side_files, rounded), model.runtimes)


def judge_rounding(
    model: ConvertedModel, runtime: Runtime, dtype: str, trained: Outputs, published: Outputs, run: RunWeights
) -> list[Check]:
    """Judges the outputs of 16-bit weights in `runtime`. `run` gives those of other weights in transformers."""
    planned, before_merge = model.tensors, model.before_merge
    base = run(planned | before_merge, "Running the base model") if before_merge else {}
    text = f"The published {dtype} weights were run in {runtime.library}, against those in float32."
    check = published_check(f"{dtype} weights", runtime, "logits", text)
    return judge_effect(check, FineTune({}, trained, base, planned, before_merge, run), published, dtype)


def judge_drift(subject: str, runtime: Runtime, trained: Outputs, published: Outputs, limit: float) -> Check:
    """Raises if quantized weights predict tokens further from the trained model than `limit`, as a KL divergence."""
    drift = drift_between(trained, published, {})
    assert drift, "both sides have logits for the same tokens"
    text = f"`{subject}` was run in {runtime.library}, and its predictions are within the limit for its type."
    check = published_check(subject, runtime, "next-token predictions", text)
    return within_limit(replace(check, metric=KL_DIVERGENCE, value=drift.kl_divergence, limit=limit, drift=drift))


def published_check(subject: str, runtime: Runtime, name: str, text: str) -> Check:
    return Check(
        kind="published",
        text=text,
        name=name,
        subject=subject,
        runtime=runtime.library,
        runtime_version=runtime.version(),
        against="the float32 weights in transformers",
    )


def within_limit(check: Check) -> Check:
    assert check.value is not None and check.limit is not None
    if not check.value <= check.limit:
        raise CheckFailed(
            f"Verification failed. Quantizing changes this model too much: the {check.metric} of {check.subject} is "
            f"{check.value:.2g}, over the limit of {check.limit:g}. Choose more bits, or leave out --quantize."
        )
    return check


def require_same_files(folder: Path, files: Files) -> Check:
    """Raises unless the folder has these small files, byte for byte."""
    others = [name for name, content in files.items() if not _has(folder / name, content)]
    if others:
        raise CheckFailed(f"Verification failed. {first_few(others)} is missing, or differs from the checkpoint's.")
    return Check(kind="settings", text="The tokenizer's and the processor's files are the converted model's own.")


def _has(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def class_name_of(files: Files) -> str:
    config = settings_in(files, "config.json")
    return str(next(iter(config.get("architectures") or ()), config.get("model_type") or config.get("architecture")))


def is_text_decoder(files: Files) -> bool:
    generates = class_name_of(files).endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    return generates and not settings_in(files, "config.json").get("is_encoder_decoder")
