"""The rows that were chosen from the user's data, and the checked reading of their values."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError, first_few
from hubtool.common.files import sha256_of
from hubtool.release.scores import HubDataset, SamplesUsed

Columns = tuple[str, ...]


@dataclass(frozen=True)
class MediaFile:
    """A sound or a picture that a row names or holds."""

    name: str
    path: Path | None
    """None if there is no such file."""
    start_seconds: float | None = None
    end_seconds: float | None = None


@dataclass(frozen=True)
class Row:
    origin: str
    number: int
    """Counted from 1, without a header or blank lines."""
    values: dict[str, Any]

    def error(self, problem: str) -> InputError:
        return InputError(f"Row {self.number} of {self.origin} {problem}")

    def text(self, column: str, *, may_be_empty: bool = False) -> str:
        value = self.values.get(column)
        if not isinstance(value, str | int | float) or not (may_be_empty or str(value).strip()):
            raise self.error(f"has no text under '{column}'. Fill it in, or remove the row.")
        return str(value)

    def file(self, column: str) -> tuple[Path, MediaFile]:
        media = self.values.get(column)
        if not isinstance(media, MediaFile):
            raise self.error(f"names no file under '{column}'. Fill it in, or remove the row.")
        if media.path is None:
            raise self.error(f"names {media.name}, which does not exist. Give its path from the folder of the list.")
        return media.path, media


@dataclass(frozen=True)
class ChosenRows:
    origin: str
    rows: list[Row]
    columns: list[str]
    class_names: list[str]
    """The names that the data set gives its labels, if any."""
    dataset: HubDataset | None

    def first_present(self, forms: Sequence[Columns], advice: str = "") -> Columns:
        """Returns the first set of columns that the rows have. Raises if they have none."""
        for form in forms:
            if set(form) <= set(self.columns):
                return form
        expected = "; ".join(" and ".join(form) for form in forms)
        raise InputError(
            f"The columns of {self.origin} are: {first_few(self.columns, 20)}. For this model, hubtool needs one of "
            f"these: {expected}. Rename the columns. {advice}".strip()
        )

    @cached_property
    def sha256(self) -> str:
        """The same for the same samples, in whatever file they are saved."""
        content = [{key: _plain(value) for key, value in row.values.items()} for row in self.rows]
        return hashlib.sha256(json.dumps([content, self.class_names], sort_keys=True).encode()).hexdigest()


def _plain(value: Any) -> str:
    if isinstance(value, MediaFile):
        return f"{value.path and sha256_of(value.path)} {value.start_seconds} {value.end_seconds}"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)


def are_same_samples(chosen: ChosenRows | None, used: SamplesUsed | None) -> bool:
    """Whether a release was scored on the chosen rows, or there are none on either side."""
    ours, theirs = (side and (side.sha256, side.dataset) for side in (chosen, used))
    return ours == theirs
