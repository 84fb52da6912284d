"""`pull`: downloads one commit of a release, and checks every file against its manifest."""

from dataclasses import dataclass
from pathlib import Path

from hubtool.pipeline.releases import find_release
from hubtool.release.folder import folder_destination
from hubtool.release.holdings import raise_faults
from hubtool.release.manifest import CARD_NAME, MANIFEST_NAME
from hubtool.release.verification import Verification
from hubtool.runtime.progress import log


@dataclass(frozen=True)
class Pulled:
    path: Path
    commit: str | None
    files: dict[str, str]
    """Each file's sha256."""
    size: int
    card_edited: bool
    verification: Verification
    load: str


def pull(
    release: str | Path,
    out: str | Path | None = None,
    *,
    force: bool = False,
    offline: bool = False,
    endpoint: str | None = None,
) -> Pulled:
    """Copies `NS/NAME[@REVISION]`, or a release folder, to `out`, by default `./NAME`."""
    found = find_release(release, endpoint, offline=offline)
    holdings, manifest = found.holdings, found.holdings.require_manifest()
    faults = holdings.faults(manifest)
    if card_edited := CARD_NAME in faults and CARD_NAME in holdings.sizes:
        log.warning(f"The card ({CARD_NAME}) of {holdings.label} was edited after the release was built.")
        del faults[CARD_NAME]
    raise_faults(holdings.label, faults, "Nothing was written. Ask its publisher, or pull an earlier NAME@COMMIT.")
    files = {name: holdings.record(name) for name in sorted([*manifest.files, MANIFEST_NAME])}
    target = Path(out).expanduser() if out else Path(found.name)
    with folder_destination(target, force=force) as destination:
        destination.receive(files, holdings.path)
    return Pulled(
        destination.stage.target,
        found.commit,
        {name: record.sha256 for name, record in files.items()},
        sum(record.size for record in files.values()),
        card_edited,
        manifest.verification,
        manifest.loader.line(target.as_posix()),
    )
