"""Remembers the edited card that was last copied from a folder to a destination, or pulled into that folder.

Without that, a second edit to a line would look like a clash with the first, which is by then on the Hub. If the
cache is lost, it is reported as one, and nothing is overwritten.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from hubtool.runtime.cache import cache_folder, cache_key
from hubtool.runtime.files import json_bytes
from hubtool.runtime.staging import replace_file


@dataclass(frozen=True)
class Sent:
    built: str | None
    edited: str


def _record(folder: Path, destination: str) -> Path:
    return cache_folder("cards") / f"{cache_key(f'{folder.resolve()} {destination}')}.json"


def remember(folder: Path, destination: str, sent: Sent) -> None:
    replace_file(_record(folder, destination), json_bytes(asdict(sent)))


def last_sent(folder: Path, destination: str) -> Sent | None:
    path = _record(folder, destination)
    return Sent(**json.loads(path.read_bytes())) if path.exists() else None
