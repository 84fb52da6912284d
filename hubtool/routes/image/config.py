"""The `config.json` of a classifier with a torchvision architecture."""

import math
from dataclasses import asdict
from typing import Any

from hubtool.loaders.image_config import Preprocessing
from hubtool.routes.image.catalog import Architecture

# timm's loaders would take an `architecture` whose tensors differ from torchvision's, and make up the weights.
_NOT_FOR_TIMM = "torchvision_architecture"


def release_config(architecture: Architecture, steps: Preprocessing, labels: list[str]) -> dict[str, Any]:
    config: dict[str, Any] = {"num_classes": len(labels), "label_names": labels}
    if architecture.timm_layers is None:
        return config | {
            _NOT_FOR_TIMM: architecture.name,
            "arguments": architecture.arguments,
            "preprocessing": asdict(steps),
        }
    return config | {
        "architecture": architecture.name,
        "pretrained_cfg": {
            "input_size": [3, steps.crop, steps.crop],
            "interpolation": steps.interpolation,
            "crop_pct": crop_share(steps.crop, steps.resize),
            "crop_mode": "center",
            "mean": steps.mean,
            "std": steps.std,
            **architecture.timm_layers,
        },
    }


def crop_share(crop: int, resize: int) -> float:
    """The shortest decimal from which timm, rounding down, gets the resize back."""
    candidates = (math.floor(crop / resize * 10**digits) / 10**digits for digits in range(1, 12))
    return float(next(share for share in candidates if share and math.floor(crop / share) == resize))


def architecture_in(config: dict[str, Any]) -> str | None:
    name = config.get("architecture") or config.get(_NOT_FOR_TIMM)
    return str(name) if name else None
