"""Lets a later build add a quantization type to a release, and keeps it from deleting one unasked."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError
from hubtool.common.progress import log
from hubtool.common.version import __version__
from hubtool.destinations.base import Destination
from hubtool.destinations.listing import FileListing
from hubtool.formats.base import MultiTypeExporter, exporter_for
from hubtool.formats.files import WrittenFile
from hubtool.pipeline.job import Job, open_exporter, pins_of, require_tools
from hubtool.pipeline.reuse import is_trusted
from hubtool.recipes.schema import joined_words
from hubtool.release.checks import Check
from hubtool.release.formats import FORMATS
from hubtool.release.manifest import Manifest
from hubtool.release.scores import BASE, RELEASE, TRAINED, Score
from hubtool.routes.base import ConvertedModel, Route
from hubtool.scoring.rows import are_same_samples

# With the sources, these decide what model a file holds.
_OF_THE_MODEL = ("config", "generation", "base_quantization", "merge_into", "ema", "lora_alpha")
# These change no byte of a weights file.
_NOT_OF_THE_WEIGHTS = (
    "quantize",
    "related",
    "bert4torch",
    "private",
    "results",
    "tags",
    "datasets",
    "include",
    "included",
)


@dataclass(frozen=True)
class KeptFiles:
    """Weights files that the destination has already, as this build would write them."""

    files: dict[str, WrittenFile] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    types: list[str] = field(default_factory=list)
    given: dict[str, Path] = field(default_factory=dict)
    """What they were made with, and the new types must be too."""


def is_same_model(old: Manifest, job: Job, route: Route) -> bool:
    stated = job.recipe.stated()
    if any(stated.get(key) != old.recipe.get(key) for key in _OF_THE_MODEL):
        return False
    sources = {role: source.files for role, source in pins_of(route).items()}
    return sources == {role: source.files for role, source in old.sources.items()}


def with_published_types(job: Job, route: Route, destination: Destination, model: Callable[[], ConvertedModel]) -> Job:
    """Adds to the job the quantization types that are already published for this model."""
    old, published = destination.listing.manifest, published_files(job.recipe.format, destination.listing)
    if not old or not published or old.recipe == job.recipe.stated():
        return job
    exporter = open_exporter(model(), job, "none")
    assert isinstance(exporter, MultiTypeExporter)
    others = [quant_type for quant_type in published if quant_type not in exporter.types()]
    if not others:
        return job
    if job.recipe.supplied or old.recipe.get("supplied"):
        if not destination.may_overwrite:
            raise InputError(
                f"{destination.name} has {', '.join(others)}, and a release with another tool's file holds only that "
                "file. Choose another place, or replace what is there with --force."
            )
    elif is_same_model(old, job, route):
        log.info(f"Keeping {', '.join(others)}, which {destination.name} already has for this model")
        # Without --quantize, a 16-bit --dtype only chose the file's type. float32 can also change the merge.
        dtype = job.recipe.dtype if job.recipe.quantize or job.recipe.dtype == "float32" else None
        job = job.with_recipe(quantize=joined_words([*exporter.types(), *others]), dtype=dtype)
        require_tools(job)
    elif not destination.may_overwrite:
        raise _would_be_deleted(destination, others, "was made from another source or other settings, so it is stale")
    return job


def kept_files(job: Job, route: Route, destination: Destination, types: list[str]) -> KeptFiles:
    """Returns the destination's files that need not be quantized again, when a build adds a type to them."""
    old, published = destination.listing.manifest, published_files(job.recipe.format, destination.listing)
    if not old or not published.keys() < set(types) or not is_trusted(destination):
        return KeptFiles()
    if job.samples and not are_same_samples(job.samples, old.samples):  # the files must be here to be scored
        return KeptFiles()
    names = [name for of_type in published.values() for name in of_type]
    inputs = [name for name in FORMATS[job.recipe.format].machine_dependent if name in old.files]
    listing = destination.listing
    if not _has_same_weights(old, job, route) or not all(listing.has(n, old.files[n]) for n in (*names, *inputs)):
        return KeptFiles()
    files = {name: WrittenFile(old.files[name], old.tools or {}) for name in names}
    checks = [check for check in old.verification.results if check.subject in files]
    scores = [score for score in old.evaluation.scores if score.model not in (BASE, TRAINED)] if old.evaluation else []
    scores = [replace(score, model=names[0]) if score.model == RELEASE else score for score in scores]
    return KeptFiles(files, checks, scores, list(published), {name: listing.path(name) for name in inputs})


def _has_same_weights(old: Manifest, job: Job, route: Route) -> bool:
    ignored = _NOT_OF_THE_WEIGHTS if old.recipe.get("quantize") else (*_NOT_OF_THE_WEIGHTS, "dtype")

    def of_the_weights(recipe: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in recipe.items() if key not in ignored}

    return (
        (old.hubtool, old.verification.level) == (__version__, job.options.verify)
        and bool(old.ran_source_code) == route.runs_source_code
        and of_the_weights(old.recipe) == of_the_weights(job.recipe.stated())
        and is_same_model(old, job, route)
        and all(old.sources[role].hub == source.hub for role, source in pins_of(route).items())  # a header may name it
    )


def refuse_to_drop_types(new: Manifest, destination: Destination) -> None:
    """Raises if a finished release lacks a type that the destination has."""
    own = _files_by_type(new.release_format, new.files)
    others = [
        quant_type for quant_type in published_files(new.release_format, destination.listing) if quant_type not in own
    ]
    if others and not destination.may_overwrite:
        raise _would_be_deleted(destination, others, "is not in this finished release, so it would be deleted")


def published_files(format: str, listing: FileListing) -> dict[str, list[str]]:
    """Returns the weights files by quantization type, for a format that keeps several types in one repo."""
    old = listing.manifest
    return _files_by_type(format, [name for name in old.files if name in listing.sizes] if old else [])


def _files_by_type(format: str, names: Iterable[str]) -> dict[str, list[str]]:
    exporter = exporter_for(format) if format in FORMATS else None
    return exporter.files_by_type(names) if exporter and issubclass(exporter, MultiTypeExporter) else {}


def _would_be_deleted(destination: Destination, types: list[str], cause: str) -> InputError:
    return InputError(
        f"{', '.join(types)} in {destination.name} {cause}. Build it too, by adding --quantize "
        f"{','.join(types).lower()}, or remove it with --force."
    )
