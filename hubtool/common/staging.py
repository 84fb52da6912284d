"""Replaces a folder or a file in one step, so that it is always the old one or the new one."""

import ctypes
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hubtool.common.cache import exclusive_beside
from hubtool.common.errors import InputError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class Stage:
    """A folder beside `target` that is filled, and then replaces it."""

    target: Path
    folder: Path
    retired: Path

    def commit(self, drop: Collection[str] = ()) -> None:
        """Replaces the target with the folder. Files that only the target has are kept, except those in `drop`."""
        if not self.target.exists():
            self.folder.rename(self.target)
            return
        self._keep_unreplaced_files(self.target, drop)
        shutil.copymode(self.target, self.folder)
        if not _exchange(self.folder, self.target):
            self.target.rename(self.retired)
            self.folder.rename(self.target)

    def _keep_unreplaced_files(self, directory: Path, drop: Collection[str]) -> None:
        for old in directory.iterdir():
            name = old.relative_to(self.target).as_posix()
            new = self.folder / name
            if old.is_dir() and not old.is_symlink():
                new.mkdir(exist_ok=True)
                self._keep_unreplaced_files(old, drop)
            elif name not in drop and not new.exists():
                _link_or_copy(old, new)

    def tidy(self) -> None:
        if self.retired.exists() and not self.target.exists():  # stopped between the two renames
            self.retired.rename(self.target)
        for leftover in (self.folder, self.retired):
            shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def staged(target: Path) -> Iterator[Stage]:
    """Locks `target` and yields a stage for it. The target is unchanged unless the stage is committed."""
    target = target.resolve()
    if Path.cwd().is_relative_to(target):
        raise InputError(f"{target} contains the current directory, so it cannot be replaced. Name a folder inside it.")
    if os.path.ismount(target):
        raise InputError(f"{target} is a mount point, so it cannot be replaced. Name a folder inside it.")
    if target.exists() and not target.is_dir():
        raise InputError(f"{target} is a file. Name a folder instead.")
    stage = Stage(target, *(target.with_name(f".{target.name}.hubtool-{role}") for role in ("new", "old")))
    with _with_parents(target), exclusive_beside(target):
        stage.tidy()
        try:
            stage.folder.mkdir()
            yield stage
        finally:
            stage.tidy()


def replace_file(path: Path, content: bytes) -> None:
    """Writes a file whole or not at all. A link to it and its permissions are kept."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.hubtool-new")
    with _with_parents(path), exclusive_beside(path):
        try:
            partial.write_bytes(content)
            if path.exists():
                shutil.copymode(path, partial)
            partial.replace(path)
        except OSError as error:  # a failed write names no file
            raise OSError(error.errno, error.strerror, str(path)) from None
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def _with_parents(path: Path) -> Iterator[None]:
    """Creates the missing parents of `path`, and removes those that are still empty at the end."""
    new_parents = [parent for parent in path.parents if not parent.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for parent in new_parents:
            with suppress(OSError):
                parent.rmdir()


def _link_or_copy(old: Path, new: Path) -> None:
    try:
        os.link(old, new, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(old, new, follow_symlinks=False)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders atomically, which only Linux can do, and returns whether that worked."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(rename and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)
