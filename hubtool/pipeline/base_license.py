"""Looks up the licence of the base that a checkpoint's README names, when no file of the sources states one."""

from hubtool.cards.carried import base_to_ask_for_license, license_of_base
from hubtool.common.errors import HubtoolError
from hubtool.common.progress import log
from hubtool.pipeline.job import Job, all_fetched
from hubtool.release.manifest import CARD_NAME, Manifest
from hubtool.routes.base import Route


def with_base_license(job: Job, route: Route, earlier: Manifest | None) -> Job:
    """Returns the job with the licence in its recipe, and so in the manifest, from which `reproduce` takes it."""
    if job.fetcher.from_manifest or job.recipe.license:
        return job
    own, *of_bases = (taken.paths for taken in all_fetched(route))
    base = base_to_ask_for_license(own, of_bases)
    if not base:
        return job
    hub = job.fetcher.hub
    try:  # the client falls back on its cache, and a build needs no network for this, so it is tried once
        readme = hub.call(
            f"read the card of {base}",
            lambda: hub.api.hf_hub_download(base, CARD_NAME, local_files_only=hub.offline),
            1,
        )
    except HubtoolError:
        log.info(f"The card of {base} could not be read, so no licence is taken from it")
        has_same_base = earlier and base in (earlier.card or "")
        return job.with_recipe(base_license=earlier.to_recipe().base_license) if earlier and has_same_base else job
    return job.with_recipe(base_license=license_of_base(base, readme))
