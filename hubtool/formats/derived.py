"""Shared code of the formats that turn a transformers model into files for another runtime.

Each is proven in two steps: the plan in its stock loader, then the files in the runtime. A runtime shows only logits,
and the stock loader also shows each layer, each weight and the source's settings.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hubtool.cards.facts import CardFacts
from hubtool.formats.base import PlannedFile, small_file
from hubtool.gate.base import Candidate, Truth
from hubtool.gate.prove import Gate, prove
from hubtool.gate.published import in_dtype, run_rounded_weights
from hubtool.recipes.schema import Recipe
from hubtool.release.file_kinds import LICENSE_FILE
from hubtool.release.verification import Check
from hubtool.routes.base import Plan
from hubtool.routes.table import ADAPTER_FAMILIES
from hubtool.runtime.errors import InputError
from hubtool.runtime.files import write_files
from hubtool.tensors.lazy import LazyTensor, Tensors

Files = Mapping[str, bytes]


def settings_in(files: Files, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"The source's {name} is not a JSON object: {error}. Mend it, or fetch it again.") from None


def license_files(plan: Plan) -> list[PlannedFile]:
    """Returns the licence files, which go with the weights in any format."""
    return [small_file(name, content) for name, content in plan.files.items() if LICENSE_FILE.fullmatch(name)]


def card_of(plan: Plan, recipe: Recipe, template: str, library: str, **values: object) -> CardFacts:
    metadata = plan.card.metadata | {"library_name": library}
    if recipe.source.hub and plan.family not in ADAPTER_FAMILIES:  # the same model is on the Hub already
        metadata |= {"base_model": recipe.source.hub, "base_model_relation": "quantized"}
    origin = {"base": metadata.get("base_model"), "relation": metadata.get("base_model_relation")}
    return replace(plan.card, template=template, metadata=metadata, values=origin | values)


def side_files(plan: Plan, scratch: Path) -> Path:
    folder = scratch / "side-files"
    write_files(folder, plan.files)
    return folder


def prove_plan(gate: Gate, plan: Plan, folder: Path) -> list[Check]:
    """Verifies the plan in its stock loader. `folder` holds the side files. No weights are written."""
    exact = plan.stored("float32")
    checks = prove(replace(gate, planned=exact), Candidate(folder, exact, is_slow_to_read=True), plan.loaders)
    return [
        replace(check, kind="before export", text=f"Before conversion: {check.text}")
        for check in checks
        if check.kind == "outputs"
    ]


def runtime_gate(gate: Gate, truth: Truth, planned: Tensors, before: Tensors) -> Gate:
    running = truth.worker.submit(truth.run) if gate.level == "forward" else None
    return Gate(gate.level, truth, planned, before, running, step_name="Preparing the answers to expect")


def to_nearest(tensor: LazyTensor) -> LazyTensor:
    return replace(tensor, rounding_key=None)


def require_nearest_keeps_adapter(gate: Gate, plan: Plan, dtype: str, side_files: Path) -> None:
    """Raises if rounding the merge to nearest, as a file's maker did, loses the adapter."""
    rounded = in_dtype({name: to_nearest(tensor) for name, tensor in plan.tensors.items()}, dtype)
    run_rounded_weights(gate, Candidate(side_files, rounded), plan.loaders)
