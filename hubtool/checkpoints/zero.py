"""Reads DeepSpeed's ZeRO checkpoints, stages 1 to 3, from the float32 partitions that each rank saved."""

import math
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hubtool.checkpoints.checkpoint import Checkpoint, SecondReading
from hubtool.checkpoints.pickle_reader import unpickle
from hubtool.checkpoints.pieces import Concatenated, FlatSlice, slices_between
from hubtool.checkpoints.state_dicts import tensors_at
from hubtool.checkpoints.torch_pickle import through_torch
from hubtool.checkpoints.tree import Tree, fetch_one
from hubtool.checkpoints.weights import MODEL_FILES, read_weights, weight_names
from hubtool.common.errors import InputError, first_few
from hubtool.common.files import read_text
from hubtool.common.text import natural_order
from hubtool.tensors.lazy import LazyTensor, Shape, as_source_tensors

_RANK_FILE = re.compile(r"((bf16_)?zero_pp_rank_(?P<rank>\d+)_?)?mp_rank_00_(?P<part>model|optim)_states\.pt")
_SPLIT_OTHERWISE = re.compile(r".*mp_rank_(?!00)\d+_.*\.pt|layer_\d+.*\.pt|expp_rank_.*\.pt")
_COPY_AGAIN = "Copy the step's folder from every node of the run into one."
_PARTITIONS = "Each rank's partition of the weights equals what `torch.load` reads from its file."
_NO_COPY = " The checkpoint has no whole copy by the same names, so the way that they were joined could not be checked."
_COPY = "The weights, joined from the ranks' float32 partitions, round to the checkpoint's own copy of the model."


def locate(tree: Tree) -> list[str]:
    """Returns the ranks' files, then those of any whole copy that Trainer saved beside them."""
    folder = None if tree.chosen else _step_folder(tree)
    if folder is None:
        return []
    inside = {posixpath.basename(name): name for name in tree.names if posixpath.dirname(name) == folder}
    ranks = sorted((name for base, name in inside.items() if _RANK_FILE.fullmatch(base)), key=natural_order)
    is_split = any(_SPLIT_OTHERWISE.fullmatch(base) for base in inside)
    has_copy = any(name in tree.names for name in MODEL_FILES)
    if has_copy and (is_split or not any(name.endswith("optim_states.pt") for name in ranks)):
        return []
    if is_split:
        raise InputError(
            f"{tree.label} is split by tensor, pipeline or expert parallelism, and hubtool joins only ZeRO's "
            "partitions. Save the whole model from the training script, and pass that."
        )
    return ranks + (weight_names(tree) if has_copy else [])


def _step_folder(tree: Tree) -> str | None:
    folders = {posixpath.dirname(name) for name in tree.names if _RANK_FILE.fullmatch(posixpath.basename(name))}
    folders = {folder for folder in folders if "/" not in folder}
    if not folders or "" in folders:
        return "" if folders else None
    latest = read_text(fetch_one(tree, "latest")).strip() if "latest" in tree.names else None
    if latest is None and len(folders) == 1:
        return folders.pop()
    if latest not in folders:
        raise InputError(
            f"{tree.label} holds {first_few(sorted(folders, key=natural_order))}, and no file `latest` that names "
            "one. Pass the folder of the step that you want."
        )
    return latest


def read(paths: Mapping[str, Path]) -> Checkpoint:
    files: dict[str, dict[int, Path]] = {"model": {}, "optim": {}}
    copy_files = []
    for name, path in paths.items():
        if match := _RANK_FILE.fullmatch(posixpath.basename(name)):
            files[match["part"]][int(match["rank"] or 0)] = path
        else:
            copy_files.append(path)
    folder = next(iter(paths.values())).parent
    contents = {path: _content(path) for by_rank in files.values() for path in by_rank.values()}
    try:
        _require_every_rank(files, contents, folder, copy_files)
        tensors = _join(files, contents)
        second = _join(files, {path: through_torch(path, content) for path, content in contents.items()})
        copy = _whole_copy(contents[files["model"][0]], copy_files, tensors) if files["optim"] else {}
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(
            f"The files in {folder} are not of one ZeRO checkpoint ({type(error).__name__}: {error}). {_COPY_AGAIN}"
        ) from None
    second_readings = [SecondReading(_PARTITIONS + ("" if copy or not files["optim"] else _NO_COPY), second)]
    if copy:
        second_readings.append(SecondReading(_COPY, copy, is_rounded=True))
    return Checkpoint(
        format="zero", tensors=tensors, second_readings=second_readings, has_master_weights=bool(files["optim"])
    )


def _content(path: Path) -> Any:
    saved = unpickle(path)
    if saved.foreign:
        raise InputError(
            f"{path} refers to {first_few(saved.foreign)}, and loading that runs code. If you trust it, join the "
            "weights with DeepSpeed's zero_to_fp32.py, and pass what that writes."
        )
    return saved.content


def _require_every_rank(
    files: dict[str, dict[int, Path]], contents: dict[Path, Any], folder: Path, copy_files: list[Path]
) -> None:
    models, optimizers = files["model"], files["optim"]
    if not optimizers:
        first = min(models.values())
        if first.name.startswith("mp_rank") and not contents[first].get("param_shapes"):
            return  # DeepSpeed without ZeRO: the one file has the weights
        instead = f" To publish the 16-bit copy, pass {first}." if first.name.startswith("mp_rank") else ""
        raise InputError(f"{folder} lacks the *_optim_states.pt files, with the weights. {_COPY_AGAIN}{instead}")
    example = next(iter(optimizers.values()))
    state = contents[example]["optimizer_state_dict"]
    count = state["partition_count"]
    ranks = range(max(count) if isinstance(count, list) else count)
    wanted = [re.sub(r"(?<=pp_rank_)\d+", str(rank), example.name) for rank in ranks if rank not in optimizers]
    if "fp32_flat_groups" in state:
        wanted += [f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in ranks if rank not in models]
    elif not models:
        wanted.append("mp_rank_00_model_states.pt")
    if wanted:
        instead = f" To publish the copy that was saved beside it, pass {copy_files[0]}." if copy_files else ""
        raise InputError(
            f"{folder} lacks {first_few(wanted)}, from a run on {len(ranks)} ranks. {_COPY_AGAIN}{instead}"
        )
    if len(optimizers) != len(ranks) or len({contents[path].get("global_steps") for path in models.values()}) > 1:
        raise ValueError("they come from different steps or runs")


def _join(files: dict[str, dict[int, Path]], contents: dict[Path, Any]) -> dict[str, LazyTensor]:
    models = [contents[path] for path in files["model"].values()]
    first, states = models[0], [contents[path]["optimizer_state_dict"] for path in files["optim"].values()]
    tensors = tensors_at(first, ("module",))  # buffers and, below stage 3, a copy of everything
    if not states:
        return tensors
    is_stage_3 = "fp32_flat_groups" in states[0]
    joined = dict(_stage_3(models, states) if is_stage_3 else _stages_1_and_2(first, states))
    for alias, name in dict(first.get("shared_params") or {}).items():
        if name in joined:
            joined[alias] = joined[name]
    rest = [name for name in tensors if name not in joined]
    if is_stage_3 and (empty := [name for name in rest if name not in first["buffer_names"]]):
        raise ValueError(f"no rank has {first_few(empty)}")
    if not is_stage_3:  # older versions list no shared weights, but their copies share a place in the file
        places = {(tensors[name].origin, tensors[name].shape): name for name in joined if name in tensors}
        for alias in rest:
            if original := places.get((tensors[alias].origin, tensors[alias].shape)):
                joined[alias] = joined[original]
    return as_source_tensors(tensors | joined)


def _stages_1_and_2(model: Any, states: list[Any]) -> Iterator[tuple[str, LazyTensor]]:
    """Yields the parameters. Each group of them was concatenated, then split into one partition for each rank."""
    for group, shapes in enumerate(model["param_shapes"]):
        partitions = [_whole_slice(state["single_partition_of_fp32_groups"][group]) for state in states]
        paddings = states[0].get("param_alignment_paddings")
        position = 0
        for index, (name, shape) in enumerate(shapes.items()):
            slices = slices_between(partitions, position, position + math.prod(shape))
            yield name, _tensor_from_slices(name, slices, shape)
            position += math.prod(shape) + (paddings[group][index] if paddings else 0)
        alignment = 2 * len(states)
        if math.ceil(position / alignment) != math.ceil(sum(part.stop for part in partitions) / alignment):
            raise ValueError(f"the partitions of group {group} are not as long as its parameters")


def _stage_3(models: list[Any], states: list[Any]) -> Iterator[tuple[str, LazyTensor]]:
    """Yields the parameters. Each was split into one share for each rank, and each rank concatenated its shares."""
    by_rank = [[_whole_slice(flat) for flat in state["fp32_flat_groups"]] for state in states]
    position = 0
    for shapes in models[0]["param_shapes"]:
        for name, shape in shapes.items():
            share = math.ceil(math.prod(shape) / len(states))
            shares = [piece for flats in by_rank for piece in slices_between(flats, position, position + share)]
            yield name, _tensor_from_slices(name, shares, shape)
            position += share
    if any(sum(flat.stop for flat in flats) != position for flats in by_rank):
        raise ValueError("the partitions are not as long as the parameters")
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        fragments = [_whole_slice(model["frozen_param_fragments"][name]) for model in models]
        yield name, _tensor_from_slices(name, fragments, shape)


def _whole_slice(flat: LazyTensor) -> FlatSlice:
    [length] = flat.shape
    return FlatSlice(flat, 0, length)


def _tensor_from_slices(name: str, slices: list[FlatSlice], shape: Shape) -> LazyTensor:
    if not slices or sum(piece.stop - piece.start for piece in slices) < math.prod(shape):
        raise ValueError(f"the partitions end before {name} does")
    return LazyTensor(tuple(shape), slices[0].flat.dtype, Concatenated(tuple(slices), math.prod(shape[1:])))


def _whole_copy(model: Any, copy_files: list[Path], tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Returns the checkpoint's own copy of the whole model, or {} if it has none under the same names.

    Stages 1 and 2 keep one. At stage 3 Trainer may have gathered one, in which some tensors have other names.
    """
    for copy in (tensors_at(model, ("module",)), read_weights(copy_files) if copy_files else {}):
        shared = {name: tensor for name, tensor in copy.items() if name in tensors}
        if shared and all(tensor.shape == tensors[name].shape for name, tensor in shared.items()):
            covered = {tensors[name].origin for name in shared}
            if all(tensor.origin in covered for tensor in tensors.values()):
                return shared
    return {}
