"""The names of a classifier's classes."""

from hubtool.recipes.schema import Recipe
from hubtool.routes.image.catalog import imagenet_labels
from hubtool.routes.image.source import ImageSource
from hubtool.routes.saved_labels import agreed_labels
from hubtool.runtime.errors import InputError
from hubtool.runtime.progress import log
from hubtool.runtime.workers import TORCH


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
