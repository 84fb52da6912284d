"""Every use of huggingface_hub's private API."""

from collections.abc import Callable, Iterator

import httpx2
from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.utils import XetFileData, _http, _runtime, _xet  # type: ignore[attr-defined]

XetRanges = Callable[[int, int], Iterator[bytes]]


def validate_card(api: HfApi, card: str) -> None:
    """Validates the card's metadata on `api`'s Hub. The public `ModelCard.validate` always asks the default Hub."""
    api._validate_yaml(card)


def client_factory() -> Callable[[], httpx2.Client]:
    return _http._GLOBAL_CLIENT_FACTORY


def always_commit(addition: CommitOperationAdd) -> None:
    """Stops the client from skipping a file that the branch had at upload, since the commit's parent may lack it."""
    addition._remote_oid = None


def is_ignored(addition: CommitOperationAdd) -> bool:
    return bool(addition._should_ignore)


def is_uploaded(addition: CommitOperationAdd) -> bool:
    """Returns whether the content was sent. That of a file that the Hub keeps in git is sent with the commit."""
    return addition._is_uploaded


def forget_xet_tokens() -> None:
    _xet.XET_CONNECTION_INFO_CACHE.clear()


def uses_xet() -> bool:
    return _runtime.is_xet_available()


def xet_ranges(file: XetFileData, size: int, headers: dict[str, str]) -> XetRanges:
    """Returns a function that downloads a byte range through Xet. The client downloads only whole files."""
    from hf_xet import XetFileInfo  # type: ignore[import-untyped]

    access = _xet.refresh_xet_connection_info(file_data=file, headers=headers)
    group = _xet.get_xet_session().new_download_stream_group(  # type: ignore[no-untyped-call]
        endpoint=access.endpoint,
        token=access.access_token,
        token_expiry_unix_secs=access.expiration_unix_epoch,
        token_refresh_url=file.refresh_route,
        token_refresh_headers=headers,
        custom_headers=_xet.xet_headers_without_auth(headers),
    )
    return lambda start, stop: group.download_stream(XetFileInfo(file.file_hash, size), start=start, end=stop)
