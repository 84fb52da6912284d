"""What a format gives the pipeline. docs/design.md shows where it fits."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from hubtool.gate.prove import Gate
from hubtool.recipes.schema import Recipe
from hubtool.release.card.facts import CardFacts
from hubtool.release.manifest import FileRecord, LoaderRecord
from hubtool.release.verification import Level, Verification
from hubtool.routes.base import Plan
from hubtool.runtime.files import write_file

Written = tuple[str, FileRecord]


class Format(ABC):
    """One plan on its way into files. Making one refuses a plan that the format cannot hold, and moves no data."""

    name_suffix: ClassVar[str] = ""
    """Ends the release's default name, since each format gets a repo of its own."""

    def __init__(self, plan: Plan, recipe: Recipe, scratch: Path) -> None:
        self.plan, self.recipe, self.scratch = plan, recipe, scratch

    @staticmethod  # noqa: B027
    def require_tools(recipe: Recipe, level: Level) -> None:
        """Asked before anything is fetched."""

    @property
    @abstractmethod
    def size(self) -> int:
        """About how many bytes `write` writes."""

    @property
    def room(self) -> int:
        """The most that the folder holds at once, which is less than `size` if shards leave it as they are written."""
        return self.size

    def scratch_size(self, level: Level) -> int:
        """The most bytes that writing and proving hold in the scratch folder at once."""
        return 0

    @abstractmethod
    def write(self, folder: Path) -> Iterator[Written]:
        """Yields each file as it is finished."""

    @abstractmethod
    def prove(self, gate: Gate, folder: Path, *, allow_gaps: bool = False) -> Verification:
        """Puts what lies in `folder` through the gate, whoever wrote it."""

    @property
    def card(self) -> CardFacts:
        return self.plan.card

    @property
    def loader_record(self) -> LoaderRecord:
        return self.plan.loader_record

    @property
    def tools(self) -> dict[str, str]:
        """The version of each other program that writes bytes of the release."""
        return {}


def write_small_file(folder: Path, name: str, content: bytes) -> Written:
    write_file(folder, name, content)
    return name, FileRecord(size=len(content), sha256=hashlib.sha256(content).hexdigest())
