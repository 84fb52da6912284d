"""`verify`: checks a release's hashes and outputs, or those of a folder or GGUF file that another tool made."""

from dataclasses import dataclass, replace
from pathlib import Path

from hubtool.checkpoints.weights import is_loaded_as_weights, weight_names
from hubtool.common.errors import CheckFailed, InputError, first_few
from hubtool.common.files import read_json
from hubtool.destinations.listing import raise_faults
from hubtool.formats.files import StoredFiles
from hubtool.pipeline.inherit import model_of
from hubtool.pipeline.job import fetch, open_exporter, recipe_for, require_tools, resolve, workspace
from hubtool.pipeline.options import DEFAULTS, Options, overrides_in
from hubtool.pipeline.releases import OpenedRelease, find_release
from hubtool.pipeline.verdict import ModelVerifier
from hubtool.recipes.catalog import with_overrides
from hubtool.recipes.schema import Recipe
from hubtool.recipes.sources import Fetcher
from hubtool.release.checks import Check, Verification
from hubtool.release.file_kinds import is_read_by_runtime
from hubtool.release.formats import format_of_file
from hubtool.release.manifest import MANIFEST_NAME, Manifest
from hubtool.release.report import published_line
from hubtool.routes.image.catalog import architecture_in
from hubtool.streaming.disk_plan import plan_disk

_LARGEST_SIDE_FILE_BYTES = 100_000_000


@dataclass(frozen=True)
class Verified:
    release: str
    hashes_checked: int
    """The number of files whose hashes were checked: zero for a folder with no manifest."""
    verification: Verification


def verify(release: str | Path, *, options: Options = DEFAULTS, endpoint: str | None = None) -> Verified:
    """Raises CheckFailed unless `release` computes what its source does. `options.source` locates a local source."""
    path = Path(release).expanduser()
    with workspace(options, endpoint, limits_disk=True) as fetcher:
        if format := format_of_file(path):
            stored = StoredFiles(path.parent, is_foreign=True, file=path.name)
            return Verified(str(release), 0, _verify_foreign(release, stored, replace(options, format=format), fetcher))
        found = find_release(release, endpoint, offline=options.offline)
        if MANIFEST_NAME in found.listing.sizes or not options.source:
            return Verified(str(release), *_verify_ours(found, options, replace(fetcher, from_manifest=True)))
        stored = replace(found.stored_files(_foreign_files(found), fetcher.downloads), is_foreign=True)
        return Verified(str(release), 0, _verify_foreign(release, stored, _with_arch(stored.folder, options), fetcher))


def _verify_ours(found: OpenedRelease, options: Options, fetcher: Fetcher) -> tuple[int, Verification]:
    """Returns how many hashes were checked, and the record."""
    manifest = found.listing.require_manifest()
    raise_faults(found.listing.label, found.listing.faults(manifest), "Build or pull the release again.")
    stored = found.stored_files([MANIFEST_NAME, *manifest.files], fetcher.downloads)
    if options.verify == "none":
        fetcher.downloads.check_remaining()
        return len(manifest.files), Verification("none")
    if included := [name for name in manifest.included if is_read_by_runtime(name, manifest.release_format)]:
        raise CheckFailed(
            f"The release includes {first_few(included)}, which a runtime would load as the model, and which hubtool "
            "cannot verify. Publish it again without that."
        )
    return len(manifest.files), _verify(recipe_of(manifest, options), stored, options, fetcher)


def _verify_foreign(label: str | Path, stored: StoredFiles, options: Options, fetcher: Fetcher) -> Verification:
    if not options.source:
        raise InputError(f"{label} does not say what it was made from. Name that with --source.")
    if options.verify == "none":
        raise InputError(f"{label} has no manifest, so --verify none would check nothing. Leave it out.")
    source, options = options.source, replace(options, source=None)
    return _verify(recipe_for(source, options), stored, options, fetcher)


def _verify(recipe: Recipe, stored: StoredFiles, options: Options, fetcher: Fetcher) -> Verification:
    job = resolve(recipe, options, fetcher, writes_release=False).by_format()[0]
    require_tools(job)
    route = fetch(job)
    model = model_of(route)
    downloads = fetcher.downloads
    downloads.size_caches(plan_disk(downloads.sizes(), [], downloads.limit))
    exporter = open_exporter(model, job, options.verify)
    verifier = ModelVerifier(route, options.verify, fetcher.scratch)
    checks = verifier.check_files(exporter, stored)
    _refuse_inconclusive(checks)
    verification = verifier.summarize(exporter.model, checks)
    downloads.check_remaining()
    return verification


def _refuse_inconclusive(checks: list[Check]) -> None:
    doubts = [check.text for check in checks if check.outcome == "inconclusive"]
    if doubts:
        measured = [
            published_line(check) for check in checks if check.kind == "published" and check.outcome == "passed"
        ]
        advice = "No fault was found. For a definite answer, verify an F32 file of the same conversion."
        raise CheckFailed("\n".join([f"Inconclusive. {' '.join(doubts)}", *measured, advice]))


def recipe_of(manifest: Manifest, options: Options) -> Recipe:
    recipe = manifest.to_recipe()
    pins = {role: getattr(recipe, role).model_dump(exclude_defaults=True) for role in manifest.sources}
    return with_overrides(recipe.stated() | pins, overrides_in(options), "The options")


def _foreign_files(found: OpenedRelease) -> list[str]:
    try:
        weights = weight_names(found.tree)
    except InputError as error:
        raise CheckFailed(str(error)) from None
    sizes = found.listing.sizes.items()
    small = [name for name, size in sizes if size < _LARGEST_SIDE_FILE_BYTES and not is_loaded_as_weights(name)]
    return [*weights, *(name for name in small if "/" not in name)]


def _with_arch(folder: Path, options: Options) -> Options:
    """Adds the `arch` that the folder's config names, if any, since a bare weights file does not name one."""
    arch = architecture_in(read_json(folder / "config.json")) if (folder / "config.json").is_file() else None
    return replace(options, set={"arch": arch, **options.set}) if arch else options
