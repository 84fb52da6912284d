"""Makes the sizes of one model add up in a release, and keeps a later build from deleting one unasked."""

from dataclasses import replace

from hubtool.destinations.base import Destination
from hubtool.formats.base import Format
from hubtool.formats.safetensors import Safetensors
from hubtool.formats.table import FORMATS
from hubtool.pipeline.job import Job, pins_of, require_tools
from hubtool.release.manifest import Manifest
from hubtool.routes.base import Route
from hubtool.runtime.errors import InputError
from hubtool.runtime.progress import log

# With the sources, these decide what model a file holds.
_OF_THE_MODEL = ("config", "generation", "base_quantization", "merge_into", "ema", "lora_alpha")


def with_published_sizes(job: Job, route: Route, destination: Destination) -> Job:
    """Returns the job with the sizes that the destination has of the same model. They are built and verified again."""
    old, published = destination.listing.manifest, _published_sizes(job.format, destination)
    if not old or not published or old.recipe == job.recipe.stated():
        return job
    wanted = job.format(route.plan(), job.recipe, "none", job.fetcher.scratch).sizes()
    if not (others := [size for size in published if size not in wanted]):
        return job
    stated, sources = job.recipe.stated(), {role: source.files for role, source in pins_of(route).items()}
    has_same_sources = sources == {role: source.files for role, source in old.sources.items()}
    if has_same_sources and all(stated.get(key) == old.recipe.get(key) for key in _OF_THE_MODEL):
        log.info(f"Keeping {', '.join(others)}, which {destination.name} has of the same model")
        job = replace(job, recipe=job.format.with_sizes(job.recipe, [*wanted, *others]))
        require_tools(job)
    elif not destination.may_overwrite:
        raise _would_go(destination, others, "is of another source or other settings, and would go stale")
    return job


def refuse_to_drop_sizes(new: Manifest, destination: Destination) -> None:
    """Raises if a finished release lacks a size that the destination has."""
    format = FORMATS.get(new.release_format, Safetensors)
    others = [size for size in _published_sizes(format, destination) if size not in format.sizes_in(new.files)]
    if others and not destination.may_overwrite:
        raise _would_go(destination, others, "is not in this finished release")


def _published_sizes(format: type[Format], destination: Destination) -> list[str]:
    old = destination.listing.manifest
    return format.sizes_in(name for name in old.files if name in destination.listing.sizes) if old else []


def _would_go(destination: Destination, sizes: list[str], cause: str) -> InputError:
    return InputError(
        f"{', '.join(sizes)} in {destination.name} {cause}. Build it too, by adding --quantize "
        f"{','.join(sizes).lower()}, "
        "or remove it with --force."
    )
