"""Uploads and deletes each shard as it is finished."""

import threading
from concurrent.futures import Future, wait
from pathlib import Path

from huggingface_hub import CommitOperationAdd
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from hubtool.hub.upload import Uploader
from hubtool.release.manifest import FileRecord
from hubtool.runtime.progress import log
from hubtool.runtime.text import format_size


class Conveyor:
    def __init__(self, uploader: Uploader, folder: Path, *, overlapping: bool) -> None:
        self._uploader, self._folder, self._overlapping = uploader, folder, overlapping
        self._uploads: list[Future[dict[str, CommitOperationAdd]]] = []

    def __enter__(self) -> "Conveyor":
        self._bars_were_off = are_progress_bars_disabled()
        if not self._bars_were_off:
            disable_progress_bars()  # the client's would be drawn over the build's own
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, KeyboardInterrupt):
            wait(self._uploads)
        if not self._bars_were_off:
            enable_progress_bars()

    def take(self, name: str, record: FileRecord, *, is_there: bool) -> None:
        """One at a time, and if `overlapping`, while the next is written."""

        def upload() -> None:
            try:
                additions = self._uploader.send(self._folder.joinpath, {name: record.sha256})
                (self._folder / name).unlink()
                outcome.set_result(additions)
            except Exception as error:
                outcome.set_exception(error)

        self.sent()
        if is_there:
            (self._folder / name).unlink()
            return
        log.info(f"Uploading {name} ({format_size(record.size)})")
        outcome: Future[dict[str, CommitOperationAdd]] = Future()
        self._uploads.append(outcome)
        threading.Thread(target=upload, daemon=True).start()  # unlike a pool's thread, it does not hold up Ctrl-C
        if not self._overlapping:
            self.sent()

    def sent(self) -> dict[str, CommitOperationAdd]:
        """Waits for the upload in hand, and raises if it fails."""
        return {name: addition for upload in self._uploads for name, addition in upload.result().items()}
