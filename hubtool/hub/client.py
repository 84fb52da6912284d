"""A connection to one Hub, with its token, retries and readable errors."""

import os
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import httpx2
from huggingface_hub import HfApi, constants, errors, get_token, set_client_factory

from hubtool.common.errors import HubError, HubtoolError, InputError, summary_of
from hubtool.hub import client_internals, retry, xet

T = TypeVar("T")

# For calls that the client already tries six times, on most kinds of failure.
ATTEMPTS_OVER_CLIENT = 2
IS_GATED = "The repo is gated: accept its terms on the Hub, and run `hf auth login`."


class Refused(HubError):
    """The Hub answered with a client error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class RepoNotFound(Refused):
    pass


class RevisionNotFound(Refused):
    pass


class Hub:
    def __init__(self, endpoint: str, token: str | bool | None, offline: bool) -> None:
        """A `token` of None or True lets the client find one, and renew a short-lived one at each call."""
        self.endpoint = endpoint
        self.offline = offline or constants.is_offline_mode()
        if not self.offline:
            _give_requests_a_timeout()
            xet.bound_memory(retry.stated_timeout())
        self._token = token
        self.how_to_log_in = "run `hf auth login` or set HF_TOKEN" if endpoint == constants.ENDPOINT else "set HF_TOKEN"
        self.api = HfApi(endpoint=endpoint, token=token, library_name="hubtool")

    def has_token(self) -> bool:
        return bool(self.call("get a token", get_token) if self._token in (None, True) else self._token)

    def is_private(self, repo: str) -> bool | None:
        """Returns whether a model's repo is private, or None if this token sees no such repo."""
        try:
            return bool(self.call(f"read {repo}", lambda: self.api.model_info(repo)).private)
        except RepoNotFound:
            return None

    def call(self, doing: str, action: Callable[[], T], attempts: int = retry.ATTEMPTS) -> T:
        def attempt() -> T:
            try:
                return action()
            except Exception as error:
                if xet.status_of(error) == 401:
                    client_internals.forget_xet_tokens()
                raise

        try:
            return retry.with_retries(doing, attempt, attempts)
        except HubtoolError:
            raise
        except Exception as error:
            raise self._user_error(doing, error) from None

    def _user_error(self, doing: str, error: Exception) -> Exception:
        failed = f"Could not {doing} on {self.endpoint} ({retry.describe_failure(error)})."
        status = retry.status_of(error)
        if disk_error := xet.system_error(error):
            return disk_error
        if status == 401 and xet.is_failure(error):
            return HubError(f"{failed} Run the same command again: it resumes the transfer.")
        if retry.is_transient(error):
            return HubError(f"{failed} Check the connection, then run the same command again.")
        if isinstance(error, errors.HFValidationError) or str(error).startswith("Invalid metadata"):
            return InputError(f"Could not {doing}: {summary_of(error)} Correct it in the recipe or with --set.")
        if isinstance(error, errors.OIDCError):
            return HubError(f"Trusted publishing failed: {summary_of(error)}")
        if (response := retry.response_of(error)) is not None and response.url.path.endswith("/oauth/token"):
            return HubError(
                f"Trusted publishing failed: {response.text[:300]} Check that the repo exists, and that its trusted "
                "publisher names this workflow."
            )
        if isinstance(error, errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError) and status is None:
            return HubError(
                f"Could not {doing}: it is not in the cache, and the Hub is unreachable or offline mode is on."
            )
        if status is None:
            return error if isinstance(error, OSError) and error.errno else HubError(f"{failed} {summary_of(error)}")
        if isinstance(error, errors.GatedRepoError):
            return Refused(f"{failed} {IS_GATED}", status)
        if isinstance(error, errors.RepositoryNotFoundError):
            return RepoNotFound(f"{failed} Check the name; for a private repo, {self.how_to_log_in}.", status)
        if isinstance(error, errors.RevisionNotFoundError):
            return RevisionNotFound(f"{failed} Check the branch, tag or commit.", status)
        if status in (401, 403):
            return Refused(f"{failed} Get a token that may do this, and {self.how_to_log_in}.", status)
        return Refused(failed, status)


def connect(endpoint: str | None = None, *, offline: bool = False, to_write: bool = False) -> Hub:
    """Returns the Hub that a release goes to or comes from. Only the default Hub gets the stored login."""
    if not _is_custom_endpoint(endpoint):
        # True overrules HF_HUB_DISABLE_IMPLICIT_TOKEN, which is meant for reading alone.
        return Hub(constants.ENDPOINT, True if to_write else None, offline)
    if not str(endpoint).startswith(("http://", "https://")):
        raise InputError(f"--endpoint is '{endpoint}'. Give a URL, such as https://hub.example.com.")
    return Hub(str(endpoint).rstrip("/"), os.environ.get("HF_TOKEN", "").strip() or False, offline)


def connect_for_sources(release_endpoint: str | None, *, offline: bool) -> Hub:
    """Returns the default Hub, for sources. With `--endpoint`, HF_TOKEN is the other Hub's and is not sent here."""
    if token := os.environ.get("HUBTOOL_READ_TOKEN", "").strip():  # trusted publishing's token reads no other repo
        return Hub(constants.ENDPOINT, token, offline)
    token_is_for_other_hub = _is_custom_endpoint(release_endpoint) and os.environ.get("HF_TOKEN")
    return Hub(constants.ENDPOINT, False if token_is_for_other_hub else None, offline)


def _is_custom_endpoint(endpoint: str | None) -> bool:
    return bool(endpoint) and str(endpoint).rstrip("/") != constants.ENDPOINT


@cache
def _give_requests_a_timeout() -> None:
    # The client passes `timeout=None` with most requests, which only a hook on each request can override.
    make_client = client_internals.client_factory()  # a program's own may set a proxy or a certificate

    def with_timeout() -> httpx2.Client:
        client = make_client()
        client.event_hooks["request"].append(_set_timeout)
        return client

    set_client_factory(with_timeout)


def _set_timeout(request: httpx2.Request) -> None:
    given = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        phase: retry.stated_timeout() or given.get(phase) or retry.DEFAULT_TIMEOUT_SECONDS
        for phase in ("connect", "read", "write", "pool")
    }
