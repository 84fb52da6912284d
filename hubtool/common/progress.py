"""Notes and warnings go to the `hubtool` logger; progress goes to whatever display the command line installs."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

T = TypeVar("T")
Advance = Callable[[int], None]
ShowLayers = Callable[[int, int], None]
"""A callback that takes the number of layers that have run, and the total."""

log = logging.getLogger("hubtool")

_SECONDS_BETWEEN_UPDATES = 0.1


class Display:
    """Announces each long step. Subclasses also show its progress."""

    @contextmanager
    def bytes_step(self, description: str, total_bytes: int | None) -> Iterator[Advance]:
        log.info(description)
        yield lambda count: None

    @contextmanager
    def layers_step(self, description: str, unit: str) -> Iterator[ShowLayers]:
        log.info(description)
        yield lambda done, total: None

    def ended(self, description: str, seconds: float) -> None:
        """Takes note of how long a step took."""

    def agrees(self, facts: str, question: str) -> bool:
        return True


_displays = [Display()]


@contextmanager
def displayed_by(display: Display) -> Iterator[None]:
    _displays.append(display)
    try:
        yield
    finally:
        _displays.pop()


@contextmanager
def without_notes() -> Iterator[None]:
    """Drops notes and warnings, for a command that takes a build's first steps and builds nothing."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def step(description: str, total_bytes: int | None = None) -> AbstractContextManager[Advance]:
    """Announces one long step, and yields a function that counts its bytes."""
    return _timed(description, _displays[-1].bytes_step(description, total_bytes))


def layers_step(description: str, unit: str = "layer") -> AbstractContextManager[ShowLayers]:
    """Announces a model's run, and yields a function that counts its layers, or another unit of it."""
    return _timed(description, _displays[-1].layers_step(description, unit))


@contextmanager
def _timed(description: str, shown: AbstractContextManager[T]) -> Iterator[T]:
    display, start = _displays[-1], time.monotonic()
    with shown as report:
        yield report
    display.ended(description, time.monotonic() - start)


def follow(advance: Advance, bytes_done: Callable[[], int], has_ended: Callable[[float], bool]) -> None:
    """Passes on the progress of work that another thread or process does. `has_ended` waits up to so many seconds."""
    shown, is_over = 0, False
    while not is_over:
        is_over, done = has_ended(_SECONDS_BETWEEN_UPDATES), bytes_done()
        advance(done - shown)
        shown = done


def user_agrees(facts: str, question: str) -> bool:
    """Asks the user, if there is one at a terminal. Scripts always agree."""
    return _displays[-1].agrees(facts, question)
