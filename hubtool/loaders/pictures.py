"""In a worker: runs an image model on seeded pictures, through its own preprocessing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hubtool.gate.pieces import Run
from hubtool.gate.torch_run import sampling_blocks
from hubtool.runtime.frameworks import torch


def pixels_through(prepare: Callable[[Any], Any], channels: int = 3) -> Any:
    """One wide and one tall picture: patches of colour under fine grain, so that any change of resizing shows."""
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
    for layer in layers[-1:]:
        layer.register_forward_pre_hook(keep_features)
    with sampling_blocks(getattr(model, "timm_model", model)) as blocks:
        result = model.eval()(pixels)
    return Run(outputs=outputs | {"logits": getattr(result, "logits", result).numpy()}, blocks=blocks)
