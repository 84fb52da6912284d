"""Plans one release of a converted model, and refuses it before any work if it could not be committed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hubtool.common.privacy import refuse_access_tokens
from hubtool.common.progress import log
from hubtool.destinations.base import Destination
from hubtool.formats.base import Exporter, ExportPlan, MultiTypeExporter
from hubtool.formats.files import PlannedFile
from hubtool.pipeline.describe import draft_card
from hubtool.pipeline.further_files import further_files
from hubtool.pipeline.job import Job, ReleaseJob, open_exporter
from hubtool.pipeline.quantizations import KeptFiles, kept_files
from hubtool.release.checks import Level
from hubtool.release.manifest import CARD_NAME
from hubtool.routes.base import ConvertedModel, Route
from hubtool.streaming.disk_plan import SizedFile


@dataclass(frozen=True, kw_only=True)
class PlannedRelease:
    job: Job
    destination: Destination
    exporter: Exporter
    plan: ExportPlan
    files: list[PlannedFile]
    """The exporter's planned files, and those that the recipe adds."""
    kept: KeptFiles
    card_size: int

    @property
    def sized_files(self) -> list[SizedFile]:
        """Everything that the build writes, but for the card and the manifest."""
        return [*self.files, *(SizedFile(name=name, size=size) for name, size in self.plan.estimated.items())]

    @property
    def sizes(self) -> Mapping[str, int]:
        return {file.name: file.size for file in self.sized_files}


def plan_release(
    release: ReleaseJob, route: Route, model: ConvertedModel, level: Level, *, reuse: bool
) -> PlannedRelease:
    job, destination = release
    exporter, kept = open_exporter(model, job, level), KeptFiles()
    if reuse and isinstance(exporter, MultiTypeExporter):
        kept = kept_files(job, route, destination, exporter.types())
        exporter = replace(exporter, kept_types=kept.types, given={**kept.given, **job.given})
    plan = exporter.plan()
    for tool, sha256 in exporter.tools_to_pin().items():
        if job.recipe.tools.files.get(tool, sha256) != sha256:
            log.warning(
                f"This {tool} is not the one in the lock file, so the bytes may differ from other builds'. Install the "
                "version that the recipe was locked with, or run `hubtool lock` again."
            )
    sizes = {name: file.record.size for name, file in kept.files.items()}
    sizes |= {**plan.estimated, **{file.name: file.size for file in plan.files}}
    further = further_files(job, route, sizes)
    files = {file.name: file for file in (*plan.files, *further)}  # an included licence replaces the source's
    card = draft_card(job, route, exporter, sizes | {file.name: file.size for file in further}, destination)
    for name, content in (exporter.model.files | {CARD_NAME: card.text.encode()}).items():  # a format may embed these
        refuse_access_tokens(name, [content])
    destination.prepare(card)
    return PlannedRelease(
        job=job,
        destination=destination,
        exporter=exporter,
        plan=plan,
        files=list(files.values()),
        kept=kept,
        card_size=len(card.text.encode()),
    )
