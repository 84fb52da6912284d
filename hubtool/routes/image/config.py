"""The `config.json` of a classifier, which is its processor's config too."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hubtool.routes.image.catalog import Architecture, Preprocessing
from hubtool.runtime.errors import InputError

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
            "crop_pct": _crop_pct(steps),
            "crop_mode": "center",
            "mean": steps.mean,
            "std": steps.std,
            **architecture.timm_layers,
        },
    }


def _crop_pct(steps: Preprocessing) -> float:
    """The shortest decimal from which timm, rounding down, gets the resize back."""
    candidates = (math.floor(steps.crop / steps.resize * 10**digits) / 10**digits for digits in range(1, 12))
    return float(next(share for share in candidates if share and math.floor(steps.crop / share) == steps.resize))


def architecture_in(config: dict[str, Any]) -> str | None:
    name = config.get("architecture") or config.get(_NOT_FOR_TIMM)
    return str(name) if name else None


def preprocessing_in(config: dict[str, Any], path: Path) -> Preprocessing:
    try:
        if "preprocessing" in config:
            return Preprocessing(**config["preprocessing"])
        stated = config["pretrained_cfg"]
        channels, height, width = stated["input_size"]
        if (channels, width, stated.get("crop_mode", "center")) != (3, height, "center"):
            raise InputError(
                f"{path} asks for more than a square crop from the middle of an RGB picture. hubtool cannot."
            )
        mean, std = ([float(value) for value in stated[key]] for key in ("mean", "std"))
        return Preprocessing(math.floor(height / stated["crop_pct"]), height, stated["interpolation"], mean, std)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"{path} does not describe its preprocessing as timm does ({error!r}). Fetch it again."
        ) from None
