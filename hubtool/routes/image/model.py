"""What torchvision and timm each contribute to a converted image model."""

from dataclasses import dataclass
from typing import Any

from hubtool.common.errors import InputError
from hubtool.common.progress import log
from hubtool.common.workers import TORCH
from hubtool.recipes.schema import Recipe
from hubtool.release.manifest import LoaderRecord
from hubtool.routes.image.catalog import imagenet_labels
from hubtool.routes.image.reference import Original
from hubtool.routes.image.source import Fitted, ImageSource
from hubtool.routes.labels import agreed_labels
from hubtool.tensors.dtypes import named
from hubtool.verification.base import Reference, Runtime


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
    reference: Reference
    runtimes: tuple[Runtime, ...]


def original_of(source: ImageSource, fitted: Fitted, labels: list[str] | None) -> Original:
    checkpoint = source.unwrapped.checkpoint
    return Original(checkpoint.tensors, checkpoint.second_readings, fitted.tensors, labels)


def named_or_numbered(labels: list[str] | None, classes: int) -> list[str]:
    return labels or [f"LABEL_{index}" for index in range(classes)]


def fits_one_file(recipe: Recipe, fitted: Fitted) -> bool:
    """Whether the weights fit in one shard, which timm requires."""
    tensors = fitted.tensors.values()
    if recipe.dtype is None:
        return sum(tensor.nbytes for tensor in tensors) <= recipe.shard_size
    return sum(tensor.size for tensor in tensors) * named(recipe.dtype).itemsize <= recipe.shard_size


def labels_for(recipe: Recipe, source: ImageSource, classes: int) -> list[str] | None:
    labels = agreed_labels(recipe.labels, source.unwrapped.checkpoint, classes, source.config)
    # A bare file with 1,000 classes need not be ImageNet's, so it gets no names.
    on_imagenet = recipe.weights or str(source.config.get("pretrained_cfg", {}).get("tag")).endswith("in1k")
    if labels is None and on_imagenet and classes == 1000:
        return TORCH.call(imagenet_labels)
    if labels is None:
        if classes:
            log.warning(f"The {classes} classes have no names. Give them with --set labels=labels.txt, one on a line.")
        return None
    if len(labels) != classes:
        raise InputError(
            f"There are {len(labels)} labels, but {source.path.name} has {classes} classes. Give one for each."
        )
    return labels
