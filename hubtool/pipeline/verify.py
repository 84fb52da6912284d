"""`verify`: checks a release's hashes and outputs, or those of a folder or GGUF file that another tool made."""

from dataclasses import dataclass
from pathlib import Path

from hubtool.common.errors import CheckFailed, InputError, SourceUnavailable, first_few
from hubtool.pipeline.job import workspace
from hubtool.pipeline.options import DEFAULTS, Options
from hubtool.pipeline.verdict import ModelVerifier
from hubtool.pipeline.with_source import FilesToRun, open_files
from hubtool.release.checks import Check, Verification
from hubtool.release.file_kinds import is_read_by_runtime
from hubtool.release.manifest import Manifest
from hubtool.release.report import published_line


@dataclass(frozen=True)
class Verified:
    release: str
    hashes_checked: int
    """The number of files whose hashes were checked: zero for a folder with no manifest."""
    verification: Verification
    not_checked: str | None = None
    """Why the outputs could not be compared, if the source is not to be had here."""


def verify(release: str | Path, *, options: Options = DEFAULTS, endpoint: str | None = None) -> Verified:
    """Raises CheckFailed unless `release` computes what its source does. `options.source` locates a local source."""
    with workspace(options, endpoint, limits_disk=True) as fetcher:
        files = open_files(release, options, fetcher)
        if files.manifest is None:
            if options.verify == "none":
                raise InputError(f"{release} has no manifest, so --verify none would check nothing. Leave it out.")
            return Verified(str(release), 0, _verify(files))
        verification, not_checked = Verification("none"), None
        if options.verify != "none":
            _refuse_included_weights(files.manifest)
            try:
                verification = _verify(files)
            except SourceUnavailable as cause:
                if options.source or options.bases:  # the user has asked for the comparison
                    raise
                not_checked = str(cause)
        fetcher.downloads.check_remaining()
        return Verified(str(release), len(files.manifest.files), verification, not_checked)


def _refuse_included_weights(manifest: Manifest) -> None:
    if included := [name for name in manifest.included if is_read_by_runtime(name, manifest.release_format)]:
        raise CheckFailed(
            f"The release includes {first_few(included)}, which a runtime would load as the model, and which hubtool "
            "cannot verify. Publish it again without that."
        )


def _verify(files: FilesToRun) -> Verification:
    route, _, exporter = files.open_source()
    verifier = ModelVerifier(route, files.options.verify, files.fetcher.scratch)
    checks = verifier.check_files(exporter, files.stored)
    _refuse_inconclusive(checks)
    verification = verifier.summarize(exporter.model, checks)
    files.fetcher.downloads.check_remaining()
    return verification


def _refuse_inconclusive(checks: list[Check]) -> None:
    doubts = [check.text for check in checks if check.outcome == "inconclusive"]
    if doubts:
        measured = [
            published_line(check) for check in checks if check.kind == "published" and check.outcome == "passed"
        ]
        advice = "No fault was found. For a definite answer, verify an F32 file of the same conversion."
        raise CheckFailed("\n".join([f"Inconclusive. {' '.join(doubts)}", *measured, advice]))
