"""Reads the `config.json` of an image model's release, which is its processor's config too."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hubtool.gate.pieces import Candidate
from hubtool.runtime.errors import CheckFailed, first_few
from hubtool.runtime.files import read_json
from hubtool.tensors.lazy import Shape

BATCH_COUNTER = "num_batches_tracked"  # older files lack it, and torch starts it at zero


@dataclass(frozen=True)
class Preprocessing:
    """A resize of the shorter side, and a square crop from the middle of an RGB picture."""

    resize: int
    crop: int
    interpolation: str
    mean: list[float]
    std: list[float]


def config_of(candidate: Candidate) -> dict[str, Any]:
    path = candidate.folder / "config.json"
    return read_json(path) if path.exists() else {}


def preprocessing_in(config: Mapping[str, Any]) -> Preprocessing | None:
    """None if the config has none, or one that only timm can express."""
    try:
        if "preprocessing" in config:
            return Preprocessing(**config["preprocessing"])
        stated = config["pretrained_cfg"]
        channels, height, width = stated["input_size"]
        if (channels, width, stated.get("crop_mode", "center")) != (3, height, "center"):
            return None
        mean, std = ([float(value) for value in stated[key]] for key in ("mean", "std"))
        return Preprocessing(math.floor(height / stated["crop_pct"]), height, stated["interpolation"], mean, std)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None


def require_shapes(candidate: Candidate, shapes: Mapping[str, Shape], model: str) -> None:
    stored = candidate.tensors
    names = [name for name in sorted({*shapes, *stored}) if not name.endswith(BATCH_COUNTER)]
    if wrong := [name for name in names if name not in stored or stored[name].shape != shapes.get(name)]:
        raise CheckFailed(f"For {model}, {first_few(wrong)} is missing, extra or misshapen.")


def shapes_of(model: Any) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def with_weights(model: Any, state: dict[str, Any]) -> Any:
    """Loads strictly, but for the batch counters."""
    whole = model.state_dict()  # keeps the layers' versions, which MNASNet asks for
    for name in [name for name in whole if not name.endswith(BATCH_COUNTER)]:
        del whole[name]
    whole.update(state)
    model.load_state_dict(whole)
    return model
