"""Downloads parts of a large file on the Hub."""

from collections.abc import Iterator
from functools import cached_property

from huggingface_hub import HfFileMetadata, constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from hubtool.hub import client_internals
from hubtool.hub.snapshot import Snapshot
from hubtool.runtime.errors import HubError
from hubtool.runtime.files import CHUNK_BYTES


class Ranges:
    def __init__(self, snapshot: Snapshot, name: str) -> None:
        self._api, self._size = snapshot.hub.api, snapshot.files[name].size
        self._url = hf_hub_url(snapshot.repo, name, revision=snapshot.commit, endpoint=snapshot.hub.endpoint)
        self._from_xet: client_internals.XetRanges | None = None

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        """One try, to be made inside `Hub.call`."""
        headers = build_hf_headers(token=self._api.token, library_name="hubtool")
        if client_internals.uses_xet() and (file := self._metadata.xet_file_data):
            read = self._from_xet = self._from_xet or client_internals.xet_ranges(file, self._size, headers)
            try:
                yield from read(start, stop)
            except Exception:
                self._from_xet = None  # its token may have run out
                raise
            return
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", self._url, headers=headers) as response:
            hf_raise_for_status(response)
            if response.status_code != 206:
                raise HubError(f"{constants.ENDPOINT} sends only whole files, so it cannot stream. Allow more disk.")
            yield from response.iter_bytes(CHUNK_BYTES)

    @cached_property
    def _metadata(self) -> HfFileMetadata:
        return self._api.get_hf_file_metadata(url=self._url)
