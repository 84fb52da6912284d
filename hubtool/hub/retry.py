"""Bounded retries and timeouts for network calls."""

import json
import os
import time
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import TypeVar

import httpx2

from hubtool.common.errors import InputError
from hubtool.common.progress import log
from hubtool.hub import xet

T = TypeVar("T")

ATTEMPTS = 5
FIRST_WAIT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 300
DEFAULT_TIMEOUT_SECONDS = 60.0


def stated_timeout() -> float | None:
    text = os.environ.get("HUBTOOL_TIMEOUT")
    try:
        return float(text) if text else None
    except ValueError:
        raise InputError(f"HUBTOOL_TIMEOUT is '{text}'. Set it to a number of seconds.") from None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error and its causes. The client wraps failures: an LFS upload's is a RuntimeError."""
    while error is not None:
        yield error
        error = error.__cause__


def response_of(error: BaseException) -> httpx2.Response | None:
    responses = (getattr(cause, "response", None) for cause in causes(error))
    return next((response for response in responses if isinstance(response, httpx2.Response)), None)


def status_of(error: BaseException) -> int | None:
    if (response := response_of(error)) is not None:
        return response.status_code
    return xet.status_of(error)


def is_transient(error: BaseException) -> bool:
    status, response = status_of(error), response_of(error)
    if response is not None and status == 409:
        return "/commit/" in response.url.path  # another commit is in progress
    if status == 401:
        return xet.is_failure(error)  # Xet's tokens are short-lived, and the next try gets a new one
    if status:
        return status in (408, 429) or status >= 500
    if xet.is_failure(error):
        return not xet.system_error(error)
    # A gateway's HTML error page shows as bad JSON, and a short download as the client's "Consistency check".
    kinds = (httpx2.TransportError, json.JSONDecodeError)
    return any(isinstance(cause, kinds) or str(cause).startswith("Consistency check") for cause in causes(error))


def describe_failure(error: BaseException) -> str:
    """Returns a short description of the failure, without URLs, which can carry signed credentials."""
    status = status_of(error)
    if (response := response_of(error)) is not None:
        return f"HTTP {status} {response.headers.get('X-Error-Message', response.reason_phrase)}".strip()
    if status:
        return "the token expired during the transfer" if status == 401 else f"HTTP {status}"
    if xet.is_failure(error):
        return "the transfer broke off or stalled"
    return type(list(causes(error))[-1] if isinstance(error, RuntimeError) else error).__name__


def with_retries(doing: str, action: Callable[[], T], attempts: int = ATTEMPTS) -> T:
    for attempt in range(attempts - 1):
        try:
            return action()
        except Exception as error:
            wait = max(_seconds_requested_by_server(error), FIRST_WAIT_SECONDS * 2**attempt)
            if not is_transient(error) or wait > LONGEST_WAIT_SECONDS:
                raise
            log.info(f"Could not {doing} ({describe_failure(error)}); trying again in {wait:g} s")
            time.sleep(wait)
    return action()


def _seconds_requested_by_server(error: BaseException) -> float:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    response = response_of(error)
    if response is None:
        return 0
    if asked := response.headers.get("Retry-After", "").strip():
        try:
            return int(asked) if asked.isdigit() else parsedate_to_datetime(asked).timestamp() - time.time()
        except ValueError:
            return 0
    limit = parse_ratelimit_headers(response.headers)  # the Hub's own way to say it
    return limit.reset_in_seconds if limit and limit.remaining == 0 else 0
