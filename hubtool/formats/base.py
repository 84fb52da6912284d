"""What a format gives the pipeline: the files that a plan becomes, and how to verify them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from hubtool.cards.facts import CardFacts, weight_rows
from hubtool.gate.prove import Gate
from hubtool.recipes.schema import Recipe
from hubtool.release.manifest import FileRecord, LoaderRecord
from hubtool.release.verification import Check, Level
from hubtool.routes.base import Plan
from hubtool.runtime.progress import Advance
from hubtool.streaming.disk_plan import SizedFile
from hubtool.tensors.lazy import Tensors


@dataclass(frozen=True)
class WrittenFile:
    record: FileRecord
    tools: Mapping[str, str] = field(default_factory=dict)
    """The version of each other program that wrote its bytes."""


@dataclass(frozen=True)
class Kept:
    """What verifying needs of a file that is about to be sent and deleted."""

    tensors: Tensors
    note: object = None
    """Anything else, for the format's own `prove`."""


@dataclass(frozen=True, kw_only=True)
class PlannedFile(SizedFile):
    """A file of the release, before it is written."""

    write: Callable[[Path, Advance], WrittenFile]
    """Takes the file's path, and a function that counts the bytes written."""
    tensors: Tensors = field(default_factory=dict)
    """The tensors that `write` reads in this process, block by block."""
    is_independent: bool = False
    """Whether `write` may run in any thread, at the same time as other files'."""
    keep_for_verifying: Callable[[Path], Kept] | None = None


@dataclass(frozen=True)
class StoredFiles:
    """The files that `Format.prove` verifies."""

    folder: Path
    remote: Mapping[str, Tensors] = field(default_factory=dict)
    """The tensors of each file that is on the Hub, and not in the folder."""
    is_foreign: bool = False
    """Whether another tool made the files. If so, what they lack of the source is a warning, not a failure."""
    file: str | None = None
    """The one file to verify, for a format with a `single_file_suffix`."""
    notes: Mapping[str, object] = field(default_factory=dict)
    """The note that was kept of each deleted file."""


@dataclass(frozen=True)
class Format(ABC):
    plan: Plan
    recipe: Recipe
    level: Level
    scratch: Path

    name_suffix: ClassVar[str] = ""
    """The ending of the release's default name, since each format gets a repo of its own."""
    extra: ClassVar[str | None] = None
    single_file_suffix: ClassVar[str | None] = None
    """The file ending, if one file is a whole model that can be passed to `verify`."""
    most_source_reads: ClassVar[int] = 4
    """How often a build may read each byte of the source's weights."""

    @staticmethod
    @abstractmethod
    def check_recipe(recipe: Recipe) -> None:
        """Raises if the recipe asks for something that the format does not do."""

    @staticmethod  # noqa: B027
    def require_tools(recipe: Recipe, level: Level) -> None:
        """Raises if a library or a program is missing. It is called before anything is fetched."""

    @staticmethod
    @abstractmethod
    def disk_ratio(recipe: Recipe) -> int:
        """Returns about how many bytes a build writes for each byte of a source, whose type is not yet known."""

    @abstractmethod
    def files(self) -> list[PlannedFile]:
        """Returns the files in the order of writing, and writes none. Raises if the format cannot hold the plan."""

    def scratch_size(self) -> int:
        """Returns the most bytes that writing and verifying hold in the scratch folder at once."""
        return 0

    def advise_smaller_files(self, largest: int) -> str:
        """Returns what the user can do to keep each file under this size, if anything."""
        return ""

    @abstractmethod
    def prove(self, gate: Gate, stored: StoredFiles) -> list[Check]:
        """Verifies the files, whoever wrote them. Raises CheckFailed at any difference."""

    @staticmethod
    def sizes_in(names: Iterable[str]) -> list[str]:
        """Returns the sizes among a release's files, for a format whose sizes add up in one release."""
        return []

    @staticmethod
    def with_sizes(recipe: Recipe, sizes: Collection[str]) -> Recipe:
        return recipe

    def sizes(self) -> list[str]:
        return []

    @staticmethod
    def commands(names: Collection[str], repo: str | None, folder: Path) -> list[str]:
        """Returns shell commands that run a release of these files, from its repo or else from its folder."""
        return []

    def card(self, sizes: Mapping[str, int]) -> CardFacts:
        """Returns the card's facts, given the size of each file."""
        return self.plan.card

    def weight_rows(self, size: int) -> dict[str, str]:
        """Returns the card's table rows about the weights, whose files have `size` bytes."""
        return weight_rows(self.plan.stored(self.recipe.dtype), size)

    def loader_record(self) -> LoaderRecord:
        return self.plan.loader_record


def small_file(name: str, content: bytes) -> PlannedFile:
    def write(path: Path, advance: Advance) -> WrittenFile:
        advance(path.write_bytes(content))
        return WrittenFile(FileRecord(size=len(content), sha256=hashlib.sha256(content).hexdigest()))

    return PlannedFile(name=name, size=len(content), write=write)
