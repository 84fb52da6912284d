"""Commands that check: pull, verify, evaluate, reproduce, inspect, diff and doctor."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import hubtool
from hubtool.cli.flags import BASE, SCORING, Endpoint, Force, Json, Offline, ReleaseName, examples, with_options
from hubtool.cli.output import columns, run, usage_rows
from hubtool.cli.scores import describe_scores
from hubtool.common.errors import CheckFailed, first_few
from hubtool.common.text import format_size
from hubtool.pipeline.options import Options
from hubtool.release.report import report_rows

if TYPE_CHECKING:
    from hubtool.pipeline.diff import Differences
    from hubtool.pipeline.doctor import Diagnosis
    from hubtool.pipeline.inspect import Inspected
    from hubtool.pipeline.pull import Pulled
    from hubtool.pipeline.reproduce import Reproduced
    from hubtool.pipeline.verify import Verified

app = typer.Typer()
_SOURCE_FLAGS = ("source", *BASE, "set", "offline", "locked", "trust_remote_code")
_ANY_CHECKPOINT = "A checkpoint, an adapter or a release in any format: a folder, a file or a Hub id."


@app.command(epilog=examples("pull me/my-whisper@v1 --out ./whisper"))
def pull(
    release: ReleaseName,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The default is ./NAME.")] = None,
    force: Force = False,
    offline: Offline = False,
    endpoint: Endpoint = None,
    as_json: Json = False,
) -> None:
    """Download one commit of a release, and check every file against its manifest."""
    run(lambda: hubtool.pull(release, out, force=force, offline=offline, endpoint=endpoint), _describe_pulled, as_json)


def _describe_pulled(result: "Pulled") -> list[str]:
    hashes = "match the manifest" + (", except for the edited card" if result.card_edited else "")
    facts = [
        ("commit", result.commit),
        ("hashes", hashes),
        *report_rows(result.verification, with_remedies=False),
        *usage_rows(result.load, result.commands),
    ]
    headline = f"Pulled {result.path} ({len(result.files)} files, {format_size(result.size)})"
    return [headline, *columns((row for row in facts if row[1]), "  ")]


@app.command(epilog=examples("verify me/resnet50-a1", "verify ./merged-by-a-script --source ./adapter"))
@with_options(*_SOURCE_FLAGS, "verify", "max_disk")
def verify(release: ReleaseName, *, options: Options, endpoint: Endpoint = None, as_json: Json = False) -> None:
    """Check a release's hashes, and compare it with its source. With --source, judge any tool's folder or GGUF."""
    run(lambda: hubtool.verify(release, options=options, endpoint=endpoint), _describe_verified, as_json)


def _describe_verified(result: "Verified") -> list[str]:
    report = result.verification
    rows = [("hashes", f"{result.hashes_checked} files match" if result.hashes_checked else "no manifest")]
    if result.not_checked:
        rows.append(("outputs", f"not compared. {result.not_checked}"))
        return [f"The files of {result.release} are intact, but were not run", *columns(rows, "  ")]
    rows += report_rows(report) if report.measures else [("outputs", f"not compared (--verify {report.level})")]
    return [f"Passed: {result.release}", *columns(rows, "  ")]


@app.command(
    epilog=examples(
        "evaluate ./release --samples held-out.jsonl",
        "evaluate me/poet-GGUF --source ./adapter --samples held-out.jsonl",
    )
)
@with_options(*SCORING, *_SOURCE_FLAGS)
def evaluate(release: ReleaseName, *, options: Options, endpoint: Endpoint = None, as_json: Json = False) -> None:
    """Score each file of a release on your own samples, beside the trained model and its base."""
    run(lambda: hubtool.evaluate(release, options=options, endpoint=endpoint), describe_scores, as_json)


@app.command(epilog=examples("reproduce me/resnet50-a1", "reproduce dist/my-model --source ./checkpoint"))
@with_options(*_SOURCE_FLAGS, "max_disk")
def reproduce(release: ReleaseName, *, options: Options, endpoint: Endpoint = None, as_json: Json = False) -> None:
    """Build a release again from its manifest, and compare bytes."""
    result = run(lambda: hubtool.reproduce(release, options=options, endpoint=endpoint), _describe_reproduced, as_json)
    if not result.identical:
        raise typer.Exit(CheckFailed.exit_code)


def _describe_reproduced(result: "Reproduced") -> Iterator[str]:
    yield f"Reproduced {result.release}: every byte is the same" if result.identical else f"{result.release} differs:"
    yield from (f"  {name} {how}" for name, how in result.files.items())
    if result.tensors:
        yield f"  tensors: {first_few(result.tensors, 20)}"
    if result.made_by != result.rebuilt_by:
        yield f"  It was made by hubtool {result.made_by}, and this is {result.rebuilt_by}."


@app.command(epilog=examples("inspect ./checkpoint", "inspect openai/whisper-tiny"))
def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help=_ANY_CHECKPOINT)],
    offline: Offline = False,
    as_json: Json = False,
) -> None:
    """List a checkpoint's or a release's tensors, shapes and types."""
    run(lambda: hubtool.inspect(path, offline=offline), _describe_inspected, as_json)


def _describe_inspected(result: "Inspected") -> list[str]:
    total = f"{result.format}: {len(result.tensors)} tensors, {result.parameters:,} values, {format_size(result.size)}"
    return [*columns((tensor.name, tensor.dtype, list(tensor.shape)) for tensor in result.tensors), total]


@app.command(epilog=examples("diff openai/whisper-tiny dist/whisper-tiny-finetune"))
def diff(
    first: Annotated[str, typer.Argument(metavar="A", help=_ANY_CHECKPOINT)],
    second: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    offline: Offline = False,
    as_json: Json = False,
) -> None:
    """Show the tensors and config keys that differ, the largest change first."""
    if not run(lambda: hubtool.diff(first, second, offline=offline), _describe_differences, as_json).identical:
        raise typer.Exit(CheckFailed.exit_code)


def _describe_differences(result: "Differences") -> list[str]:
    rows = [
        (verb, name, "") for verb, names in (("added", result.added), ("removed", result.removed)) for name in names
    ]
    for change in result.changed:
        notes = [f"{change.before} -> {change.after}"] if change.before != change.after else []
        if change.max_abs is not None:
            notes.append(f"by up to {change.max_abs:.3g} ({change.relative:.2g} of its norm)")
        rows.append(("changed", change.name, ", ".join(notes) or "NaN or infinity on one side"))
    for config in result.configs:
        old, new = (json.dumps(value, ensure_ascii=False)[:60] for value in (config.before, config.after))
        how = f"{old} -> {new}" if config.key else "added" if config.after else "removed"
        rows.append(("config", f"{config.file} {config.key or ''}", how))
    return [_summary_of(result), *columns(rows, "  ")]


def _summary_of(result: "Differences") -> str:
    if result.identical:
        return f"No differences in {result.unchanged:,} tensors"
    counts = {"changed": len(result.changed), "added": len(result.added), "removed": len(result.removed)}
    tensors = [f"{count:,} {how}" for how, count in counts.items() if count]
    summary = f"Tensors: {', '.join([*tensors, f'{result.unchanged:,} the same'])}."
    if result.configs:
        summary += f" Config keys: {len(result.configs):,} changed."
    largest = max((change.relative or 0 for change in result.changed), default=0)
    return summary + (f" The largest change is {largest:.2g} of its tensor's norm." if largest else "")


@app.command(epilog=examples("doctor"))
def doctor(offline: Offline = False, endpoint: Endpoint = None, as_json: Json = False) -> None:
    """Show what works on this machine, and how to mend what does not."""
    from hubtool.pipeline.doctor import doctor

    run(lambda: doctor(endpoint, offline=offline), _describe_diagnosis, as_json)


def _describe_diagnosis(result: "Diagnosis") -> list[str]:
    installed = [finding for finding in result.findings if finding.works and finding.subject.endswith(" extra")]
    names = ", ".join(finding.subject.removesuffix(" extra") for finding in installed)
    rows = [("ok", "extras", names)] if installed else []  # one line for them all, so that the list fits on a screen
    for finding in result.findings:
        if finding in installed:
            continue
        rows.append(("ok" if finding.works else "no", finding.subject, finding.found))
        rows += [("", "", line) for line in finding.remedy.splitlines()]
    return [f"hubtool {result.version}", *columns(rows, "  ")]
