"""What torchvision and timm each contribute to the plan of an image model."""

from dataclasses import dataclass
from typing import Any

from hubtool.gate.pieces import Loader, Truth
from hubtool.recipes.schema import Recipe
from hubtool.release.manifest import LoaderRecord
from hubtool.routes.image.source import Fitted, ImageSource
from hubtool.routes.image.truth import Original


@dataclass(frozen=True, kw_only=True)
class Placed:
    family: str
    arch: str
    fitted: Fitted
    labels: list[str] | None
    config: dict[str, Any]
    assumed: dict[str, Any]
    """Settings that nothing stated."""
    library_name: str
    card_values: dict[str, Any]
    loader_record: LoaderRecord
    truth: Truth
    loaders: tuple[Loader, ...]


def original_of(source: ImageSource, fitted: Fitted, labels: list[str] | None) -> Original:
    checkpoint = source.unwrapped.checkpoint
    return Original(checkpoint.tensors, checkpoint.witnesses, fitted.tensors, labels)


def named_or_numbered(labels: list[str] | None, classes: int) -> list[str]:
    return labels or [f"LABEL_{index}" for index in range(classes)]


def fits_one_file(recipe: Recipe, fitted: Fitted) -> bool:
    """timm cannot load shards."""
    item_size = {None: 0, "float32": 4}.get(recipe.dtype, 2)
    return sum(tensor.size * item_size or tensor.nbytes for tensor in fitted.tensors.values()) <= recipe.max_shard_size
