"""Notes and warnings go to the `hubtool` logger; byte counts go to whatever display the command line installs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[int], None]
Display = Callable[[str, int | None], AbstractContextManager[Advance]]

log = logging.getLogger("hubtool")


@contextmanager
def _log_only(description: str, total_bytes: int | None) -> Iterator[Advance]:
    log.info(description)
    yield lambda count: None


_displays: list[Display] = [_log_only]


@contextmanager
def displayed_by(display: Display) -> Iterator[None]:
    _displays.append(display)
    try:
        yield
    finally:
        _displays.pop()


def step(description: str, total_bytes: int | None = None) -> AbstractContextManager[Advance]:
    """Announces one long step, and yields a function that counts its bytes."""
    return _displays[-1](description, total_bytes)
