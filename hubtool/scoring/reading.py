"""Reads the user's samples with the `datasets` library, and takes a seeded choice of them."""

import csv
import glob
import heapq
import itertools
import random
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hubtool.common import extras
from hubtool.common.errors import HubError, HubtoolError, InputError, first_few, summary_of
from hubtool.common.progress import log, step
from hubtool.hub.names import as_hub_id
from hubtool.recipes.schema import Recipe
from hubtool.recipes.sources import Fetcher
from hubtool.release.scores import HubDataset
from hubtool.scoring.rows import ChosenRows, MediaFile, Row

_DEFAULT_SAMPLES, _MOST_ROWS_READ = 100, 100_000
_BUILDERS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_HELD_OUT_SPLITS = ("test", "validation")
_MEDIA_COLUMNS = ("audio", "image", "file_name")


@dataclass(frozen=True)
class _Table:
    rows: Iterator[dict[str, Any]]
    class_names: list[str]
    folders: tuple[Path, ...] = ()
    """Where the paths in its rows may start. A data set on the Hub has none, so it cannot name a local file."""
    dataset: HubDataset | None = None


def choose_rows(recipe: Recipe, fetcher: Fetcher) -> ChosenRows | None:
    """Returns the same rows for the same data on any machine, or None if the recipe names no samples."""
    origin = recipe.samples
    if origin is None:
        if recipe.max_samples or recipe.samples_split or recipe.samples_config:
            raise InputError("--max-samples, samples_split and samples_config go with --samples. Add that.")
        return None
    extras.require("samples", extras.EXTRAS["samples"], "--samples")
    scratch, limit = Path(tempfile.mkdtemp(dir=fetcher.scratch)), recipe.max_samples or _DEFAULT_SAMPLES
    try:
        with step("Reading the samples"):
            table = _open(origin, recipe, fetcher, scratch)
            chosen, total = _seeded_choice(itertools.islice(table.rows, max(limit, _MOST_ROWS_READ)), limit)
            rows = [Row(origin, n, _with_files(values, table, scratch / str(n), fetcher)) for n, values in chosen]
    except HubtoolError:
        raise
    except Exception as error:  # datasets passes on the errors of pandas, Arrow and its JSON parser
        raise _unreadable(origin, error) from None
    if not rows:
        raise InputError(f"{origin} has no rows. Pass a file with at least one sample.")
    of_all = f"the first {total:,}" if total >= _MOST_ROWS_READ else f"{total:,}"
    more = f" of {of_all}, chosen with a fixed seed. --max-samples takes more" if total > limit else ""
    log.info(f"Scoring {len(rows):,} sample{'s' * (len(rows) > 1)}{more}")
    columns = list(dict.fromkeys(column for row in rows for column in row.values))
    return ChosenRows(origin, rows, columns, table.class_names, table.dataset)


def _unreadable(origin: str, error: Exception) -> HubtoolError:
    if isinstance(error, UnicodeError):
        return InputError(f"{origin} is not UTF-8 text. Save it as UTF-8.")
    cause = summary_of(error.__cause__ or error, 250)
    if not Path(origin).is_absolute():
        return HubError(f"Could not read the data set {origin}: {cause}. Check samples_config, and the connection.")
    return InputError(
        f"{origin} cannot be read: {cause}. JSON Lines needs one object on each line, and CSV needs a header, and "
        "quotes around any text with a comma. Both must be UTF-8."
    )


def _seeded_choice(rows: Iterator[dict[str, Any]], limit: int) -> tuple[list[tuple[int, dict[str, Any]]], int]:
    """Returns the chosen rows with their numbers, and the count of all. A higher limit only adds to the choice."""
    generator, numbers = random.Random(0), itertools.count(1)
    numbered = ((next(numbers), row) for row in rows)
    chosen = heapq.nsmallest(limit, numbered, key=lambda _: generator.random())
    return sorted(chosen, key=lambda each: each[0]), next(numbers) - 1


def _open(origin: str, recipe: Recipe, fetcher: Fetcher, scratch: Path) -> _Table:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or reading a local file would send a request
    datasets.utils.logging.set_verbosity(datasets.utils.logging.CRITICAL)
    datasets.disable_progress_bars()
    options: dict[str, Any] = {"streaming": True, "cache_dir": str(scratch)}
    path = Path(origin)
    if not path.is_absolute():
        return _on_the_hub(origin, recipe, fetcher, options)
    if not path.exists():
        raise InputError(f"--samples {origin} does not exist. Check the path.")
    lists = [path / f"metadata{ending}" for ending in _BUILDERS] if path.is_dir() else [path]
    file = next(filter(Path.is_file, lists), None)
    if file:
        return _in_file(file, options)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        found = datasets.load_from_disk(origin)
        data = found[_split_among(found, recipe)] if isinstance(found, dict) else found
        return _Table(_rows_of(data), _class_names(data), (path,))
    found = datasets.load_dataset(origin, recipe.samples_config, **options)
    data = found[_split_among(found, recipe)]
    rows, names = _rows_of(data), _class_names(data)
    if names and data.info.builder_name == "imagefolder":  # its numbers are only the order of the folders' names
        rows = (row | {"label": names[row["label"]]} for row in rows)
    return _Table(rows, names, (path,))


def _in_file(file: Path, options: dict[str, Any]) -> _Table:
    import datasets

    builder = _BUILDERS.get(file.suffix.lower())
    if builder is None:
        raise InputError(f"hubtool cannot read {file}. Save the samples as .jsonl, .csv or .parquet.")
    if not file.stat().st_size:
        return _Table(iter(()), [])
    own_options = _csv_options(file) if builder == "csv" else {}
    data = datasets.load_dataset(builder, data_files=glob.escape(str(file)), split="train", **options, **own_options)
    rows = _rows_of(data)
    if builder == "csv":  # the header is read as a row, and a spreadsheet may leave rows of empty cells
        rows = (row for row in itertools.islice(rows, 1, None) if any(row.values()))
    # Whisper-Finetune's lists give paths from the project's folder.
    return _Table(rows, _class_names(data), (file.parent, Path.cwd(), file.parent.parent))


def _csv_options(file: Path) -> dict[str, Any]:
    """Has pandas keep each cell as typed. It would read `NA` as missing, and a line's extra cell as an index."""
    with file.open(encoding="utf-8-sig", newline="") as lines:
        header = next((line for line in lines if line.strip()), "")
    separator = "\t" if file.suffix.lower() == ".tsv" else max(",;\t", key=header.count)
    names = [name or f"column {place}" for place, name in enumerate(next(csv.reader([header], delimiter=separator)), 1)]
    as_typed = {"converters": dict.fromkeys(names, str), "na_filter": False}
    return {"sep": separator, "names": names, "header": None, "encoding": "utf-8-sig", **as_typed}


def _on_the_hub(origin: str, recipe: Recipe, fetcher: Fetcher, options: dict[str, Any]) -> _Table:
    import datasets

    named, hub = as_hub_id(origin), fetcher.hub
    if named is None:
        raise InputError(f"--samples {origin} is not a file or folder, nor a data set's id. Check the path.")
    if hub.offline:
        raise InputError(f"Reading {origin} from the Hub needs the network. Drop --offline, or pass a local file.")
    repo, revision = named
    info = hub.call(f"find the data set {repo}", lambda: hub.api.dataset_info(repo, revision=revision))
    found = datasets.load_dataset(repo, recipe.samples_config, revision=info.sha, token=hub.api.token, **options)
    split = _split_among(found, recipe)
    public = None if info.private else HubDataset(repo, str(info.sha), found[split].config_name, split)
    return _Table(_rows_of(found[split]), _class_names(found[split]), dataset=public)


def _split_among(splits: Any, recipe: Recipe) -> str:
    names = [str(name) for name in splits]
    wanted = [recipe.samples_split] if recipe.samples_split else [*_HELD_OUT_SPLITS, *(names[:1] * (len(names) == 1))]
    split = next((name for name in wanted if name in names), None)
    if split is None:
        raise InputError(f"{recipe.samples} has the splits {first_few(names, 20)}. Name one: --set samples_split=NAME")
    if len(names) > 1:
        log.info(f"Taking the samples from the split '{split}'")
    return split


def _rows_of(data: Any) -> Iterator[dict[str, Any]]:
    """Yields each row with its columns' names in lower case. Sounds and pictures are decoded later, if chosen."""
    import datasets

    for name, feature in (data.features or {}).items():
        if isinstance(feature, datasets.Audio | datasets.Image):
            data = data.cast_column(name, type(feature)(decode=False))
    for row in data:
        yield {name.strip().lower().removesuffix(".path"): value for name, value in row.items()}


def _class_names(data: Any) -> list[str]:
    features = data.features or {}
    return list(getattr(features.get("label") or features.get("labels"), "names", ()))


def _with_files(values: dict[str, Any], table: _Table, place: Path, fetcher: Fetcher) -> dict[str, Any]:
    present = [column for column in _MEDIA_COLUMNS if values.get(column) and isinstance(values[column], str | dict)]
    return values | {column: _media(values[column], table, Path(f"{place}-{column}"), fetcher) for column in present}


def _media(value: str | dict[str, Any], table: _Table, copy: Path, fetcher: Fetcher) -> MediaFile:
    from datasets import DownloadConfig
    from datasets.utils.file_utils import xopen

    stated: dict[str, Any] = value if isinstance(value, dict) else {"path": value}
    name, content = str(stated.get("path") or ""), stated.get("bytes")
    if not content and not table.folders and name.rpartition("::")[2].startswith("hf://"):
        with xopen(name, "rb", download_config=DownloadConfig(token=fetcher.hub.api.token)) as remote:
            content = remote.read()
    if content:
        copy.write_bytes(content)
    places = [copy, *(folder / name.strip().replace("\\", "/") for folder in table.folders)]
    return MediaFile(name, next(filter(Path.is_file, places), None), stated.get("start_time"), stated.get("end_time"))
