"""Opens the files of an adapter and of its base."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hubtool.checkpoints.accounting import advice_to_ignore
from hubtool.checkpoints.recording import notes_in
from hubtool.checkpoints.weights import read_tensor_file
from hubtool.common.errors import InputError
from hubtool.common.files import read_json
from hubtool.models.settings import trained_config
from hubtool.recipes.schema import Recipe
from hubtool.recipes.sources import FetchedSource
from hubtool.routes.adapter.quantized_base import TrainedBase, stored_base
from hubtool.routes.adapter.saved.config import AdapterConfig
from hubtool.routes.adapter.saved.keys import AdapterTensors, sort_tensors
from hubtool.routes.adapter.stored_formats import BITSANDBYTES, format_of
from hubtool.tensors.dtypes import FLOAT32, DType
from hubtool.tensors.lazy import Tensors, main_dtype


@dataclass(frozen=True, kw_only=True)
class Sources:
    label: str
    config: AdapterConfig
    own_files: dict[str, Path]
    raw_adapter: Tensors
    """The adapter's tensors, by the names in its file."""
    adapter: AdapterTensors
    side_weights: dict[str, Tensors]
    """The tensors of each other weights file that training saved."""
    base_id: str | None
    base_files: dict[str, Path]
    base_config: dict[str, Any]
    trained_config: dict[str, Any]
    trained_base: TrainedBase
    base_dtypes: dict[str, DType]
    """The type in which the release stores each of the base's tensors, by default."""

    @property
    def base(self) -> Tensors:
        return self.trained_base.tensors

    @property
    def usual_dtype(self) -> DType:
        """The type in which the release stores most of the base's values, by default."""
        return main_dtype({name: replace(tensor, dtype=self.base_dtypes[name]) for name, tensor in self.base.items()})

    @property
    def base_folder(self) -> Path:
        return self.base_files["config.json"].parent


@dataclass(frozen=True, kw_only=True)
class BaseFiles:
    """The model that an adapter is merged into."""

    tensors: Tensors
    files: dict[str, Path]
    hub_id: str | None
    dtypes: dict[str, DType] | None = None
    """The types to store its tensors in, if they are not the tensors' own."""


def open_sources(
    recipe: Recipe, config: AdapterConfig, own: FetchedSource, base: BaseFiles, *, weights: str, side_weights: list[str]
) -> Sources:
    tensors = read_tensor_file(own.paths[weights])
    if not tensors:
        raise InputError(
            f"{own.paths[weights]} is empty, as happens when a sharded (ZeRO-3 or FSDP) model is saved without "
            "gathering it. Save the adapter again, or use another checkpoint."
        )
    sources = sources_of(recipe, config, base, label=str(own.paths[weights]), adapter=tensors, own_files=own.paths)
    return replace(sources, side_weights={name: _read_side_weights(name, own.paths[name]) for name in side_weights})


def sources_of(
    recipe: Recipe, config: AdapterConfig, base: BaseFiles, *, label: str, adapter: Tensors, own_files: dict[str, Path]
) -> Sources:
    """Returns the sources of a merge of `adapter` into `base`."""
    base_config, stored = read_json(base.files["config.json"]), base.tensors
    settings = base_config.pop("quantization_config", None) or {}
    base_config.pop("_pre_quantization_dtype", None)
    # What is not a scale or a part of a quantized weight shows the type that the model is loaded as.
    usual = main_dtype({name: t for name, t in stored.items() if name.endswith((".weight", ".bias"))})
    notes = notes_in(own_files)
    is_in_float32 = "float32" in (recipe.dtype, notes and notes.compute_dtype)
    base_label = base.hub_id or str(base.files["config.json"].parent)
    trained_base = stored_base(stored, settings, FLOAT32 if is_in_float32 else usual, base_label)
    dtypes = {name: tensor.dtype for name, tensor in trained_base.tensors.items()}
    if trained_base.kind == "int8" or format_of(settings) is not BITSANDBYTES:  # only 4 bits record a type
        dtypes |= dict.fromkeys(trained_base.quantized & dtypes.keys(), usual)
    return Sources(
        label=label,
        config=config,
        own_files=own_files,
        raw_adapter=adapter,
        adapter=sort_tensors(adapter, config.saves),
        side_weights={},
        base_id=base.hub_id,
        base_files=base.files,
        base_config=base_config,
        trained_config=trained_config(base_config, own_files, recipe),
        trained_base=trained_base,
        base_dtypes=base.dtypes or dtypes,
    )


def _read_side_weights(name: str, path: Path) -> Tensors:
    try:
        tensors = read_tensor_file(path)
    except InputError as error:
        raise InputError(f"{error} If the model does not need it, pass {advice_to_ignore([name])}") from None
    return {key: replace(tensor, sources=frozenset({f"{name}: {key}"})) for key, tensor in tensors.items()}
