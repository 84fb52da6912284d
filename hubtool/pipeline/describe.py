"""The step that makes written files a release: its card, its further files and its manifest."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from hubtool.formats.base import Format, write_small_file
from hubtool.pipeline.further_files import further_files, write_further_files
from hubtool.pipeline.job import Job, pins_of
from hubtool.pipeline.keep_edits import would_change_card
from hubtool.release.card.facts import CardFacts
from hubtool.release.card.markdown import linked_files
from hubtool.release.card.metadata import card_metadata
from hubtool.release.card.render import render_card
from hubtool.release.card.table import rounding_row, weight_rows
from hubtool.release.destination import Destination
from hubtool.release.finished import Release
from hubtool.release.manifest import CARD_NAME, FORMAT, MANIFEST_NAME, FileRecord, Manifest
from hubtool.release.strays import holds_weights
from hubtool.release.verification import Verification
from hubtool.routes.base import Route
from hubtool.runtime.errors import InputError, first_few
from hubtool.runtime.files import write_file
from hubtool.runtime.progress import log
from hubtool.runtime.version import __version__


def check_description(job: Job, route: Route, output: Format, destination: Destination) -> None:
    """Refuses, before any weight is written, what `describe` and the commit would refuse after."""
    names = [*output.plan.files, *further_files(job, route, output.plan.files)]
    if job.recipe.license == "other" and not job.recipe.license_link and "LICENSE" not in names:
        raise InputError(
            "license 'other' needs its text. Put a file named LICENSE beside the recipe or in the checkpoint, "
            "or give a license_link."
        )
    old, sources = destination.holdings.manifest, pins_of(route)
    verification = old.verification if old else Verification("none")
    card = render_card(output.card, job.recipe, sources, verification, output.plan.reproducible)
    present = {*names, *destination.holdings.sizes, MANIFEST_NAME, CARD_NAME}
    if absent := [name for name in linked_files(card) if name not in present and not holds_weights(name)]:
        log.warning(f"The card links to {first_few(absent)}, which the release lacks. Name it in `include`.")
    if not old:
        return
    draft = old.model_copy(update={"card": card, "recipe": job.recipe.stated(), "sources": sources})
    would_change_card(draft, destination, job.name)
    if job.has_default_name and Path(destination.name).name == job.name and not old.has_weights_of(draft):
        log.warning(
            f"{destination.name} holds a release from a different source, which this one replaces because both have "
            f"the default name {job.name}. That is as it should be for a later checkpoint of the same run. "
            "To keep both, name this one with --set name=OTHER."
        )


def describe(
    job: Job, route: Route, output: Format, folder: Path, files: dict[str, FileRecord], verification: Verification
) -> Release:
    plan, recipe, sources = output.plan, job.recipe, pins_of(route)
    card = render_card(_with_table(output, files), recipe, sources, verification, plan.reproducible)
    files = files | write_further_files(job, route, folder, files)
    manifest = Manifest(
        format=FORMAT,
        hubtool=__version__,
        family=plan.family,
        recipe=recipe.stated(),
        inferred=plan.inferred,
        sources=sources,
        skipped=Counter(plan.skipped.values()),
        license=card_metadata(output.card, recipe).get("license"),
        reproducible=plan.reproducible,
        ran_source_code=route.runs_source_code or None,
        tools=output.tools or None,
        verification=verification,
        loader=output.loader_record,
        card=card,
        files=files | dict([write_small_file(folder, CARD_NAME, card.encode())]),
    )
    write_file(folder, MANIFEST_NAME, manifest.to_bytes())
    return Release(folder, manifest)


def _with_table(output: Format, files: dict[str, FileRecord]) -> CardFacts:
    plan, recipe = output.plan, output.recipe
    size = sum(record.size for name, record in files.items() if holds_weights(name))
    rows = weight_rows(plan.stored(recipe.dtype), size)
    if recipe.quantize:  # its own rounding is far larger, and is not measured
        return replace(output.card, table=rows | {"Type": recipe.quantize.upper()} | output.card.table)
    return replace(output.card, table=rows | rounding_row(plan.rounding_loss(recipe.dtype)) | output.card.table)
