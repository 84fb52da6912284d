"""The errors that users see. Each message names the cause and the next step."""

import difflib
from collections.abc import Iterable


class HubtoolError(Exception):
    """Base of every error that hubtool raises on purpose."""

    exit_code = 2


class CheckFailed(HubtoolError):
    """A hash, a pin or verification found a difference."""

    exit_code = 1


class InputError(HubtoolError):
    """Bad usage, or a file that hubtool cannot use."""

    exit_code = 2


class SourceUnavailable(InputError):
    """A release's source is on its publisher's machine, or in a repo that this user cannot read."""


class HubError(HubtoolError):
    """A network, Hub or permission failure."""

    exit_code = 3


def first_few(names: Iterable[str], limit: int = 4) -> str:
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest choice, or "" if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit] + "..."


def summary_of(error: BaseException, limit: int = 400) -> str:
    """Returns an error's message on one line."""
    return shortened(" ".join(str(error).split()) or type(error).__name__, limit)
