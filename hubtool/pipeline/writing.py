"""Writes a release's files and hands each to the destination, with several shards side by side where cores allow."""

import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from hubtool.destinations.base import Destination
from hubtool.formats.base import PlannedFile, StoredFiles, WrittenFile
from hubtool.gate.prove import Gate
from hubtool.runtime.cores import files_at_once
from hubtool.runtime.progress import Advance, step
from hubtool.streaming.disk_plan import DiskPlan


def write_files(
    files: Sequence[PlannedFile], folder: Path, disk: DiskPlan, destination: Destination, gate: Gate
) -> tuple[dict[str, WrittenFile], StoredFiles]:
    side_by_side = [file for file in files if file.is_independent] if disk.allows_any_order else []
    written, dropped = {}, {}
    for file in files:
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
    with (
        step("Writing weights", sum(file.size for file in files)) as advance,
        _writing_in_threads(side_by_side, folder, advance) as started,
    ):
        for file in files:
            path = folder / file.name
            written[file.name] = started[file.name].result() if file.name in started else file.write(path, advance)
            if file.name in disk.dropped and file.keep_for_verifying and gate.level != "none":
                dropped[file.name] = file.keep_for_verifying(path)
            gate.raise_if_source_failed()  # then the rest need not be written
            destination.put(file.name, written[file.name].record)
    remote = {name: kept.tensors for name, kept in dropped.items()}
    return written, StoredFiles(folder, remote, notes={name: kept.note for name, kept in dropped.items()})


@contextmanager
def _writing_in_threads(
    files: Sequence[PlannedFile], folder: Path, advance: Advance
) -> Iterator[dict[str, Future[WrittenFile]]]:
    """Yields the files that it has started, which is none if they would take turns anyway. Leaving stops them."""
    if min(len(files), files_at_once()) < 2:
        yield {}
        return
    stopped = threading.Event()

    def advance_or_stop(count: int) -> None:
        if stopped.is_set():
            raise CancelledError
        advance(count)

    pool = ThreadPoolExecutor(files_at_once())
    try:
        yield {file.name: pool.submit(file.write, folder / file.name, advance_or_stop) for file in files}
    finally:
        stopped.set()
        # After Ctrl-C, do not wait: a thread may itself be waiting for a worker.
        pool.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt), cancel_futures=True)
