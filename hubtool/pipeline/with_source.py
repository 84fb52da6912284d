"""Opens a release, or another tool's folder or file, together with the source that it is said to come from."""

from dataclasses import dataclass, replace
from pathlib import Path

from hubtool.checkpoints.weights import is_loaded_as_weights, weight_names
from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.files import read_json
from hubtool.destinations.listing import raise_faults
from hubtool.formats.base import Exporter
from hubtool.formats.files import StoredFiles
from hubtool.pipeline.inherit import model_of
from hubtool.pipeline.job import fetch, open_exporter, recipe_for, require_tools, resolve
from hubtool.pipeline.options import Options, overrides_in
from hubtool.pipeline.releases import OpenedRelease, find_release
from hubtool.recipes.catalog import with_overrides
from hubtool.recipes.schema import Recipe
from hubtool.recipes.sources import Fetcher
from hubtool.release.formats import format_of_file
from hubtool.release.manifest import MANIFEST_NAME, Manifest
from hubtool.routes.base import ConvertedModel, Route
from hubtool.routes.image.catalog import architecture_in
from hubtool.streaming.disk_plan import plan_disk

_LARGEST_SIDE_FILE_BYTES = 100_000_000


@dataclass(frozen=True)
class FilesToRun:
    stored: StoredFiles
    manifest: Manifest | None
    """None for another tool's files. Otherwise the files match it."""
    recipe: Recipe
    options: Options
    fetcher: Fetcher

    def open_source(self) -> tuple[Route, ConvertedModel, Exporter]:
        """Raises SourceUnavailable if the source is not to be had here."""
        job = resolve(self.recipe, self.options, self.fetcher, writes_release=False).by_format()[0]
        require_tools(job)
        route = fetch(job)
        model, downloads = model_of(route), self.fetcher.downloads
        downloads.size_caches(plan_disk(downloads.sizes(), [], downloads.limit))
        return route, model, open_exporter(model, job, self.options.verify)


def open_files(release: str | Path, options: Options, fetcher: Fetcher) -> FilesToRun:
    path = Path(release).expanduser()
    if format := format_of_file(path):
        stored = StoredFiles(path.parent, is_foreign=True, file=path.name)
        return _foreign(release, stored, replace(options, format=format), fetcher)
    found = find_release(release, fetcher.release_endpoint, offline=options.offline)
    if MANIFEST_NAME not in found.listing.sizes and options.source:
        stored = replace(found.stored_files(_foreign_files(found), fetcher.downloads), is_foreign=True)
        return _foreign(release, stored, _with_arch(stored.folder, options), fetcher)
    manifest = found.listing.require_manifest()
    raise_faults(found.listing.label, found.listing.faults(manifest), "Build or pull the release again.")
    stored = found.stored_files([MANIFEST_NAME, *manifest.files], fetcher.downloads)
    return FilesToRun(stored, manifest, recipe_of(manifest, options), options, replace(fetcher, from_manifest=True))


def _foreign(label: str | Path, stored: StoredFiles, options: Options, fetcher: Fetcher) -> FilesToRun:
    if not options.source:
        raise InputError(f"{label} does not say what it was made from. Name that with --source.")
    source, options = options.source, replace(options, source=None)
    return FilesToRun(stored, None, recipe_for(source, options), options, fetcher)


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
