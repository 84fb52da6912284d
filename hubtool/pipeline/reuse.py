"""When a build need not be made again."""

from pathlib import Path

from hubtool.pipeline.job import Job, pins_of
from hubtool.release.finished import Release, is_release_folder
from hubtool.release.holdings import Holdings, of_folder
from hubtool.release.manifest import CARD_NAME, Manifest
from hubtool.routes.base import Route
from hubtool.runtime.cache import cache_folder, cache_key
from hubtool.runtime.progress import log
from hubtool.runtime.version import __version__


def is_up_to_date(job: Job, route: Route, holdings: Holdings) -> bool:
    """Whether it holds the release that this job makes. Every byte follows from what is compared."""
    manifest = holdings.manifest
    if manifest is None or (manifest.hubtool, manifest.verification.level) != (__version__, job.options.verify):
        return False
    if manifest.recipe != job.recipe.stated() or bool(manifest.ran_source_code) != route.runs_source_code:
        return False
    sources = {role: source.model_dump() for role, source in pins_of(route).items()}
    return sources == manifest.model_dump()["sources"] and holdings.is_whole(manifest)


def earlier_build(job: Job, route: Route, folders: list[Path]) -> Release | None:
    for folder in filter(is_release_folder, folders):
        holdings = of_folder(folder)
        if was_built_here(holdings) and is_up_to_date(job, route, holdings):
            log.info(f"Using {folder}, which is up to date")
            return Release(folder, holdings.require_manifest())
    return None


def was_built_here(holdings: Holdings) -> bool:
    """Anyone can write a manifest that says "verified", so a folder's counts only if this user's hubtool made it."""
    return holdings.manifest is not None and _receipt(holdings.manifest).exists()


def remember_build(release: Release) -> None:
    _receipt(release.manifest).touch()


def _receipt(manifest: Manifest) -> Path:
    """Named for all that the manifest says, but for the card, which people may edit."""
    files = {name: record for name, record in manifest.files.items() if name != CARD_NAME}
    without_card = manifest.model_copy(update={"files": files, "card": None})
    return cache_folder("built") / cache_key(without_card.to_bytes().decode())
