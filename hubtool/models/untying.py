"""Untying a head from the embedding. Some classes, such as T5, scale their logits only while the two are tied."""

import copy
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.models.inputs import inputs_for
from hubtool.models.meta_model import MetaModel
from hubtool.models.running import as_state, lazily_or_whole, load, run_model
from hubtool.models.stock import StockClass, read_config
from hubtool.tensors.dtypes import FLOAT32
from hubtool.tensors.lazy import Array, LazyTensor, Rows


def untied(config: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    config["tie_word_embeddings"] = False
    if isinstance(config.get("text_config"), dict):
        config["text_config"]["tie_word_embeddings"] = False
    if "scale_decoder_outputs" in config:
        config["scale_decoder_outputs"] = False
    return config


@dataclass(frozen=True)
class _Ramp(Rows):
    """Rows that are all alike, so that they cost nothing to make."""

    width: int

    def read(self, start: int, stop: int) -> Array:
        return np.tile(np.linspace(0.5, 1.5, self.width, dtype=FLOAT32) / self.width, (stop - start, 1))


def tied_head_scale(folder: Path, stock: StockClass, config: dict[str, Any]) -> float | None:
    """In a worker: returns the ratio of tied to untied logits on made-up weights, or None if it is no known scale."""
    as_tied, as_untied = (read_config(folder, stock, values) for values in (config, untied(config)))
    meta_model = MetaModel(as_untied, stock)
    tensors = {
        name: LazyTensor(shape, FLOAT32, _Ramp(math.prod(shape[1:]))) for name, shape in meta_model.shapes.items()
    }
    tensors = {name: tensors[name] for name, _ in meta_model.model.named_parameters(remove_duplicate=False)}

    def logits(built_from: Any) -> Array:
        def run(whole: bool) -> Array:
            model = load(stock, built_from, as_state(tensors, whole=whole))[0]
            return next(iter(run_model(model, inputs_for(model, ())).outputs.values()))

        return lazily_or_whole(tensors, run)

    with_tie, without = logits(as_tied), logits(as_untied)
    # The measured ratio has this machine's rounding in it, so the factor is the exact one that it comes to.
    scales = (1.0, 1 / math.sqrt(meta_model.shapes[meta_model.head() or ""][-1]))
    return next((scale for scale in scales if np.allclose(with_tie, scale * without, rtol=1e-3, atol=0)), None)
