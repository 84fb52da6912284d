"""`convert`: builds and verifies a release in a folder."""

from dataclasses import dataclass
from pathlib import Path

from hubtool.pipeline.build import build_in_place
from hubtool.pipeline.check import Report
from hubtool.pipeline.job import Job, recipe_for, workspace
from hubtool.pipeline.options import DEFAULTS, Options

DIST = Path("dist")


@dataclass(frozen=True)
class Converted:
    name: str
    path: Path
    built: bool
    """False when the folder already held this release."""
    files: dict[str, str]
    """Each file's sha256."""
    size: int
    verification: Report
    load: str
    """The line of Python that loads it."""


def convert(
    what: str | Path, out: str | Path | None = None, *, options: Options = DEFAULTS, force: bool = False
) -> Converted:
    """Builds `what`, a recipe or a checkpoint, in `out`, by default `dist/NAME`."""
    return convert_under(DIST, what, out, options, force)


def convert_under(parent: Path, what: str | Path, out: str | Path | None, options: Options, force: bool) -> Converted:
    with workspace(options) as fetcher:
        job = Job(recipe_for(what, options), options, fetcher)
        target = Path(out).expanduser() if out else parent / job.name
        built, _ = build_in_place(job, target, force=force, rebuild=force)
        release = built.release
        return Converted(
            job.name,
            release.folder,
            built.is_new,
            {name: record.sha256 for name, record in sorted(release.files.items())},
            sum(record.size for record in release.files.values()),
            built.report,
            release.manifest.loader.line(target.as_posix()),
        )
