"""Adds the card and the manifest to the written files."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from hubtool.cards.edits import NewCard
from hubtool.cards.facts import CardFacts
from hubtool.cards.markdown import linked_files
from hubtool.cards.render import card_metadata, render_card
from hubtool.common.errors import InputError, first_few
from hubtool.common.files import write_file
from hubtool.common.progress import log
from hubtool.common.version import __version__
from hubtool.destinations.base import Destination
from hubtool.destinations.listing import Release
from hubtool.formats.base import Exporter
from hubtool.formats.files import WrittenFile
from hubtool.pipeline.job import Job, pins_of
from hubtool.release.checks import Verification
from hubtool.release.file_kinds import holds_weights
from hubtool.release.manifest import CARD_NAME, FORMAT, MANIFEST_NAME, FileRecord, LoaderRecord, Manifest
from hubtool.release.scores import Evaluation
from hubtool.routes.base import Route


def draft_card(
    job: Job, route: Route, exporter: Exporter, names: Mapping[str, int], destination: Destination
) -> NewCard:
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
    facts = replace(_card_facts(exporter, names), evaluation=old.evaluation if old and job.recipe.samples else None)
    card = render_card(facts, job.recipe, sources, verification, exporter.model.reproducible)
    linkable = {*names, *present.sizes, MANIFEST_NAME, CARD_NAME}
    if absent := [name for name in linked_files(card) if name not in linkable and not holds_weights(name)]:
        log.warning(f"The card links to {first_few(absent)}, which the release lacks. Name it in `include`.")
    return NewCard(card, card, job.recipe.stated(), sources)


def describe(
    job: Job,
    route: Route,
    exporter: Exporter,
    loader: LoaderRecord,
    folder: Path,
    written: Mapping[str, WrittenFile],
    verification: Verification,
    evaluation: Evaluation | None,
) -> Release:
    """Writes the card and the manifest in `folder`, and returns the finished release."""
    model, recipe, sources = exporter.model, job.recipe, pins_of(route)
    files = {name: file.record for name, file in written.items()}
    facts = _card_facts(exporter, {name: record.size for name, record in files.items()})
    facts = replace(facts, evaluation=evaluation and evaluation.as_published())
    card = render_card(facts, recipe, sources, verification, model.reproducible)
    write_file(folder, CARD_NAME, card.encode())
    manifest = Manifest(
        format=FORMAT,
        hubtool=__version__,
        family=model.family,
        recipe=recipe.stated(),
        inferred=model.inferred,
        sources=sources,
        skipped=Counter(model.skipped.values()),
        license=card_metadata(facts, recipe).get("license"),
        reproducible=model.reproducible,
        ran_source_code=route.runs_source_code or None,
        tools=_tool_versions(written.values()) or None,
        verification=verification,
        evaluation=evaluation,
        loader=loader,
        card=card,
        files=files | {CARD_NAME: FileRecord.of(folder / CARD_NAME)},
    )
    write_file(folder, MANIFEST_NAME, manifest.to_bytes())
    return Release(folder, manifest)


def _card_facts(exporter: Exporter, sizes: Mapping[str, int]) -> CardFacts:
    included = exporter.recipe.included.files
    return exporter.card(
        {name: size for name, size in sizes.items() if name not in included and not name.startswith("adapter/")}
    )


def _tool_versions(files: Iterable[WrittenFile]) -> dict[str, str]:
    """Files that are kept from an earlier build may have been written by another version of the same program."""
    versions: dict[str, set[str]] = {}
    for file in files:
        for tool, version in file.tools.items():
            versions.setdefault(tool, set()).update(version.split(" and "))
    return {tool: " and ".join(sorted(used)) for tool, used in versions.items()}
