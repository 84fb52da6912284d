"""`reproduce`: builds a release again from its manifest alone, and compares bytes."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from hubtool.checkpoints.weights import is_loaded_as_weights, read_folder
from hubtool.common.errors import InputError
from hubtool.common.progress import log
from hubtool.common.version import __version__
from hubtool.destinations.listing import FileListing, Release
from hubtool.pipeline.build import build_in_scratch
from hubtool.pipeline.diff import tensor_differences
from hubtool.pipeline.job import resolve, workspace
from hubtool.pipeline.options import DEFAULTS, Options
from hubtool.pipeline.releases import OpenedRelease, find_release
from hubtool.pipeline.with_source import recipe_of
from hubtool.recipes.schema import Recipe, Source
from hubtool.release.formats import FORMATS
from hubtool.release.manifest import CARD_NAME
from hubtool.streaming.downloads import Downloads


@dataclass(frozen=True)
class Reproduced:
    release: str
    identical: bool
    made_by: str
    """The version of hubtool that made the release."""
    rebuilt_by: str
    files: dict[str, str]
    """Each file that differs, and how."""
    tensors: list[str]


def reproduce(release: str | Path, *, options: Options = DEFAULTS, endpoint: str | None = None) -> Reproduced:
    """Rebuilds a release from its manifest, and returns the differences. Verification is left to `verify`."""
    found = find_release(release, endpoint, offline=options.offline)
    listing, manifest = found.listing, found.listing.require_manifest()
    if manifest.recipe.get("supplied"):
        raise InputError(
            "Another tool made this release's weights, so hubtool cannot rebuild them. Use `hubtool verify`."
        )
    if manifest.hubtool != __version__:
        log.warning(
            f"This release was made by hubtool {manifest.hubtool}, and this is {__version__}. "
            "Only that version promises the same bytes."
        )
    if not manifest.reproducible:
        log.warning("peft merged this release in memory, so its weights may differ in the last bits.")
    files = listing.faults(manifest)
    options = replace(options, verify="none" if manifest.reproducible else "forward")
    with workspace(options, endpoint, limits_disk=True) as fetcher:
        recipe = _with_included(recipe_of(manifest, options), found, files)
        job = resolve(recipe, options, replace(fetcher, from_manifest=True))
        names = manifest.files.keys() & FORMATS[job.formats[0]].machine_dependent
        job = replace(job, given={name: listing.path(name) for name in names if name not in files})
        built = build_in_scratch(job, copied=manifest)
        files = _differing_files(listing, built, skip=files) | files
        tensors = _differing_tensors(found, built, fetcher.downloads) if any(map(is_loaded_as_weights, files)) else []
    return Reproduced(str(release), not files, manifest.hubtool, __version__, dict(sorted(files.items())), tensors)


def _with_included(recipe: Recipe, found: OpenedRelease, faults: dict[str, str]) -> Recipe:
    """Returns the recipe with the release's own copies as the source of included files, which are never changed."""
    manifest, pins = found.listing.require_manifest(), recipe.included.files
    whole = {name: pins[name] for name, record in manifest.files.items() if pins.get(name) == record.sha256}
    whole = {name: sha256 for name, sha256 in whole.items() if name not in faults}
    folder = found.local_folder(list(whole)) if whole else None
    return recipe.model_copy(update={"included": Source(path=folder, files=whole)})


def _differing_files(listing: FileListing, built: Release, *, skip: Collection[str]) -> dict[str, str]:
    published, rebuilt, differing = listing.require_manifest().files, built.files, {}
    for name in (rebuilt.keys() | published.keys()) - set(skip):
        if name not in rebuilt:
            differing[name] = "is not in the rebuild"
        elif name == CARD_NAME:  # its author's part may have been edited since
            if rebuilt[name] != published.get(name):
                differing[name] = "differs from the rebuild"
        elif not listing.has(name, rebuilt[name]):
            differing[name] = "differs from the rebuild" if name in listing.sizes else "is only in the rebuild"
    return differing


def _differing_tensors(found: OpenedRelease, rebuilt: Release, downloads: Downloads) -> list[str]:
    if not all((rebuilt.folder / name).exists() for name in rebuilt.files):
        log.warning("The rebuild was streamed, so its files are compared, and not their tensors.")
        return []
    try:
        weights = [name for name in found.listing.sizes if is_loaded_as_weights(name)]
        if found.snapshot:
            downloads.choose_remote_shards(found.snapshot, weights)
        published = read_folder(found.local_folder(weights)) if weights else {}
    except InputError as error:
        log.warning(f"The tensors cannot be compared: {error}")
        return []
    added, removed, changed = tensor_differences(published, read_folder(rebuilt.folder))
    return [*(change.name for change in changed), *added, *removed]
