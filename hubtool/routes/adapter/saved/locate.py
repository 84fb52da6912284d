"""Finds the adapter in a folder as Trainer leaves it, and the base model that it names."""

import posixpath
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from hubtool.checkpoints import torchtune
from hubtool.checkpoints.tree import LocalTree, Tree, fetch_one
from hubtool.checkpoints.weights import ADAPTER_FILES
from hubtool.common.errors import InputError, first_few
from hubtool.common.files import read_json
from hubtool.common.progress import log
from hubtool.common.text import natural_order
from hubtool.recipes.schema import Source
from hubtool.routes.adapter.saved.config import CONFIG_NAME, AdapterConfig
from hubtool.routes.adapter.saved.quantization import without_quantization_suffix
from hubtool.routes.adapter.saved.run import Run
from hubtool.routes.adapter.trainers import mlx_lm
from hubtool.routes.adapter.trainers.table import first_answer
from hubtool.routes.base import Request, given_base, is_hub_id


def adapter_folders(tree: Tree) -> list[str]:
    if tree.chosen and tree.chosen not in (CONFIG_NAME, *ADAPTER_FILES) and not _is_of_another_trainer(tree):
        return []
    folders = {
        posixpath.dirname(name) for name in tree.names if posixpath.basename(name) in (CONFIG_NAME, *ADAPTER_FILES)
    }
    return sorted(folders, key=natural_order)


def _is_of_another_trainer(tree: Tree) -> bool:
    """Whether the file that the user named is an adapter in mlx-lm's or torchtune's own format."""
    is_of_torchtune = tree.chosen == torchtune.OWN_ADAPTER and torchtune.own_adapter(tree)
    return bool(is_of_torchtune or mlx_lm.WEIGHTS.fullmatch(str(tree.chosen)))


def open_run(tree: Tree, ignore: Sequence[str] = ()) -> Run:
    return Run(tree, read_json(fetch_one(tree, CONFIG_NAME)) if CONFIG_NAME in tree.names else {}, ignore)


def adapter_weights(tree: Tree) -> str:
    """Returns the name of the weights file. Raises unless the adapter is at the top of the tree."""
    folders = adapter_folders(tree)
    if "" not in folders:
        inside = [f"{tree.label.rstrip('/')}/{folder}" for folder in reversed(folders)]
        inside.sort(key=lambda folder: posixpath.basename(folder) in ("ref", "reference"))  # which is never trained
        best = next((folder for folder in inside if folder.endswith("best")), next(iter(inside), None))
        problem = f"{tree.label} is not an adapter itself"
        if best:
            raise InputError(f"{problem}, but holds {first_few(folders, 8)}. Pick one, such as: {best}")
        raise InputError(f"{problem}: it has no {CONFIG_NAME}.")
    run = open_run(tree)
    own_file = first_answer(run, lambda trainer: trainer.weights_file(run))
    choices = [own_file] if own_file else sorted(ADAPTER_FILES, key=lambda name: name != tree.chosen)
    weights = next((name for name in choices if name in tree.names), None)
    if weights is None and (inner := [name for name in tree.names if posixpath.basename(name) in ADAPTER_FILES]):
        last = posixpath.dirname(max(inner, key=natural_order))
        raise InputError(
            f"{tree.label} has an adapter's config, but the adapter is only in {last}. Pass "
            f"{tree.label.rstrip('/')}/{last}"
        )
    if weights is None or CONFIG_NAME not in tree.names:
        lacking = choices[0] if weights is None else CONFIG_NAME
        raise InputError(f"{tree.label} lacks {lacking}. Copy the whole folder that training saved.")
    return weights


def locate_base(request: Request, config: AdapterConfig, adapter: Tree) -> tuple[Source, Path | None]:
    """Returns the base as a source, and any local copy to read instead."""
    stated, named = request.recipe.base, config.base_model_name_or_path or ""
    if given := given_base(request, {named: config.revision}):
        return given
    # Only an adapter on this machine may point at this machine's files. peft reads a relative path from the
    # working folder; people who move both folders together mean it from the adapter's.
    if named and isinstance(adapter, LocalTree):
        paths = (start / Path(named).expanduser() for start in (Path.cwd(), adapter.root))
        found = {path.resolve() for path in paths if _is_a_base(path, adapter)}
        if len(found) > 1:
            raise InputError(f"The base {named} could be {' or '.join(sorted(map(str, found)))}. Pick one with --base.")
        if found:
            return stated, found.pop()
    if is_hub_id(named) and not stated.files:
        return Source(hub=named, revision=config.revision), None
    what = f"names the base {named}, which is not on this machine" if named else "names no base model"
    raise InputError(f"The adapter's config {what}. Pass the base with --base: a folder, or a Hub id.")


def _is_a_base(folder: Path, adapter: LocalTree) -> bool:
    is_another_adapter = (folder / CONFIG_NAME).is_file() and folder.resolve() != adapter.root.resolve()
    return is_another_adapter or (folder / "config.json").is_file()


def short_name(source: Source, copy: Path | None) -> str:
    if source.hub:
        return source.hub.rpartition("/")[2]
    return _name_in((copy or source.path or Path("model")).resolve().as_posix())


def _name_in(place: str) -> str:
    path = PureWindowsPath(place)  # which takes both kinds of slash, as an adapter may come from either system
    in_hub_cache = re.search(r"models--(?:.*--)?(.+)/snapshots/", path.as_posix())
    return in_hub_cache[1] if in_hub_cache else path.name


def warn_of_another_base(request: Request, config: AdapterConfig, given_name: str) -> None:
    """Warns if `--base` has another name than the adapter's base. Verification passes any base of the right shapes."""
    named = config.base_model_name_or_path
    if not (request.base and named) or request.recipe.base.files:
        return
    if len({without_quantization_suffix(name).lower() for name in (_name_in(named), given_name)}) > 1:
        log.warning(
            f"The adapter was trained on {named}, and --base gives {request.base}. Check that they are the same "
            "model: verification cannot tell a wrong base that has the right shapes."
        )
