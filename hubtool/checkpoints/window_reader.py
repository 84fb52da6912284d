"""Reads a tensor that is on the Hub from a folder that holds only some pieces of it at a time.

A reader leaves a note for each piece that it turns to, and waits for the piece to appear. `hub.keeper` answers the
notes, so a worker needs neither the network nor a token.
"""

import bisect
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hubtool.runtime.errors import HubError
from hubtool.tensors.dtypes import DType
from hubtool.tensors.lazy import Array, Rows

NOTES = "notes"


@dataclass(frozen=True)
class InPieces(Rows):
    folder: Path
    first_piece: int
    cuts: tuple[int, ...]
    """Where in the tensor's bytes each piece starts, and where the last one ends."""
    dtype: DType
    width: int

    def read(self, start: int, stop: int) -> Array:
        row_bytes = self.width * self.dtype.itemsize
        block, begin, end = np.empty((stop - start) * row_bytes, np.uint8), start * row_bytes, stop * row_bytes
        at = begin
        while at < end:
            index = bisect.bisect_right(self.cuts, at) - 1
            part = block[at - begin : min(end, self.cuts[index + 1]) - begin]
            with _opened(self.folder, self.first_piece + index) as file:
                file.seek(at - self.cuts[index])
                if file.readinto(part.data) != part.size:  # type: ignore[attr-defined]
                    raise HubError(f"Something else changed {file.name}. Run the command again.")
            at += part.size
        return block.view(self.dtype).reshape(stop - start, self.width)


def _opened(folder: Path, piece: int) -> BinaryIO:
    since = time.monotonic()
    while True:
        try:
            (folder / NOTES / f"{piece}-{os.getpid()}").touch()
        except FileNotFoundError:
            raise HubError("The download of the weights has stopped.") from None  # the window raises the cause
        try:
            return (folder / str(piece)).open("rb")
        except FileNotFoundError:
            time.sleep(pause_after(time.monotonic() - since))


def pause_after(seconds_waited: float) -> float:
    """Between looks at the folder: short while things move, and longer when they do not."""
    return min(0.05, 0.002 + seconds_waited / 10)


def take_notes(folder: Path) -> list[tuple[int, int]]:
    """Each piece that was turned to since the last call, and by which process."""
    notes = []
    for note in (folder / NOTES).iterdir():
        note.unlink()
        piece, process = note.name.split("-")
        notes.append((int(piece), int(process)))
    return sorted(notes)
