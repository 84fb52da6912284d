"""`verify`: checks a release's hashes and reruns the gate, or judges a folder that another tool made."""

from dataclasses import dataclass, replace
from pathlib import Path

from hubtool.checkpoints.weights import is_loaded_as_weights, weight_names
from hubtool.gate.prove import open_gate
from hubtool.pipeline.job import fetch, recipe_for, require_tools, resolve, workspace
from hubtool.pipeline.options import DEFAULTS, Options, overrides_in
from hubtool.pipeline.releases import Found, find_release
from hubtool.recipes.catalog import with_overrides
from hubtool.recipes.schema import Recipe
from hubtool.release.holdings import raise_faults
from hubtool.release.manifest import MANIFEST_NAME, Manifest
from hubtool.release.verification import Verification
from hubtool.routes.image.config import architecture_in
from hubtool.runtime.errors import CheckFailed, InputError
from hubtool.runtime.files import read_json
from hubtool.runtime.progress import step

_LARGEST_SIDE_FILE_BYTES = 100_000_000


@dataclass(frozen=True)
class Verified:
    release: str
    hashes_checked: int
    """Zero for a folder with no manifest."""
    verification: Verification


def verify(release: str | Path, *, options: Options = DEFAULTS, endpoint: str | None = None) -> Verified:
    """Raises CheckFailed unless `release` computes what its source does. `options.source` locates a local source."""
    found = find_release(release, endpoint, offline=options.offline)
    is_ours = MANIFEST_NAME in found.holdings.sizes
    if is_ours or not options.source:
        manifest = found.holdings.require_manifest()
        with step("Checking hashes"):
            raise_faults(found.holdings.label, found.holdings.faults(manifest), "Build or pull the release again.")
        folder, hashes, recipe = found.local_folder([MANIFEST_NAME, *manifest.files]), len(manifest.files), None
        if options.verify == "none":
            return Verified(str(release), hashes, Verification("none"))
        recipe = recipe_of(manifest, options)
    else:
        if options.verify == "none":
            raise InputError(f"{release} has no manifest, so --verify none would check nothing. Leave it out.")
        folder, hashes = _foreign_folder(found), 0
        recipe, options = _foreign_recipe(folder, options), replace(options, source=None)
    with workspace(options, endpoint) as fetcher:
        job = resolve(recipe, options, replace(fetcher, from_manifest=is_ours))
        require_tools(job)
        plan = fetch(job).plan()
        output = job.format(plan, job.recipe, fetcher.scratch)
        gate = open_gate(options.verify, plan.truth, plan.tensors, plan.before)
        return Verified(str(release), hashes, output.prove(gate, folder, allow_gaps=not is_ours))


def recipe_of(manifest: Manifest, options: Options) -> Recipe:
    recipe = manifest.to_recipe()
    pins = {role: getattr(recipe, role).model_dump(exclude_defaults=True) for role in manifest.sources}
    return with_overrides(recipe.stated() | pins, overrides_in(options), "The options")


def _foreign_folder(found: Found) -> Path:
    try:
        weights = weight_names(found.tree)
    except InputError as error:
        raise CheckFailed(str(error)) from None
    sizes = found.holdings.sizes.items()
    small = [name for name, size in sizes if size < _LARGEST_SIDE_FILE_BYTES and not is_loaded_as_weights(name)]
    return found.local_folder([*weights, *(name for name in small if "/" not in name)])


def _foreign_recipe(folder: Path, options: Options) -> Recipe:
    """A bare file of weights does not name its architecture, but the folder made from it may."""
    arch = architecture_in(read_json(folder / "config.json")) if (folder / "config.json").is_file() else None
    stated = {"arch": arch, **options.set} if arch else options.set
    return recipe_for(options.source or "", replace(options, source=None, set=stated))
