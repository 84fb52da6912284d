"""What the runtimes of image models share: the release's config, and a run on seeded pictures."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hubtool.common.errors import CheckFailed, first_few
from hubtool.common.files import read_json
from hubtool.common.frameworks import torch
from hubtool.tensors.lazy import Array, Shape
from hubtool.verification.base import Artifact, Run
from hubtool.verification.torch_run import rounding_results, sampling_blocks

BATCH_COUNTER = "num_batches_tracked"  # older files lack it, and torch starts it at zero


@dataclass(frozen=True)
class Preprocessing:
    """A resize of the shorter side, and a square crop from the middle of an RGB picture."""

    resize: int
    crop: int
    interpolation: str
    mean: list[float]
    std: list[float]


def config_of(artifact: Artifact) -> dict[str, Any]:
    path = artifact.folder / "config.json"
    return read_json(path) if path.exists() else {}


def preprocessing_in(config: Mapping[str, Any]) -> Preprocessing | None:
    """Returns the config's preprocessing, or None if it has none or only timm can express it."""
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


def require_shapes(artifact: Artifact, shapes: Mapping[str, Shape], model: str) -> None:
    stored = artifact.tensors
    names = [name for name in sorted({*shapes, *stored}) if not name.endswith(BATCH_COUNTER)]
    if wrong := [name for name in names if name not in stored or stored[name].shape != shapes.get(name)]:
        raise CheckFailed(f"For {model}, {first_few(wrong)} is missing, is extra or has the wrong shape.")


def shapes_of(model: Any) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def with_weights(model: Any, state: dict[str, Any]) -> Any:
    """Loads `state` into the model and returns the model. Only the batch counters may be missing."""
    whole = model.state_dict()  # keeps the layers' versions, which MNASNet asks for
    for name in [name for name in whole if not name.endswith(BATCH_COUNTER)]:
        del whole[name]
    whole.update(state)
    model.load_state_dict(whole)
    return model


def pixels_through(prepare: Callable[[Any], Any], channels: int = 3) -> Any:
    """Returns a wide and a tall picture after `prepare`. Noise over colour patches shows any change of resizing."""
    from PIL import Image

    generator, pictures = np.random.default_rng(4), []
    for rows, columns in ((15, 21), (23, 17)):
        patches = generator.integers(0, 192, (rows, columns, channels)).repeat(25, axis=0).repeat(25, axis=1)
        values = (patches + generator.integers(0, 64, patches.shape)).astype(np.uint8)
        is_photo = channels in (1, 3)
        pictures.append(Image.fromarray(values.squeeze()) if is_photo else torch.tensor(values).permute(2, 0, 1) / 255)
    return torch.stack([prepare(picture) for picture in pictures])


def run_on(model: Any, pixels: Any) -> Run:
    outputs = {"pixels": pixels.numpy()}

    def keep_features(module: Any, inputs: Any) -> None:
        outputs["features"] = inputs[0].flatten(1).numpy().copy()

    # The last of these to run is the classifier. Its input is compared too, since a new one may be all zeros.
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    if layers:
        layers[-1].register_forward_pre_hook(keep_features)
    with sampling_blocks(getattr(model, "timm_model", model)) as blocks:
        result = model.eval()(pixels)
    return Run(outputs=outputs | {"logits": getattr(result, "logits", result).numpy()}, blocks=blocks)


def replay_on(model: Any, inputs: Mapping[str, Array], dtype: str) -> dict[str, Array]:
    """Returns the logits for recorded pictures, whatever the name of their argument."""
    pictures = [torch.tensor(values) for values in inputs.values()]
    with torch.no_grad():
        return {"logits": rounding_results(model.eval(), dtype)(*pictures).numpy()}
