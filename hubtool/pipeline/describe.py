"""The step that makes written files a release: its card and its manifest."""

from collections import Counter
from pathlib import Path

from hubtool.formats.base import Format, write_small_file
from hubtool.pipeline.job import Job, pins_of
from hubtool.release.card import card_metadata, render_card
from hubtool.release.finished import Release
from hubtool.release.manifest import CARD_NAME, FORMAT, MANIFEST_NAME, FileRecord, Manifest
from hubtool.release.verification import Verification
from hubtool.routes.base import Route
from hubtool.runtime.files import write_file
from hubtool.runtime.version import __version__


def describe(
    job: Job, route: Route, output: Format, folder: Path, files: dict[str, FileRecord], verification: Verification
) -> Release:
    plan, recipe, sources = output.plan, job.recipe, pins_of(route)
    card = render_card(output.card, recipe, sources, verification, plan.reproducible)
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
        files=files | dict([write_small_file(folder, CARD_NAME, card.encode())]),
    )
    write_file(folder, MANIFEST_NAME, manifest.to_bytes())
    return Release(folder, manifest)
