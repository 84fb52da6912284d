"""The reference model of an image model: the source's weights in its own library, behind its own preprocessing."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from hubtool.checkpoints.checkpoint import SecondReading
from hubtool.checkpoints.cross_check import cross_check
from hubtool.common.frameworks import timm, torchvision
from hubtool.models.behaviour import LABELS, PREPROCESSING
from hubtool.models.running import as_state
from hubtool.routes.image.catalog import weight_set
from hubtool.routes.image.source import STEPS
from hubtool.routes.image.timm_catalog import TimmRecipe
from hubtool.runtimes.image_models import Preprocessing, pixels_through, run_on, with_weights
from hubtool.runtimes.torchvision import transforms_for
from hubtool.tensors.lazy import Tensors
from hubtool.verification.base import Expected, Reference, Samples
from hubtool.verification.verifier import BYTES_PER_PARAMETER_HELD


@dataclass(frozen=True)
class Original:
    saved: Tensors
    second_readings: list[SecondReading]
    tensors: Tensors
    """The saved tensors, under the architecture's names."""
    labels: list[str] | None


@dataclass(frozen=True)
class _ImageReference(Reference):
    original: Original

    @abstractmethod
    def model_and_pixels(self) -> tuple[Any, Any]: ...

    @property
    def title(self) -> str:
        return "the source's weights and own preprocessing"

    def memory(self) -> int:
        return 2 * BYTES_PER_PARAMETER_HELD * sum(tensor.size for tensor in self.original.tensors.values())

    def run(self) -> Expected:
        original = self.original
        claims = cross_check(original.saved, original.second_readings)
        model, pixels = self.model_and_pixels()
        run = run_on(with_weights(model, as_state(original.tensors, whole=True)), pixels)
        facts = {PREPROCESSING: True} | ({LABELS: original.labels} if original.labels else {})
        return Expected(Samples({"pixels": pixels.numpy()}), replace(run, facts=facts), checks=claims)


@dataclass(frozen=True)
class TorchvisionReference(_ImageReference):
    arch: str
    arguments: dict[str, Any]
    weight_set: str | None
    timm_preprocessing: dict[str, Any] | None
    overrides: dict[str, Any]

    def model_and_pixels(self) -> tuple[Any, Any]:
        return torchvision.models.get_model(self.arch, **self.arguments), pixels_through(self._own_preprocessing())

    def _own_preprocessing(self) -> Any:
        """Returns the weight set's transforms, or timm's from the source's config, with the overrides applied."""
        if self.timm_preprocessing:
            own = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=self.timm_preprocessing))
            resize, crop, _, scale = own.transforms
            usual = (resize.size, crop.size[0], resize.interpolation.value, scale.mean.tolist(), scale.std.tolist())
        else:
            own = weight_set(self.arch, self.weight_set).transforms()
            usual = (own.resize_size[0], own.crop_size[0], own.interpolation.value, own.mean, own.std)
        if not self.overrides:
            return own
        return transforms_for(Preprocessing(**dict(zip(STEPS, usual, strict=True)) | self.overrides))


@dataclass(frozen=True)
class TimmReference(_ImageReference):
    recipe: TimmRecipe

    def model_and_pixels(self) -> tuple[Any, Any]:
        model = self.recipe.build()
        steps = self.recipe.data_config(model)
        return model, pixels_through(timm.data.create_transform(**steps), steps["input_size"][0])
