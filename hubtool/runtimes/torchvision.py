"""A release as the card's torchvision snippet loads it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hubtool.common.frameworks import torch, torchvision
from hubtool.models.behaviour import LABELS, PREPROCESSING
from hubtool.models.running import as_state
from hubtool.runtimes.image_models import (
    Preprocessing,
    config_of,
    pixels_through,
    preprocessing_in,
    replay_on,
    require_shapes,
    run_on,
    with_weights,
)
from hubtool.tensors.lazy import Array, Shape
from hubtool.verification.base import Artifact, Run, Runtime, Samples


@dataclass(frozen=True)
class TorchvisionRuntime(Runtime):
    arch: str
    arguments: dict[str, Any]
    shapes: dict[str, Shape]

    @property
    def library(self) -> str:
        return "torchvision"

    def check_names(self, artifact: Artifact) -> None:
        require_shapes(artifact, self.shapes, f"torchvision's {self.arch}")

    def run(self, artifact: Artifact, samples: Samples) -> Run:
        config = config_of(artifact)
        steps = preprocessing_in(config)
        pixels = pixels_through(transforms_for(steps)) if steps else torch.tensor(samples.inputs["pixels"])
        run = run_on(self.load(artifact), pixels)
        return replace(run, facts={PREPROCESSING: True if steps else None, LABELS: config.get("label_names")})

    def replay(self, artifact: Artifact, inputs: Mapping[str, Array], dtype: str = "float32") -> dict[str, Array]:
        return replay_on(self.load(artifact), inputs, dtype)

    def load(self, artifact: Artifact) -> Any:
        model = torchvision.models.get_model(self.arch, **self.arguments)
        return with_weights(model, as_state(artifact.tensors, whole=True))


def transforms_for(steps: Preprocessing) -> Any:
    transforms = torchvision.transforms
    return transforms.Compose(
        [
            transforms.Resize(steps.resize, transforms.InterpolationMode(steps.interpolation)),
            transforms.CenterCrop(steps.crop),
            transforms.ToTensor(),
            transforms.Normalize(steps.mean, steps.std),
        ]
    )
