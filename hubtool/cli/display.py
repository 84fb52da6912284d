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

from hubtool.common.privacy import masked
from hubtool.common.progress import Advance, Display, ShowLayers, displayed_by, log
from hubtool.common.text import format_size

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
    def layers_step(self, description: str, unit: str) -> Iterator[ShowLayers]:
        _announce(description)
        reports: list[tuple[float, int]] = []  # when, and how many layers had run by then

        def show(done: int, total: int) -> None:
            now = time.monotonic()
            if not reports:
                reports.append((now, done))
            elif done > reports[-1][1] and now - reports[-1][0] >= SECONDS_BETWEEN_LINES:
                seconds_each = (now - reports[0][0]) / (done - reports[0][1])
                say(f"  {unit} {done} of {total}, {_clock(seconds_each * (total - done))} left")
                reports.append((now, done))

        yield show


@dataclass(frozen=True)
class _TerminalDisplay(_RecordingDisplay):
    may_ask: bool
    bars: "progress.Progress"
    """One line for each step that is running. A step may run inside another."""

    def agrees(self, facts: str, question: str) -> bool:
        if not (self.may_ask and sys.stdin.isatty()):
            return True
        say(facts)
        print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    @contextmanager
    def bytes_step(self, description: str, total_bytes: int | None) -> Iterator[Advance]:
        with self._line(description, total_bytes or None) as task:
            yield lambda count: self.bars.advance(task, count)
        _announce(description, total_bytes)

    @contextmanager
    def layers_step(self, description: str, unit: str) -> Iterator[ShowLayers]:
        with self._line(description, None) as task:
            yield lambda done, total: self.bars.update(task, completed=done, total=total, unit=unit)
        _announce(description)

    @contextmanager
    def _line(self, description: str, total: int | None) -> Iterator["progress.TaskID"]:
        task = self.bars.add_task(printable(description), total=total)
        self.bars.start()
        try:
            yield task
        finally:
            self.bars.remove_task(task)
            if not self.bars.tasks:
                self.bars.stop()


def _status(task: "progress.Task") -> str:
    """Returns how far a step is and the time left, or the time so far for a step of unknown length."""
    if task.total is None:
        return _clock(task.elapsed or 0)
    done, total = int(task.completed), int(task.total)
    unit = task.fields.get("unit")
    amount = f"{unit} {done} of {total}" if unit else f"{format_size(done)} of {format_size(total)}"
    return amount if task.time_remaining is None else f"{amount}, {_clock(task.time_remaining)} left"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _progress_bars() -> "progress.Progress":
    from rich import progress
    from rich.console import Console
    from rich.text import Text

    class StatusColumn(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            return Text(_status(task), no_wrap=True)

    label = (progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False))
    columns = (*label, progress.BarColumn(), StatusColumn())
    return progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)


@contextmanager
def showing_progress(*, may_ask: bool) -> Iterator[Record]:
    """Shows progress and log records on stderr, and yields a record of the warnings and steps."""
    handler = _LogHandler()
    record = Record(handler.warnings)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        display = _TerminalDisplay(record, may_ask, _progress_bars()) if sys.stderr.isatty() else _PlainDisplay(record)
        with displayed_by(display):
            yield record
    finally:
        log.removeHandler(handler)
