"""Helpers for the formats that turn a transformers model into files for another runtime."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError
from hubtool.routes.base import ConvertedModel
from hubtool.tensors.lazy import LazyTensor
from hubtool.verification.base import Artifact
from hubtool.verification.published import in_dtype, run_rounded_weights
from hubtool.verification.verifier import Verifier

Files = Mapping[str, bytes]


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
