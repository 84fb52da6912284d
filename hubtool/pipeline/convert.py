"""`convert`: builds and verifies a release in a folder."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from hubtool.destinations.base import DIST
from hubtool.destinations.folder import folder_destination
from hubtool.destinations.listing import Release
from hubtool.destinations.target import folder_of
from hubtool.formats.base import commands_for
from hubtool.pipeline.build import build
from hubtool.pipeline.committing import BuildResult
from hubtool.pipeline.job import ReleaseJob, job_for, linked, workspace
from hubtool.pipeline.options import DEFAULTS, Options
from hubtool.release.checks import Verification
from hubtool.release.scores import Evaluation, joined


@dataclass(frozen=True)
class Converted(Evaluation):
    """With several formats, the first release has the scores of all."""

    name: str
    path: Path
    built: bool
    """False when the folder already held this release."""
    files: dict[str, str]
    """Each file's sha256."""
    size: int
    verification: Verification
    load: str
    """The line of Python that loads the release."""
    commands: list[str]
    """Shell commands that run it, for GGUF."""
    others: list["Converted"] = field(default_factory=list)
    """The releases in the other formats, if several were asked for."""


def convert(
    what: str | Path, out: str | Path | None = None, *, options: Options = DEFAULTS, force: bool = False
) -> Converted:
    """Builds `what`, a recipe or a checkpoint, in `out`, by default `dist/NAME`."""
    return convert_under(DIST, what, out, options, force)


def convert_under(parent: Path, what: str | Path, out: str | Path | None, options: Options, force: bool) -> Converted:
    with workspace(replace(options, max_disk=None)) as fetcher, ExitStack() as destinations:
        job = job_for(what, out, options, fetcher)
        releases, folders = [], []
        for own_job in job.by_format():
            folder = (
                folder_of(Path(out).expanduser(), own_job.recipe.format, job.formats) if out else parent / own_job.name
            )
            releases.append(ReleaseJob(own_job, destinations.enter_context(folder_destination(folder, force=force))))
            folders.append(folder)
        results = build(job, linked(releases), reuse=not force)
        first, *others = map(_converted, releases, folders, results)
        return replace(first, others=others, **vars(joined([first, *others])))


def _converted(built: ReleaseJob, folder: Path, result: BuildResult) -> Converted:
    assert result.manifest, "only a dry run has none"
    release = Release(folder.resolve(), result.manifest)
    return Converted(
        name=built.job.name,
        path=release.folder,
        built=result.built,
        files={name: record.sha256 for name, record in sorted(release.files.items())},
        size=sum(record.size for record in release.files.values()),
        verification=result.verification,
        load=built.destination.load_line(result.loader, result.commit),
        commands=commands_for(result.manifest, None, folder),
        **vars(result.evaluation),
    )
