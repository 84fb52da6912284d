"""The gate: runs a family's proof over a folder, at the level asked for."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from hubtool.checkpoints.weights import is_loaded_as_weights, read_weights, weight_paths
from hubtool.formats.safetensors_writer import write_weights
from hubtool.gate import stored as stored_checks
from hubtool.gate.judge import Measure, Mismatch
from hubtool.release.manifest import Level, Verification
from hubtool.routes.base import Plan
from hubtool.runtime.errors import CheckFailed, InputError, first_few
from hubtool.runtime.files import read_json
from hubtool.runtime.progress import log, step
from hubtool.runtime.resources import require_disk, require_memory
from hubtool.runtime.workers import FrameworkError
from hubtool.tensors.dtypes import is_half
from hubtool.tensors.lazy import Tensors

_FRAMEWORKS_BYTES = 1_500_000_000
_BYTES_PER_PARAMETER = 5  # one model at a time, in float32, and room to work
_NOTABLE_LOSS = 0.1


@dataclass(frozen=True)
class Report:
    """What the gate did. The measured figures are in no file of a release."""

    level: Level
    tolerance: float | None = None
    checks: list[str] = field(default_factory=list)
    loaders: list[str] = field(default_factory=list)
    measures: list[Measure] = field(default_factory=list)
    delta_lost: float | None = None
    """The rounding error of 16-bit weights, as a share of an adapter's change."""


def recorded(report: Report) -> Verification:
    return Verification(level=report.level, tolerance=report.tolerance, checks=report.checks, loaders=report.loaders)


def unmeasured(verification: Verification) -> Report:
    return Report(verification.level, verification.tolerance, verification.checks, verification.loaders)


def prepare_gate(plan: Plan, level: Level) -> None:
    if level == "forward":
        need = _FRAMEWORKS_BYTES + _BYTES_PER_PARAMETER * sum(tensor.size for tensor in plan.tensors.values())
        way_out = "Or pass --verify load, which checks names and shapes without loading the weights."
        require_memory(need, "Comparing this model's outputs", way_out)
        plan.proof.prepare()


def run_gate(plan: Plan, folder: Path, level: Level, scratch: Path, *, is_ours: bool) -> Report:
    if level == "none":
        return Report(level)
    try:
        paths = weight_paths(folder)
        stored = read_weights(paths)
    except InputError as error:
        raise CheckFailed(str(error)) from None
    try:
        with step("Checking names and shapes"):
            if level == "forward":
                stored_checks.require_finite(stored)
            plan.proof.check_load(folder, stored)
        if level == "load":
            return Report(level)
        return _check_numbers(plan, folder, stored, scratch, is_ours=is_ours, is_sharded=len(paths) > 1)
    except FrameworkError as error:
        raise CheckFailed(f"The release does not load or run: {error}{_config_differences(plan, folder)}") from None


def _check_numbers(
    plan: Plan, folder: Path, stored: Tensors, scratch: Path, *, is_ours: bool, is_sharded: bool
) -> Report:
    pairs = stored_checks.counterparts(stored, plan.tensors)
    pairs = {name: ours for name, ours in pairs.items() if plan.tensors[ours].shape == stored[name].shape}
    exact = {name: plan.tensors[pairs[name]] if name in pairs else tensor for name, tensor in stored.items()}
    before = {name: plan.before[ours] for name, ours in pairs.items() if ours in plan.before}
    halves = {name: tensor for name, tensor in stored.items() if is_half(tensor.dtype)}
    checked, checks, lost = folder, [], None
    if halves:
        # No tolerance on 16-bit outputs tells a right merge from a wrong one, so the rounding is checked on its own.
        with step("Checking the rounding to 16 bits"):
            stored_checks.require_rounded(halves, exact, before, to_the_bit=is_ours and plan.reproducible)
            lost = stored_checks.delta_lost(stored, exact, before)
        checks.append("The comparison ran in float32, and each stored 16-bit weight is that float32 weight, rounded.")
        if before:
            checks.append("Rounding can lose much of a faint adapter's change. `hubtool verify` measures how much.")
        if any(exact[name].dtype != tensor.dtype for name, tensor in halves.items()):
            unrounded = {**stored, **{name: exact[name] for name in halves}}
            checked = _write_twin(folder, unrounded, scratch / "unrounded", is_sharded)
    try:
        with step("Comparing outputs with the source's"):
            outcome = plan.proof.check_forward(checked, is_ours=is_ours)
    except Mismatch as mismatch:
        suspects = stored_checks.suspects({n: t for n, t in stored.items() if n not in halves}, exact)
        blame = f" Tensors most likely at fault: {first_few(suspects)}." if suspects else ""
        raise CheckFailed(f"Verification failed. {mismatch}{blame}{_config_differences(plan, folder)}") from None
    if lost is not None and lost > _NOTABLE_LOSS:
        log.warning(f"Rounding to 16 bits lost {lost:.0%} of the adapter's delta. --dtype float32 keeps all of it.")
    return Report("forward", outcome.tolerance, outcome.checks + checks, outcome.loaders, outcome.measures, lost)


def _write_twin(folder: Path, tensors: Tensors, twin: Path, is_sharded: bool) -> Path:
    """The folder with its weights as they were before rounding, and sharded if it is, since some loaders mind."""
    size = sum(tensor.nbytes for tensor in tensors.values())
    require_disk(twin, size, "Checking a 16-bit release in float32")
    shutil.rmtree(twin, ignore_errors=True)
    shutil.copytree(
        folder,
        twin,
        ignore=lambda _, names: [n for n in names if is_loaded_as_weights(n) or n[0] == "."],
        copy_function=shutil.copyfile,
    )
    with step("Writing a float32 copy to check", size) as advance:
        write_weights(twin, tensors, size // 2 if is_sharded else size, advance)
    return twin


def _config_differences(plan: Plan, folder: Path) -> str:
    if not (folder / "config.json").is_file():
        return " It has no config.json."
    ours, theirs = json.loads(plan.files["config.json"]), read_json(folder / "config.json")
    keys = [
        key for key in ours if theirs.get(key, ours[key]) != ours[key] and "dtype" not in key and "version" not in key
    ]
    return f" config.json differs from what the source calls for in: {first_few(keys)}." if keys else ""
