"""Commands that build: publish, convert, merge-lora and export."""

from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar
from urllib.parse import unquote

import typer

import hubtool
from hubtool.cli.flags import BASE, BUILDING, SCORING, Endpoint, Force, Json, What, Whats, examples, with_options
from hubtool.cli.output import columns, run, usage_rows
from hubtool.cli.scores import describe_scores
from hubtool.cli.several import describe_outcomes, publish_each, recipes_to_publish
from hubtool.common.text import format_size
from hubtool.pipeline.options import DEFAULTS, Options
from hubtool.release.report import report_rows

if TYPE_CHECKING:
    from hubtool.pipeline.convert import Converted
    from hubtool.pipeline.needs import Needs
    from hubtool.pipeline.publish import Published

T = TypeVar("T")

app = typer.Typer()


@app.command(
    epilog=examples(
        "publish output/checkpoint-500 --to me/my-model --tag v1",
        "publish output/checkpoint-500 --format safetensors,gguf --quantize q8_0",
        "publish t5-pegasus-small",
        "publish --all",
        "publish me/my-model@v1 --to me/my-model",
        "publish my.pth --set arch=resnet18 --to ./release",
    )
)
@with_options(*BUILDING, "format", "quantize", *SCORING, "max_disk")
def publish(
    what: Whats = None,
    *,
    options: Options,
    every_recipe: Annotated[bool, typer.Option("--all", help="Publish every recipe in ./recipes.")] = False,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="DEST",
            help="USER/NAME on the Hub, or a folder: ./x, /x or ~/x. "
            "The default is the recipe's repo, or else your own account.",
        ),
    ] = None,
    private: Annotated[
        bool, typer.Option("--private", help="Create the repo as private. That is the default if its source is.")
    ] = False,
    public: Annotated[
        bool,
        typer.Option("--public", help="Create the repo as public, even if its source, base or sibling is private."),
    ] = False,
    tag: Annotated[str | None, typer.Option(metavar="NAME", help="Tag the commit.")] = None,
    revision: Annotated[
        str | None, typer.Option(metavar="BRANCH", help="Commit to this branch, made if need be.")
    ] = None,
    create_pr: Annotated[bool, typer.Option("--create-pr", help="Open a pull request instead.")] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Send nothing: list what would change, and the disk and memory that it takes."),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Ask nothing, not even before making a public repo.")] = False,
    force: Force = False,
    endpoint: Endpoint = None,
    as_json: Json = False,
) -> None:
    """Build a release, verify it, and send it to the Hub or a folder. A finished release is copied as it is."""
    names = what or []
    if bool(names) == every_recipe:
        raise typer.BadParameter("Name what to publish or pass --all, but not both.", param_hint="WHAT")
    publish_one = partial(
        hubtool.publish,
        to=to,
        options=options,
        private=private,
        public=public,
        tag=tag,
        revision=revision,
        create_pr=create_pr,
        dry_run=dry_run,
        force=force,
        endpoint=endpoint,
    )
    if len(names) == 1:
        run(_starting_torch(options, lambda: publish_one(names[0])), _describe_published, as_json, may_ask=not yes)
        return
    is_as_in_recipes = replace(options, base=None, locked=False, max_disk=None) == DEFAULTS
    may_skip = is_as_in_recipes and not (private or public or tag or revision or force)
    outcomes = run(
        lambda: publish_each(recipes_to_publish(names, to, options), publish_one, may_skip=may_skip, endpoint=endpoint),
        partial(describe_outcomes, describe=_describe_published),
        as_json,
        may_ask=not yes,
    )
    raise typer.Exit(outcomes.exit_code)


def _describe_published(result: "Published") -> list[str]:
    releases = [result, *result.others]
    needs = next((release.needs for release in releases if release.dry_run and release.changes and release.needs), None)
    lines = [line for release in releases for line in _describe_release(release)]
    return [*lines, *describe_scores(result), *_describe_needs(needs)]


def _describe_release(result: "Published") -> list[str]:
    place = unquote(result.url.removeprefix("file://"))
    if result.dry_run and result.changes:
        rows = [(change.action, change.path, format_size(change.size), change.reason) for change in result.changes]
        return [f"Dry run. Publishing to {place} would:", *columns(rows, "  ")]
    if result.pull_request:
        headline = f"{'Opened' if result.changed else 'Already proposed in'} {result.pull_request}"
    else:
        headline = f"Published {place}" if result.changed else f"Unchanged: {place} already holds this release"
    facts = [
        ("commit", result.commit),
        ("tag", result.tag),
        *report_rows(result.verification),
        *usage_rows(result.load, result.commands),
    ]
    return [headline, *columns((row for row in facts if row[1]), "  ")]


def _starting_torch(options: Options, action: Callable[[], T]) -> Callable[[], T]:
    """Wraps the action so that torch's import, the slowest part of starting up, begins first."""

    def started() -> T:
        from hubtool.common.frameworks import preload_module
        from hubtool.common.workers import TORCH

        if options.verify != "none":
            TORCH.submit(preload_module, "torch")
        return action()

    return started


def _describe_needs(needs: "Needs | None") -> list[str]:
    if needs is None:
        return []
    downloads = dict.fromkeys(map(format_size, (needs.download_at_least, needs.download_at_most)))
    rows = [("disk", format_size(needs.disk)), ("memory", f"about {format_size(needs.memory)}")]
    rows += [("download", " to ".join(downloads)), ("upload", f"at most {format_size(needs.upload)}")]
    return ["The build streams, and needs:" if needs.streams else "The build needs:", *columns(rows, "  ")]


@app.command(epilog=examples("convert resnet50-a1", "convert ./chinese_bert.zip --dtype bfloat16 --out ./bert"))
@with_options(*BUILDING, "format", "quantize", *SCORING)
def convert(
    what: What,
    *,
    options: Options,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The default is dist/NAME.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Build and verify a release in a folder."""
    run(
        _starting_torch(options, lambda: hubtool.convert(what, out, options=options, force=force)),
        _describe_converted,
        as_json,
        may_ask=True,
    )


def _describe_converted(result: "Converted") -> list[str]:
    return [
        *(line for release in (result, *result.others) for line in _describe_folder(release)),
        *describe_scores(result),
    ]


def _describe_folder(result: "Converted") -> list[str]:
    verb = "Built" if result.built else "Up to date:"
    headline = f"{verb} {result.path} ({len(result.files)} files, {format_size(result.size)})"
    rows = columns([*report_rows(result.verification), *usage_rows(result.load, result.commands)], "  ")
    return [headline, *rows]


@app.command(
    "merge-lora", epilog=examples("merge-lora --lora_model=output/whisper-tiny/checkpoint-best/ --output_dir=models/")
)
@with_options(*BASE, "set", "dtype", "max_shard_size", "verify", "offline", "trust_remote_code")
def merge_lora(
    *,
    options: Options,
    lora_model: Annotated[
        str, typer.Option("--lora_model", metavar="PATH", help="The adapter.")
    ] = "output/whisper-tiny/checkpoint-best/",
    output_dir: Annotated[
        str, typer.Option("--output_dir", metavar="DIR", help="Where the folder BASE-finetune is written.")
    ] = "models/",
    local_files_only: Annotated[
        str, typer.Option("--local_files_only", metavar="True|False", help="Use no network.")
    ] = "False",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Merge an adapter, with the flags of the usual Whisper merge script."""
    from hubtool.pipeline.convert import convert_under

    true_words, false_words = ("true", "t", "yes", "y", "on", "1"), ("false", "f", "no", "n", "off", "0")
    if local_files_only.lower() not in (*true_words, *false_words):
        raise typer.BadParameter(f"'{local_files_only}' is not True or False.", param_hint="--local_files_only")
    options = replace(options, offline=options.offline or local_files_only.lower() in true_words)
    run(
        _starting_torch(
            options, lambda: convert_under(Path(output_dir).expanduser(), lora_model, None, options, force)
        ),
        _describe_converted,
        as_json,
        may_ask=True,
    )


class Format(StrEnum):
    text = "text"
    torch = "torch"


@app.command(
    epilog=examples("export resnet50-a1 --format text --out ./weights", "export dist/t5 --format torch --out ./old")
)
@with_options(*BUILDING)
def export(
    what: What,
    *,
    options: Options,
    format: Annotated[
        Format, typer.Option(case_sensitive=False, help="A ResNet's layers as text files, or pytorch_model.bin.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    compact: Annotated[bool, typer.Option("--compact", help="The shortest text that reads back the same.")] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a model as pytorch_model.bin, or a ResNet as text files."""
    run(
        lambda: hubtool.export(what, out, format=format.value, compact=compact, options=options, force=force),
        lambda result: [f"Exported {result.path} ({len(result.files)} files, {format_size(result.size)})"],
        as_json,
    )
