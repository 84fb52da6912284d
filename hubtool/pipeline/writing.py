"""Writes a release's files and hands each to the destination, with several shards side by side where cores allow."""

import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from hubtool.common.cores import files_at_once
from hubtool.common.errors import InputError
from hubtool.common.progress import Advance, step
from hubtool.destinations.listing import list_folder
from hubtool.formats.files import PlannedFile, StoredFiles, WrittenFile
from hubtool.pipeline.planning import PlannedRelease
from hubtool.release.formats import DEFAULT_FORMAT
from hubtool.streaming.disk_plan import DiskPlan
from hubtool.verification.verifier import Verifier


def write_release(
    release: PlannedRelease, folder: Path, disk: DiskPlan, verifier: Verifier
) -> tuple[dict[str, WrittenFile], StoredFiles]:
    """Returns each file's record, and where to find the files for verifying them."""
    tools = release.exporter.export(folder)
    exported = list_folder(folder)
    exported.hash_together(exported.sizes)
    written = {name: WrittenFile(exported.record(name), tools) for name in exported.sizes}
    files, dropped = release.files, {}
    for file in files:
        if file.name in written:
            raise InputError(f"include: {file.name} would replace a file of the release. Leave it out.")
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)

    sources = {source for file in files for tensor in file.tensors.values() for source in tensor.sources}
    side_by_side = [file for file in files if file.is_independent] if disk.allows_any_order else []
    in_format = "" if release.job.recipe.format == DEFAULT_FORMAT else f" as {release.exporter.spec.title}"
    description = "Writing the other files" if written else f"Writing weights{in_format}"
    with (
        release.job.fetcher.downloads.shared_by_writer(sources, verifier.is_running),
        step(description, sum(file.size for file in files)) as advance,
        _writing_in_threads(side_by_side, folder, advance) as started,
    ):
        for file in files:
            path = folder / file.name
            written[file.name] = started[file.name].result() if file.name in started else file.write(path, advance)
            if file.name in disk.dropped and file.keep_for_verifying and verifier.level != "none":
                dropped[file.name] = file.keep_for_verifying(path)
            verifier.raise_if_source_failed()  # then the rest need not be written
            release.destination.put(file.name, written[file.name].record)
    remote = {name: kept.tensors for name, kept in dropped.items()}
    stored = StoredFiles(folder, remote, notes={name: kept.note for name, kept in dropped.items()})
    return release.kept.files | written, stored


@contextmanager
def _writing_in_threads(
    files: Sequence[PlannedFile], folder: Path, advance: Advance
) -> Iterator[dict[str, Future[WrittenFile]]]:
    """Yields a future for each file, or none if they cannot be written in parallel. Exiting cancels them."""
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
