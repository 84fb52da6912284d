"""Reads a tensor from a range cache's folder, in any process.

A reader creates an empty request file for each range that it uses, and waits for the range to appear. The `RangeCache`
in the parent process answers, so a worker needs neither the network nor a token.
"""

import bisect
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hubtool.common.errors import HubError
from hubtool.tensors.dtypes import DType
from hubtool.tensors.lazy import Array, Rows

REQUESTS_FOLDER = "requests"


@dataclass(frozen=True)
class CachedRows(Rows):
    folder: Path
    first_range: int
    boundaries: tuple[int, ...]
    """The byte offset in the tensor at which each range starts, and then the end of the last."""
    dtype: DType
    width: int

    def read(self, start: int, stop: int) -> Array:
        row_bytes = self.width * self.dtype.itemsize
        block, begin, end = np.empty((stop - start) * row_bytes, np.uint8), start * row_bytes, stop * row_bytes
        at = begin
        while at < end:
            index = bisect.bisect_right(self.boundaries, at) - 1
            part = block[at - begin : min(end, self.boundaries[index + 1]) - begin]
            with _wait_for_range(self.folder, self.first_range + index) as file:
                file.seek(at - self.boundaries[index])
                if file.readinto(part.data) != part.size:  # type: ignore[attr-defined]
                    raise HubError(f"Something else changed {file.name}. Run the command again.")
            at += part.size
        return block.view(self.dtype).reshape(stop - start, self.width)


def _wait_for_range(folder: Path, number: int) -> BinaryIO:
    since, request = time.monotonic(), f"{time.perf_counter_ns()}-{number}-{os.getpid()}"
    while True:
        try:
            (folder / REQUESTS_FOLDER / request).touch()
        except FileNotFoundError:
            raise HubError("The download of the weights has stopped.") from None  # the cache raises the cause
        try:
            return (folder / str(number)).open("rb")
        except FileNotFoundError:
            time.sleep(polling_interval(time.monotonic() - since))


def polling_interval(seconds_idle: float) -> float:
    """Returns the seconds to sleep: few while ranges are moving, and more when they are not."""
    return min(0.05, 0.002 + seconds_idle / 10)


def take_requests(folder: Path) -> list[tuple[int, int]]:
    """Returns the number of each range that was requested since the last call, with the id of the process.

    They are in the order of asking, because a reader may not yet have opened its last one, which must not be evicted.
    """
    requests = []
    for request in (folder / REQUESTS_FOLDER).iterdir():
        request.unlink()
        requests.append([int(field) for field in request.name.split("-")])
    return [(number, process) for _, number, process in sorted(requests)]
