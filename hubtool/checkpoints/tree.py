"""A set of named files, wherever they live. Readers pick names first, so that only what is needed is fetched."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from hubtool.common.errors import InputError
from hubtool.common.files import read_json

# Deep enough for a zip's inner folder that holds a Trainer's checkpoint folders.
_DEPTH = 3
DCP_METADATA = ".metadata"  # the one hidden file that is part of a checkpoint


class Tree(Protocol):
    @property
    def label(self) -> str:
        """The tree's name in messages."""

    @property
    def names(self) -> list[str]:
        """The files, as sorted relative names with forward slashes."""

    @property
    def chosen(self) -> str | None:
        """The file or checkpoint prefix that the user pointed at, if they did not name the whole folder."""

    def fetch(self, names: Iterable[str]) -> dict[str, Path]:
        """Returns local paths for the named files, all under one folder."""


class LocalTree:
    def __init__(self, path: Path, label: str | None = None) -> None:
        path = path.expanduser().absolute()
        if not path.exists() and not path.with_name(f"{path.name}.index").exists():
            raise InputError(f"{path} does not exist. Check the path.")
        self.chosen: str | None = None if path.is_dir() else path.name
        self.root = path.parent if self.chosen else path
        self.label = label or str(path)
        self.names = sorted(_list_files(self.root, 1 if self.chosen else _DEPTH))

    def fetch(self, names: Iterable[str]) -> dict[str, Path]:
        return {name: self.root / name for name in names}


@dataclass(frozen=True)
class FetchedTree:
    """Files that were fetched already, perhaps from several folders."""

    paths: Mapping[str, Path]
    label: str = ""
    chosen: None = None

    @property
    def names(self) -> list[str]:
        return sorted(self.paths)

    def fetch(self, names: Iterable[str]) -> dict[str, Path]:
        return {name: self.paths[name] for name in names}


def fetch_one(tree: Tree, name: str) -> Path:
    return tree.fetch([name])[name]


def config_in(tree: Tree) -> dict[str, Any]:
    """Returns the tree's config.json, or {} if it has none."""
    return read_json(fetch_one(tree, "config.json")) if "config.json" in tree.names else {}


def _list_files(folder: Path, depth: int) -> Iterable[str]:
    for path in folder.iterdir():
        if (path.name.startswith(".") and path.name != DCP_METADATA) or path.name == "__MACOSX":
            continue
        if path.is_file():
            yield path.name
        elif depth > 1 and path.is_dir():
            yield from (f"{path.name}/{name}" for name in _list_files(path, depth - 1))
