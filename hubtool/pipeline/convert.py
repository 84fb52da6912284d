"""`convert`: builds and verifies a release in a folder."""

from dataclasses import dataclass, replace
from pathlib import Path

from hubtool.destinations.base import DIST
from hubtool.destinations.folder import folder_destination
from hubtool.destinations.listing import Release
from hubtool.formats.table import commands_for
from hubtool.pipeline.build import build
from hubtool.pipeline.job import recipe_for, resolve, workspace
from hubtool.pipeline.options import DEFAULTS, Options
from hubtool.release.verification import Verification


@dataclass(frozen=True)
class Converted:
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


def convert(
    what: str | Path, out: str | Path | None = None, *, options: Options = DEFAULTS, force: bool = False
) -> Converted:
    """Builds `what`, a recipe or a checkpoint, in `out`, by default `dist/NAME`."""
    return convert_under(DIST, what, out, options, force)


def convert_under(parent: Path, what: str | Path, out: str | Path | None, options: Options, force: bool) -> Converted:
    with workspace(replace(options, max_disk=None)) as fetcher:
        job = resolve(recipe_for(what, options), options, fetcher).as_asked(what, out)
        target = Path(out).expanduser() if out else parent / job.name
        with folder_destination(target, force=force) as destination:
            result = build(job, destination, reuse=not force)
            assert result.manifest, "only a dry run has none"
            release = Release(destination.stage.target, result.manifest)
            return Converted(
                name=job.name,
                path=release.folder,
                built=result.built,
                files={name: record.sha256 for name, record in sorted(release.files.items())},
                size=sum(record.size for record in release.files.values()),
                verification=result.verification,
                load=destination.load_line(result.loader, result.commit),
                commands=commands_for(result.manifest, None, target),
            )
