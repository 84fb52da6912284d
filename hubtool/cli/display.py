"""Progress on stderr: bars on a terminal, and plain lines in a log."""

import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING

from hubtool.runtime.privacy import masked
from hubtool.runtime.progress import Advance, Display, ShowLayers, displayed_by, log
from hubtool.runtime.text import format_size

if TYPE_CHECKING:
    from rich import progress

SECONDS_BETWEEN_LINES = 15
_COLOURS = {"warning": "33", "error": "31"}


def printable(text: str) -> str:
    """Masks tokens, and escapes control codes so that names from other people's files cannot affect the terminal."""
    text = masked(text)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(text: str, kind: str = "") -> None:
    import typer

    label = f"\x1b[{_COLOURS[kind]}m{kind}:\x1b[0m " if kind else ""
    typer.echo(label + printable(text), file=sys.stderr)  # drops the colours where there is no terminal


class _LogHandler(logging.Handler):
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


def _announce(description: str, total_bytes: int | None = None) -> None:
    say(description + (f" ({format_size(total_bytes)})" if total_bytes else ""))


@dataclass
class Record:
    """What a command reports in its JSON besides its result."""

    warnings: list[str]
    steps: list[dict[str, object]] = field(default_factory=list)


@dataclass(frozen=True)
class _RecordingDisplay(Display):
    record: Record

    def ended(self, description: str, seconds: float) -> None:
        self.record.steps.append({"name": printable(description), "seconds": round(seconds, 2)})


class _PlainDisplay(_RecordingDisplay):
    @contextmanager
    def bytes_step(self, description: str, total_bytes: int | None) -> Iterator[Advance]:
        _announce(description, total_bytes)
        yield lambda count: None

    @contextmanager
    def layers_step(self, description: str) -> Iterator[ShowLayers]:
        _announce(description)
        reports: list[tuple[float, int]] = []  # when, and how many layers had run by then

        def show(done: int, total: int) -> None:
            now = time.monotonic()
            if not reports:
                reports.append((now, done))
            elif done > reports[-1][1] and now - reports[-1][0] >= SECONDS_BETWEEN_LINES:
                seconds_each = (now - reports[0][0]) / (done - reports[0][1])
                say(f"  layer {done} of {total}, {timedelta(seconds=round(seconds_each * (total - done)))} left")
                reports.append((now, done))

        yield show


@dataclass(frozen=True)
class _TerminalDisplay(_RecordingDisplay):
    may_ask: bool

    def agrees(self, facts: str, question: str) -> bool:
        if not (self.may_ask and sys.stdin.isatty()):
            return True
        say(facts)
        print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    @contextmanager
    def bytes_step(self, description: str, total_bytes: int | None) -> Iterator[Advance]:
        from rich import progress

        measured = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
        with _bar(*(measured if total_bytes else (progress.TimeElapsedColumn(),))) as bar:
            task = bar.add_task(printable(description), total=total_bytes)
            yield lambda count: bar.advance(task, count)
        _announce(description, total_bytes)

    @contextmanager
    def layers_step(self, description: str) -> Iterator[ShowLayers]:
        from rich import progress

        layers = progress.TextColumn("{task.fields[layers]}")
        with _bar(progress.BarColumn(), layers, progress.TimeRemainingColumn()) as bar:
            task = bar.add_task(printable(description), total=None, layers="")
            yield lambda done, total: bar.update(task, completed=done, total=total, layers=f"layer {done} of {total}")
        _announce(description)


def _bar(*columns: "progress.ProgressColumn") -> "progress.Progress":
    from rich import progress
    from rich.console import Console

    label = (progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False))
    console = Console(stderr=True)
    return progress.Progress(*label, *columns, console=console, transient=True, redirect_stdout=False)


@contextmanager
def showing_progress(*, may_ask: bool) -> Iterator[Record]:
    """Shows progress and log records on stderr, and yields a record of the warnings and steps."""
    handler = _LogHandler()
    record = Record(handler.warnings)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with displayed_by(_TerminalDisplay(record, may_ask) if sys.stderr.isatty() else _PlainDisplay(record)):
            yield record
    finally:
        log.removeHandler(handler)
