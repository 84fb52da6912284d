"""Shared code of the formats that turn a transformers model into files for another runtime.

Each is proven in two steps: the plan in its stock loader, then the files in the runtime. A runtime shows only logits,
and the stock loader also shows each layer, each weight and the source's settings.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hubtool.cards.facts import CardFacts
from hubtool.formats.base import PlannedFile, small_file
from hubtool.gate.base import Candidate, Truth
from hubtool.gate.prove import Gate, Proof, prove
from hubtool.gate.rounding import with_rounding
from hubtool.recipes.schema import Recipe
from hubtool.release.file_kinds import LICENSE_FILE
from hubtool.release.verification import Verification
from hubtool.routes.base import Plan
from hubtool.runtime.errors import InputError
from hubtool.runtime.files import write_file
from hubtool.tensors.dtypes import named
from hubtool.tensors.lazy import Tensors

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
    if recipe.source.hub and plan.family not in (
        "adapter",
        "lora-in-checkpoint",
    ):  # the same model is on the Hub already
        metadata |= {"base_model": recipe.source.hub, "base_model_relation": "quantized"}
    origin = {"base": metadata.get("base_model"), "relation": metadata.get("base_model_relation")}
    return replace(plan.card, template=template, metadata=metadata, values=origin | values)


def side_files(plan: Plan, scratch: Path) -> Path:
    folder = scratch / "side-files"
    for name, content in plan.files.items():
        write_file(folder, name, content)
    return folder


def prove_plan(gate: Gate, plan: Plan, folder: Path) -> Proof:
    """Verifies the plan in its stock loader. `folder` holds the side files. No weights are written."""
    exact = plan.stored("float32")
    return prove(replace(gate, planned=exact), Candidate(folder, exact, is_slow_to_read=True), plan.loaders)


def runtime_gate(gate: Gate, truth: Truth, planned: Tensors, before: Tensors) -> Gate:
    running = truth.worker.submit(truth.run) if gate.level == "forward" else None
    return Gate(gate.level, truth, planned, before, running, step_name="Preparing the answers to expect")


def joined(of_plan: Proof, in_runtime: Verification) -> Verification:
    """Returns one record of both steps. The measures are the runtime's alone, since a record has one tolerance."""
    first = [f"Before conversion: {sentence}" for sentence in of_plan.output_checks[:1]]
    return replace(in_runtime, checks=first + in_runtime.checks) if in_runtime.level == "forward" else in_runtime


def with_rounding_loss(result: Verification, plan: Plan, dtype: str) -> Verification:
    if result.level != "forward":
        return result
    # With no bound on the weights, float16 is not advised.
    return with_rounding(result, plan.tensors, plan.before_merge, named(dtype), largest_weight=math.inf)
