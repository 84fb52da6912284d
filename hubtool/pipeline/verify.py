"""`verify`: checks a release's hashes and reruns the gate, or judges a folder or a GGUF file that another tool made."""

from dataclasses import dataclass, replace
from pathlib import Path

from hubtool.checkpoints.weights import is_loaded_as_weights, weight_names
from hubtool.formats.gguf.format import require_llama_cpp
from hubtool.formats.safetensors import Safetensors
from hubtool.gate.prove import open_gate
from hubtool.pipeline.job import Job, fetch, recipe_for, require_tools, resolve, workspace
from hubtool.pipeline.options import DEFAULTS, Options, overrides_in
from hubtool.pipeline.releases import Found, find_release
from hubtool.pipeline.room import expect_release, reading_only, within_budget
from hubtool.recipes.catalog import with_overrides
from hubtool.recipes.schema import Recipe
from hubtool.recipes.sources import Fetcher
from hubtool.release.holdings import raise_faults
from hubtool.release.manifest import MANIFEST_NAME, Manifest
from hubtool.release.verification import Verification
from hubtool.routes.image.catalog import architecture_in
from hubtool.runtime.errors import CheckFailed, InputError
from hubtool.runtime.files import read_json
from hubtool.runtime.progress import step
from hubtool.tensors.lazy import Tensors

_LARGEST_SIDE_FILE_BYTES = 100_000_000


@dataclass(frozen=True)
class Verified:
    release: str
    hashes_checked: int
    """Zero for a folder with no manifest."""
    verification: Verification


def verify(release: str | Path, *, options: Options = DEFAULTS, endpoint: str | None = None) -> Verified:
    """Raises CheckFailed unless `release` computes what its source does. `options.source` locates a local source."""
    if str(release).lower().endswith(".gguf") and (path := Path(release).expanduser()).is_file():
        return Verified(str(release), 0, _verify_gguf(path, options, endpoint))
    found = find_release(release, endpoint, offline=options.offline)
    with workspace(options, endpoint) as fetcher, within_budget(fetcher, options) as fetcher:
        if MANIFEST_NAME in found.holdings.sizes or not options.source:
            return Verified(str(release), *_verify_ours(found, options, replace(fetcher, from_manifest=True)))
        if options.verify == "none":
            raise InputError(f"{release} has no manifest, so --verify none would check nothing. Leave it out.")
        folder, streamed = found.open(_foreign_files(found), fetcher.streams)
        job = resolve(_foreign_recipe(folder, options), replace(options, source=None), fetcher)
        return Verified(str(release), 0, _prove(job, folder, streamed, allow_gaps=True))


def _verify_ours(found: Found, options: Options, fetcher: Fetcher) -> tuple[int, Verification]:
    manifest = found.holdings.require_manifest()
    with step("Checking hashes"):
        raise_faults(found.holdings.label, found.holdings.faults(manifest), "Build or pull the release again.")
    folder, streamed = found.open([MANIFEST_NAME, *manifest.files], fetcher.streams)
    if options.verify == "none":
        with reading_only(fetcher.streams):
            return len(manifest.files), Verification("none")
    job = resolve(recipe_of(manifest, options), options, fetcher)
    return len(manifest.files), _prove(job, folder, streamed, allow_gaps=False)


def _verify_gguf(path: Path, options: Options, endpoint: str | None) -> Verification:
    """Not through the format, which refuses architectures that hubtool does not write."""
    if not options.source:
        raise InputError("A GGUF file does not say what it was made from. Name that with --source.")
    if options.verify == "none":
        raise InputError(f"{path} has no manifest, so --verify none would check nothing. Leave it out.")
    require_llama_cpp()
    from hubtool.formats.gguf.proof import prove_file

    source, options = options.source, replace(options, source=None, format="gguf")
    with workspace(options, endpoint) as fetcher:
        job = resolve(recipe_for(source, options), options, fetcher)
        job.route.require_extras(options.verify)
        plan = fetch(job).plan()
        gate = open_gate(options.verify, plan.truth, plan.tensors, plan.before)
        return prove_file(path, plan, gate, fetcher.scratch, is_ours=False)


def _prove(job: Job, folder: Path, streamed: dict[str, Tensors], *, allow_gaps: bool) -> Verification:
    require_tools(job)
    expect_release(job.fetcher, job.recipe, is_written=False)
    plan = fetch(job).plan()
    output = job.format(plan, job.recipe, job.fetcher.scratch)
    if isinstance(output, Safetensors):
        output.streamed = streamed
    with reading_only(job.fetcher.streams, plan):
        gate = open_gate(job.options.verify, plan.truth, plan.tensors, plan.before)
        return output.prove(gate, folder, allow_gaps=allow_gaps)


def recipe_of(manifest: Manifest, options: Options) -> Recipe:
    recipe = manifest.to_recipe()
    pins = {role: getattr(recipe, role).model_dump(exclude_defaults=True) for role in manifest.sources}
    return with_overrides(recipe.stated() | pins, overrides_in(options), "The options")


def _foreign_files(found: Found) -> list[str]:
    try:
        weights = weight_names(found.tree)
    except InputError as error:
        raise CheckFailed(str(error)) from None
    sizes = found.holdings.sizes.items()
    small = [name for name, size in sizes if size < _LARGEST_SIDE_FILE_BYTES and not is_loaded_as_weights(name)]
    return [*weights, *(name for name in small if "/" not in name)]


def _foreign_recipe(folder: Path, options: Options) -> Recipe:
    """A bare file of weights does not name its architecture, but the folder made from it may."""
    arch = architecture_in(read_json(folder / "config.json")) if (folder / "config.json").is_file() else None
    stated = {"arch": arch, **options.set} if arch else options.set
    return recipe_for(options.source or "", replace(options, source=None, set=stated))
