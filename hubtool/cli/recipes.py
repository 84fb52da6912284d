"""Commands about recipes: list, status, init and lock."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hubtool.cli.flags import BASE, Endpoint, Json, examples, with_options
from hubtool.cli.output import columns, run
from hubtool.common.errors import CheckFailed
from hubtool.pipeline.options import Options

if TYPE_CHECKING:
    from hubtool.pipeline.recipes import Listed, Listing, Locked
    from hubtool.pipeline.status import Status

app = typer.Typer()


@app.command("list", epilog=examples("list --json"))
def list_(as_json: Json = False) -> None:
    """Show the built-in recipes, and those in ./recipes."""
    from hubtool.pipeline.recipes import list_recipes

    run(list_recipes, _describe_recipes, as_json)


def _describe_recipes(result: "Listing") -> list[str]:
    rows = [(r.name, r.family or "-", _pinned_or_not(r), r.source or "-") for r in result.recipes]
    rows += [(name, "-", "-", "(broken)") for name in result.broken]
    return columns([("RECIPE", "FAMILY", "PINNED", "SOURCE"), *sorted(rows)])


def _pinned_or_not(recipe: "Listed") -> str:
    if recipe.changed is None:
        return "unknown"
    return "changed" if recipe.changed else "yes" if recipe.pinned else "no"


@app.command(epilog=examples("status", "status poet", "status me/poet"))
def status(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE_OR_REPO]...",
            help="The default is all in ./recipes. For a repo, its versions and tags are listed.",
        ),
    ] = None,
    endpoint: Endpoint = None,
    as_json: Json = False,
) -> None:
    """Show which recipes' releases are out of date, without building. Exits with 1 if any is."""
    from hubtool.pipeline.status import status

    if run(lambda: status(names or [], endpoint=endpoint), _describe_status, as_json).is_stale:
        raise typer.Exit(CheckFailed.exit_code)


def _describe_status(result: "Status") -> list[str]:
    releases = [
        (each.recipe, each.destination or "-", each.state + (f": {'; '.join(each.reasons)}" if each.reasons else ""))
        for each in result.releases
    ]
    versions = [(each.repo, each.commit[:8], each.date, ", ".join(each.tags), each.title) for each in result.versions]
    lines = columns([("RECIPE", "DESTINATION", "STATE"), *releases]) if releases else []
    return lines + (columns([("REPO", "COMMIT", "DATE", "TAGS", "TITLE"), *versions]) if versions else [])


@app.command(epilog=examples("init ./output/checkpoint-best", "init my.pth --set arch=resnet18 --set name=birds"))
@with_options(*BASE, "set", "dtype", "max_shard_size", "format", "quantize", "offline")
def init(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="A folder, file, archive, URL or Hub id.")],
    *,
    options: Options,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The default is recipes/NAME.toml.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the recipe if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Write a short, commented recipe for a checkpoint."""
    from hubtool.pipeline.init import init

    run(
        lambda: init(checkpoint, out, options, force=force),
        lambda result: [f"Wrote {result.path}. Fill in its card, then run: hubtool publish {out or result.name}"],
        as_json,
    )


@app.command(epilog=examples("lock", "lock t5-pegasus-small --source ./chinese_t5_pegasus_small.zip"))
@with_options("source", "base", "offline", "max_disk")
def lock(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RECIPE]...", help="The default is all in ./recipes, or else the built-in ones."),
    ] = None,
    *,
    options: Options,
    as_json: Json = False,
) -> None:
    """Pin each source's commit and hashes in hubtool.lock."""
    from hubtool.pipeline.recipes import lock

    run(lambda: lock(names or [], options), _describe_locked, as_json)


def _describe_locked(result: "Locked") -> list[str]:
    rows = [*(("pinned", name) for name in result.changed), *(("unchanged", name) for name in result.unchanged)]
    return [f"Wrote {result.path}" if result.changed else f"{result.path} is up to date", *columns(rows, "  ")]
