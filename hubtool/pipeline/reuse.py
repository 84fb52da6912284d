"""Finds a release that is built already, so that a rerun does not build it again."""

from hubtool.cards.edits import NewCard
from hubtool.common.progress import log
from hubtool.common.version import __version__
from hubtool.destinations.base import Destination
from hubtool.destinations.listing import FileListing, Release, is_release_folder, list_folder
from hubtool.pipeline import replacing
from hubtool.pipeline.job import Job, pins_of
from hubtool.routes.base import Route
from hubtool.scoring.rows import are_same_samples


def is_trusted(destination: Destination) -> bool:
    """Returns whether the destination's manifest can be believed. Anyone can write one that says "verified"."""
    return destination.has_trusted_manifest or _was_built_here(destination.listing)


def is_in_place(job: Job, route: Route, destination: Destination) -> bool:
    """Returns whether the destination holds this job's release, with every edit to its card."""
    present = destination.listing
    if not is_trusted(destination) or not _is_up_to_date(job, route, present):
        return False
    manifest = present.require_manifest()
    card = NewCard(manifest.card or "", manifest.card, manifest.recipe, manifest.sources)
    return destination.card_with_edits(card) == present.card_text()


def earlier_build(job: Job, route: Route, destination: Destination) -> Release | None:
    """Returns this job's release, if `convert` or a run that failed to upload left it in a folder."""
    for folder in filter(is_release_folder, destination.earlier_builds):
        listing = list_folder(folder)
        if _was_built_here(listing) and _is_up_to_date(job, route, listing):
            log.info(f"Using {folder}, which is up to date")
            return Release(folder, listing.require_manifest())
    return None


def _is_up_to_date(job: Job, route: Route, listing: FileListing) -> bool:
    """Returns whether the listing holds this job's release, by comparing all that determines its bytes."""
    manifest = listing.manifest
    if manifest is None or (manifest.hubtool, manifest.verification.level) != (__version__, job.options.verify):
        return False
    if manifest.recipe != job.recipe.stated() or bool(manifest.ran_source_code) != route.runs_source_code:
        return False
    if not are_same_samples(job.samples, manifest.samples):
        return False
    sources = {role: source.model_dump() for role, source in pins_of(route).items()}
    return sources == manifest.model_dump()["sources"] and listing.is_whole(manifest)


def _was_built_here(listing: FileListing) -> bool:
    """Returns whether this user's hubtool built the release."""
    return listing.manifest is not None and replacing.recalled(listing.manifest) is not None
