"""Progress on stderr: bars on a terminal, and plain lines in a log."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hubtool.runtime.progress import Advance, displayed_by, log
from hubtool.runtime.sizes import format_size

_COLOURS = {"warning": "33", "error": "31"}


def printable(text: str) -> str:
    """Names from other people's files must not steer the terminal, and a token must not reach a log."""
    text = re.sub(r"\bhf_(?:(?:jwt|oauth)_[\w.-]{20,}|[A-Za-z0-9]{30,})", "hf_***", text)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(text: str, kind: str = "") -> None:
    import typer

    label = f"\x1b[{_COLOURS[kind]}m{kind}:\x1b[0m " if kind else ""
    typer.echo(label + printable(text), file=sys.stderr)  # drops the colours where there is no terminal


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno < logging.WARNING:
            say(text)
        elif text not in self.warnings:
            self.warnings.append(text)
            say(text, "warning")


@contextmanager
def _line(description: str, total: int | None) -> Iterator[Advance]:
    say(description + (f" ({format_size(total)})" if total else ""))
    yield lambda count: None


@contextmanager
def _bar(description: str, total: int | None) -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    label = progress.TextColumn("{task.description}", markup=False)
    measured = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    columns = (progress.SpinnerColumn(), label, *(measured if total else (progress.TimeElapsedColumn(),)))
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(description), total=total)
        yield lambda count: bar.advance(task, count)
    say(description + (f" ({format_size(total)})" if total else ""))


@contextmanager
def showing_progress() -> Iterator[list[str]]:
    """Yields the warnings, which fill in as they come."""
    handler = _Lines()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with displayed_by(_bar if sys.stderr.isatty() else _line):
            yield handler.warnings
    finally:
        log.removeHandler(handler)
