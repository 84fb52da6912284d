"""Finds the files of one TensorFlow checkpoint in a folder, and reads its variables through TensorFlow."""

import math
import posixpath
import re
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.checkpoints.tree import Tree, fetch_one
from hubtool.common import extras
from hubtool.common.cores import cached_for_threads
from hubtool.common.errors import InputError, first_few, summary_of
from hubtool.common.files import read_text, refuse_lfs_pointer
from hubtool.common.frameworks import tf
from hubtool.common.progress import log
from hubtool.common.resources import release_freed_memory
from hubtool.common.workers import TENSORFLOW
from hubtool.tensors.dtypes import is_known, named
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Shape

_PART = re.compile(r"(?P<prefix>.+)\.(index|meta|data-\d{5}-of-(?P<count>\d{5}))")
_STRIP_ROWS = 64
_LARGE_VARIABLE = 10_000_000  # values


def holds_checkpoint(tree: Tree) -> bool:
    if tree.chosen:
        return tree.chosen == "checkpoint" or f"{tree.chosen}.index" in tree.names or bool(_PART.fullmatch(tree.chosen))
    return any(_PART.fullmatch(name) for name in tree.names)


def checkpoint_names(tree: Tree) -> list[str]:
    """Returns the names of the index file and then of each data file."""
    prefix = _choose_prefix(tree)
    parts = [match for name in tree.names if (match := _PART.fullmatch(name)) and match["prefix"] == prefix]
    count = max((int(match["count"]) for match in parts if match["count"]), default=1)
    names = [f"{prefix}.index", *(f"{prefix}.data-{number:05}-of-{count:05}" for number in range(count))]
    if absent := [name for name in names if name not in tree.names]:
        raise InputError(f"{tree.label} lacks {first_few(absent)}. Copy every file of the checkpoint into one folder.")
    return names


def _choose_prefix(tree: Tree) -> str:
    if tree.chosen and tree.chosen != "checkpoint":
        return match["prefix"] if (match := _PART.fullmatch(tree.chosen)) else tree.chosen
    prefixes = {match["prefix"] for name in tree.names if (match := _PART.fullmatch(name))}
    prefixes = {prefix for prefix in prefixes if f"{prefix}.index" in tree.names} or prefixes
    if not prefixes:
        raise InputError(f"{tree.label} has no TensorFlow checkpoint (NAME.index and NAME.data-*). Check the path.")
    depth = min(prefix.count("/") for prefix in prefixes)
    nearest = sorted(prefix for prefix in prefixes if prefix.count("/") == depth)
    if len(nearest) == 1:
        return nearest[0]
    taken, reason = _named_by_state_file(tree, nearest), "the `checkpoint` file names it"
    if taken is None:
        steps = [re.fullmatch(r"(.+)-(\d+)", prefix) for prefix in nearest]
        if not all(steps) or len({step[1] for step in steps if step}) > 1:
            raise InputError(f"{tree.label} holds several checkpoints: {first_few(nearest)}. Pass the path of one.")
        taken, reason = max(nearest, key=lambda prefix: int(prefix.rpartition("-")[2])), "it is the latest step"
    log.info(f"Taking {taken} of {len(nearest)} checkpoints, as {reason}. Pass another's path to change that.")
    return taken


def _named_by_state_file(tree: Tree, prefixes: list[str]) -> str | None:
    folders = {posixpath.dirname(prefix) for prefix in prefixes}
    state_file = posixpath.join(folder := min(folders), "checkpoint")
    if len(folders) > 1 or state_file not in tree.names:
        return None
    # Only the last part of the path counts: the rest is often a folder on the training machine.
    named = re.search(r'^model_checkpoint_path: *"(?:.*[/\\])?(.+)"', read_text(fetch_one(tree, state_file)), re.M)
    prefix = posixpath.join(folder, named[1]) if named else None
    return prefix if prefix in prefixes else None


class TfCheckpoint:
    def __init__(self, files: list[Path]) -> None:
        """`files` are the index, then the data files."""
        for path in files:
            refuse_lfs_pointer(path)
        extras.require("tf", ("tensorflow",), "Reading a TensorFlow checkpoint")
        self.prefix = files[0].with_suffix("")
        self.variables = {}
        for name, (shape, dtype_name) in sorted(TENSORFLOW.call(_list_variables, self.prefix).items()):
            self.variables[name] = LazyTensor(shape, named(dtype_name), _Variable(self.prefix, name), frozenset({name}))

    def transposed(self, name: str) -> LazyTensor:
        variable = self.variables[name]
        assert isinstance(variable.origin, _Variable)
        return replace(variable, shape=variable.shape[::-1], origin=replace(variable.origin, transposed=True))


@dataclass(frozen=True, eq=False)
class _Variable(Rows):
    prefix: Path
    name: str
    transposed: bool = False

    def read(self, start: int, stop: int) -> Array:
        return TENSORFLOW.call(_read_rows, self.prefix, self.name, self.transposed, slice(start, stop))


class Reader:
    """In a worker: TensorFlow's reader, which checks a checksum on every variable."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        if set(prefix.name) & set("[*?"):
            raise InputError(f"TensorFlow reads [, * and ? in {prefix.name} as a pattern. Rename the checkpoint.")
        try:
            with chdir(prefix.parent):  # the same goes for the folder's name, so that stays out of the path
                self._reader = tf.compat.v1.train.NewCheckpointReader(f"./{prefix.name}")
                self.shapes: dict[str, list[int]] = self._reader.get_variable_to_shape_map()
                self.dtypes: dict[str, Any] = self._reader.get_variable_to_dtype_map()
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            raise InputError(f"{prefix}.index is truncated or corrupt ({summary_of(error)}). Fetch it again.") from None

    def value(self, name: str) -> Array:
        with self._reading(name):
            return np.asarray(self._reader.get_tensor(name))

    def tensor(self, name: str) -> Any:
        """Returns the variable as a TensorFlow tensor, without the copy that going through numpy takes."""
        with self._reading(name):
            wanted = {"tensor_names": [name], "shape_and_slices": [""], "dtypes": [self.dtypes[name]]}
            return tf.raw_ops.RestoreV2(prefix=f"./{self.prefix.name}", **wanted)[0]

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            with chdir(self.prefix.parent):
                yield
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            start = f"{self.prefix.name}.data-"
            files = " or ".join(sorted(str(p) for p in self.prefix.parent.iterdir() if p.name.startswith(start)))
            raise InputError(
                f"{files} is truncated or corrupt: {name} cannot be read ({summary_of(error, 160)}). Fetch it again."
            ) from None


_last_opened: list[Reader] = []
_one_reader_at_a_time = threading.Lock()


def _list_variables(prefix: Path) -> dict[str, tuple[Shape, str]]:
    _last_opened[:] = [reader := Reader(prefix)]  # anew, as the files may have changed since an earlier build
    numeric = {name: dtype.name for name, dtype in reader.dtypes.items() if is_known(dtype.name)}
    return {name: (tuple(reader.shapes[name]), dtype) for name, dtype in numeric.items()}


def _read_rows(prefix: Path, name: str, transposed: bool, rows: slice) -> Array:
    with _one_reader_at_a_time:
        if not _last_opened or _last_opened[0].prefix != prefix:
            _last_opened[:] = [Reader(prefix)]
        value = np.atleast_1d(_whole_variable((_last_opened[0], name)))
    if transposed:
        return _transposed(value[:, rows])
    return value.reshape(len(value), math.prod(value.shape[1:]))[rows].copy()  # a view would keep the whole in memory


@cached_for_threads(per_file=1)  # TensorFlow reads a variable only whole
def _whole_variable(place: tuple[Reader, str]) -> Array:
    reader, name = place
    if math.prod(reader.shapes[name]) > _LARGE_VARIABLE:  # memory peaks while it is held
        release_freed_memory()
    return reader.value(name)


def _transposed(matrix: Array) -> Array:
    """Transposes in strips that fit the CPU cache, which is twice as fast as one strided copy."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), _STRIP_ROWS):
        result[:, start : start + _STRIP_ROWS] = matrix[start : start + _STRIP_ROWS].T
    return result
