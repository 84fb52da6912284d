"""Opens the files of an adapter and of its base."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.checkpoints.accounting import advice_to_ignore
from hubtool.checkpoints.weights import read_tensor_file
from hubtool.models.settings import trained_config
from hubtool.recipes.lockfile import Role
from hubtool.recipes.schema import Recipe
from hubtool.recipes.sources import FetchedSource
from hubtool.routes.adapter.quantized_base import TrainedBase, stored_base
from hubtool.routes.adapter.saved.config import AdapterConfig
from hubtool.routes.adapter.saved.keys import AdapterTensors, sort_tensors
from hubtool.runtime.errors import InputError
from hubtool.runtime.files import read_json
from hubtool.tensors.dtypes import DType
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


def open_sources(
    recipe: Recipe,
    config: AdapterConfig,
    taken: dict[Role, FetchedSource],
    *,
    weights: str,
    side_weights: list[str],
    base_weights: list[str],
) -> Sources:
    own, base = taken["source"], taken["base"]
    tensors = read_tensor_file(own.paths[weights])
    if not tensors:
        raise InputError(
            f"{own.paths[weights]} is empty, as happens when a sharded (ZeRO-3 or FSDP) model is saved without "
            "gathering it. Save the adapter again, or use another checkpoint."
        )
    sources = sources_of(
        recipe,
        config,
        label=str(own.paths[weights]),
        adapter=tensors,
        own_files=own.paths,
        stored=base.open_weights(base_weights).tensors,
        base_files=base.paths,
        base_id=base.origin.hub,
    )
    return replace(sources, side_weights={name: _read_side_weights(name, own.paths[name]) for name in side_weights})


def sources_of(
    recipe: Recipe,
    config: AdapterConfig,
    *,
    label: str,
    adapter: Tensors,
    own_files: dict[str, Path],
    stored: Tensors,
    base_files: dict[str, Path],
    base_id: str | None,
) -> Sources:
    """Returns the sources of a merge of `adapter` into the base's `stored` tensors."""
    trained_base = stored_base(stored, base_id or str(base_files["config.json"].parent))
    dtypes = {name: tensor.dtype for name, tensor in trained_base.tensors.items()}
    base_config = read_json(base_files["config.json"])
    if base_config.pop("quantization_config", None):
        base_config.pop("_pre_quantization_dtype", None)
        usual = main_dtype({name: tensor for name, tensor in trained_base.tensors.items() if tensor is stored[name]})
        dtypes |= {name: usual for name in dtypes if stored[name].dtype == np.int8}
    return Sources(
        label=label,
        config=config,
        own_files=own_files,
        raw_adapter=adapter,
        adapter=sort_tensors(adapter, config.saves),
        side_weights={},
        base_id=base_id,
        base_files=base_files,
        base_config=base_config,
        trained_config=trained_config(base_config, own_files, recipe),
        trained_base=trained_base,
        base_dtypes=dtypes,
    )


def _read_side_weights(name: str, path: Path) -> Tensors:
    try:
        tensors = read_tensor_file(path)
    except InputError as error:
        raise InputError(f"{error} If it is no part of the model, say so: {advice_to_ignore([name])}") from None
    return {key: replace(tensor, sources=frozenset({f"{name}: {key}"})) for key, tensor in tensors.items()}
