"""Makes written files a release, by adding the card and the manifest."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from hubtool.cards.edits import NewCard
from hubtool.cards.markdown import linked_files
from hubtool.cards.render import card_metadata, render_card
from hubtool.destinations.base import Destination
from hubtool.destinations.listing import Release
from hubtool.formats.base import Format, WrittenFile
from hubtool.pipeline.job import Job, pins_of
from hubtool.release.file_kinds import holds_weights
from hubtool.release.manifest import CARD_NAME, FORMAT, MANIFEST_NAME, FileRecord, Manifest
from hubtool.release.verification import Verification
from hubtool.routes.base import Route
from hubtool.runtime.errors import InputError, first_few
from hubtool.runtime.files import write_file
from hubtool.runtime.progress import log
from hubtool.runtime.version import __version__


def draft_card(job: Job, route: Route, format: Format, names: Mapping[str, int], destination: Destination) -> NewCard:
    """Returns the card as far as it is known before the build, and refuses what `describe` would refuse after."""
    if job.recipe.license == "other" and not job.recipe.license_link and "LICENSE" not in names:
        raise InputError(
            "license 'other' needs its text. Put a file named LICENSE beside the recipe or in the checkpoint, "
            "or give a license_link."
        )
    present = destination.listing
    old = present.manifest
    # The card does not show the hashes of local files, so the writer seldom has to wait for them. It does if they
    # must tell whether the edits to an earlier card are of the same source.
    needs_hashes = old or destination.has_converted_release()
    sources = {
        role: taken.record if needs_hashes or taken.origin.url or taken.is_recent or taken.base else taken.origin
        for role, taken in route.fetched.items()
    }
    verification = old.verification if old else Verification("none")
    card = render_card(format.card(names), job.recipe, sources, verification, format.plan.reproducible)
    linkable = {*names, *present.sizes, MANIFEST_NAME, CARD_NAME}
    if absent := [name for name in linked_files(card) if name not in linkable and not holds_weights(name)]:
        log.warning(f"The card links to {first_few(absent)}, which the release lacks. Name it in `include`.")
    return NewCard(card, card, job.recipe.stated(), sources)


def describe(
    job: Job, route: Route, format: Format, folder: Path, written: Mapping[str, WrittenFile], verification: Verification
) -> Release:
    """Writes the card and the manifest in `folder`, and returns the finished release."""
    plan, recipe, sources = format.plan, job.recipe, pins_of(route)
    files = {name: file.record for name, file in written.items()}
    facts = format.card({name: record.size for name, record in files.items()})
    of_model = [name for name in files if name not in recipe.included.files and not name.startswith("adapter/")]
    rows = format.weight_rows(sum(files[name].size for name in of_model if holds_weights(name)))
    card = render_card(replace(facts, table=rows | facts.table), recipe, sources, verification, plan.reproducible)
    write_file(folder, CARD_NAME, card.encode())
    manifest = Manifest(
        format=FORMAT,
        hubtool=__version__,
        family=plan.family,
        recipe=recipe.stated(),
        inferred=plan.inferred,
        sources=sources,
        skipped=Counter(plan.skipped.values()),
        license=card_metadata(facts, recipe).get("license"),
        reproducible=plan.reproducible,
        ran_source_code=route.runs_source_code or None,
        tools={tool: version for file in written.values() for tool, version in file.tools.items()} or None,
        verification=verification,
        loader=format.loader_record(),
        card=card,
        files=files | {CARD_NAME: FileRecord.of(folder / CARD_NAME)},
    )
    write_file(folder, MANIFEST_NAME, manifest.to_bytes())
    return Release(folder, manifest)
