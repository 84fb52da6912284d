"""Runs a command, and prints its result or its error, for people or as JSON."""

import dataclasses
import errno
import json
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import typer

from hubtool.cli.display import printable, say, showing_progress
from hubtool.common.errors import HubtoolError, InputError, summary_of
from hubtool.common.resources import memory_for

T = TypeVar("T")

UNEXPECTED, INTERRUPTED = 70, 130
_FIXES = {
    errno.ENOSPC: "Free some space, or use another disk; HUBTOOL_CACHE moves hubtool's own files.",
    errno.EACCES: "Check its permissions.",
    errno.EROFS: "Choose a place that can be written to.",
}


def run(action: Callable[[], T], describe: Callable[[T], Iterable[str]], as_json: bool, *, may_ask: bool = False) -> T:
    with showing_progress(may_ask=may_ask) as record:
        try:
            with memory_for("hubtool was working"):
                result = action()
        except KeyboardInterrupt:
            raise fail("Interrupted. Run the same command again to finish the job.", INTERRUPTED, as_json) from None
        except Exception as error:
            raise fail(*explained(error), as_json) from None
    if as_json:
        document = dataclasses.asdict(result) if dataclasses.is_dataclass(result) else result  # type: ignore[arg-type]
        print_json({**document, **dataclasses.asdict(record)})  # type: ignore[dict-item]
    else:
        typer.echo("\n".join(map(printable, describe(result))))
    return result


def explained(error: Exception) -> tuple[str, int]:
    """Returns an error's message for the user, and its exit code."""
    if isinstance(error, HubtoolError):
        return str(error), error.exit_code
    if isinstance(error, OSError):
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
        fix = _FIXES.get(error.errno or 0, "Check the path and the disk, then run the command again.")
        return f"{cause}. {fix}", InputError.exit_code
    return _unexpected(error), UNEXPECTED  # Python's own exit code, 1, would read as a failed check


def _unexpected(error: Exception) -> str:
    from hubtool.common.workers import WorkerBug, is_debugging

    if is_debugging():
        say("".join(traceback.format_exception(error)))
    place = traceback.extract_tb(error.__traceback__)[-1]
    cause = f"{type(error).__name__}: {summary_of(error)}, at {Path(place.filename).name}:{place.lineno}"
    cause = str(error) if isinstance(error, WorkerBug) else cause
    return f"hubtool did not expect this: {cause}. Please report it, with the traceback that HUBTOOL_DEBUG=1 shows."


def fail(message: str, exit_code: int, as_json: bool) -> typer.Exit:
    say(message, "error")
    if as_json:
        print_json({"error": printable(message), "exit_code": exit_code})
    return typer.Exit(exit_code)


def print_json(document: dict[str, Any]) -> None:
    def plain(value: Any) -> object:
        return dataclasses.asdict(value) if dataclasses.is_dataclass(value) else str(value)  # type: ignore[arg-type]

    typer.echo(json.dumps(document, indent=2, default=plain))


def columns(rows: Iterable[Iterable[object]], indent: str = "") -> list[str]:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def usage_rows(load: str, commands: list[str]) -> list[tuple[str, str]]:
    return [("run", command) for command in commands] or [("load", load)]
