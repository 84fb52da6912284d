"""What torchvision and timm each contribute to the plan of an image model."""

from dataclasses import dataclass
from typing import Any

from hubtool.gate.base import Loader, Truth
from hubtool.recipes.schema import Recipe
from hubtool.release.manifest import LoaderRecord
from hubtool.routes.image.source import Fitted, ImageSource
from hubtool.routes.image.truth import Original
from hubtool.tensors.dtypes import named


@dataclass(frozen=True, kw_only=True)
class ImageModel:
    family: str
    arch: str
    fitted: Fitted
    labels: list[str] | None
    config: dict[str, Any]
    assumed: dict[str, Any]
    """Settings that neither the source nor the recipe stated."""
    library_name: str
    card_values: dict[str, Any]
    loader_record: LoaderRecord
    truth: Truth
    loaders: tuple[Loader, ...]


def original_of(source: ImageSource, fitted: Fitted, labels: list[str] | None) -> Original:
    checkpoint = source.unwrapped.checkpoint
    return Original(checkpoint.tensors, checkpoint.second_readings, fitted.tensors, labels)


def named_or_numbered(labels: list[str] | None, classes: int) -> list[str]:
    return labels or [f"LABEL_{index}" for index in range(classes)]


def fits_one_file(recipe: Recipe, fitted: Fitted) -> bool:
    """Whether the weights fit in one shard, which timm requires."""
    tensors = fitted.tensors.values()
    if recipe.dtype is None:
        return sum(tensor.nbytes for tensor in tensors) <= recipe.max_shard_size
    return sum(tensor.size for tensor in tensors) * named(recipe.dtype).itemsize <= recipe.max_shard_size
