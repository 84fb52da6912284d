"""A checkpoint as a model of torchvision."""

from dataclasses import asdict, replace
from typing import Any

from hubtool.common.errors import InputError
from hubtool.common.workers import TORCH
from hubtool.recipes.schema import Recipe, Source
from hubtool.release.manifest import LoaderRecord
from hubtool.routes.image.catalog import Architecture, release_config, weights_url
from hubtool.routes.image.model import ImageModel, fits_one_file, labels_for, named_or_numbered, original_of
from hubtool.routes.image.reference import TorchvisionReference
from hubtool.routes.image.source import ImageSource, fit, overrides_in
from hubtool.runtimes.image_models import preprocessing_in
from hubtool.runtimes.timm import TimmInTransformers, TimmRuntime
from hubtool.runtimes.torchvision import TorchvisionRuntime

_OFFICIAL = "https://download.pytorch.org/"


def script_preprocessing(source: ImageSource) -> dict[str, Any]:
    """Returns the preprocessing that torchvision's reference training script validated with, or {}."""
    arguments = source.script_arguments
    sizes = {step: arguments.get(f"val_{step}_size") for step in ("resize", "crop")}
    is_usable = all(isinstance(size, int) and size > 0 for size in sizes.values())
    if not is_usable or arguments.get("interpolation") not in ("bilinear", "bicubic", "nearest"):
        return {}
    return sizes | {"interpolation": arguments["interpolation"]}


def in_torchvision(recipe: Recipe, source: ImageSource, architecture: Architecture, origin: Source) -> ImageModel:
    arch, arguments = architecture.name, architecture.arguments
    if recipe.weights and origin.url and origin.url.startswith(_OFFICIAL):
        official = TORCH.call(weights_url, arch, recipe.weights)
        if origin.url != official:
            raise InputError(
                f"The source is {origin.url}, which is not {arch}'s {recipe.weights}. "
                f"Add --set source.url={official}, or correct `weights`."
            )
    if recipe.transform_input is not None:
        if "transform_input" not in arguments:
            raise InputError(f"transform_input applies to googlenet and inception_v3, and not to {arch}. Remove it.")
        arguments["transform_input"] = recipe.transform_input
    overrides = script_preprocessing(source) | overrides_in(recipe)
    steps = replace(preprocessing_in(source.config) or architecture.preprocessing, **overrides)
    if steps.resize < steps.crop:
        raise InputError(f"A crop of {steps.crop} does not fit in a resize of {steps.resize}. Set both.")
    assumed = {key: value for key, value in asdict(steps).items() if key not in overrides}
    if "transform_input" in arguments and recipe.transform_input is None:
        assumed["transform_input"] = arguments["transform_input"]

    fitted, classes = fit(source, architecture.shapes), arguments["num_classes"]
    labels = labels_for(recipe, source, classes)
    if architecture.timm_layers is None:
        library, record = "torchvision", LoaderRecord(library="torchvision", name=arch)
    else:
        library = "timm" if fits_one_file(recipe, fitted) else "transformers"
        record = LoaderRecord(library="transformers", name="AutoModelForImageClassification")
    original = original_of(source, fitted, labels)
    return ImageModel(
        family="torchvision",
        arch=arch,
        fitted=fitted,
        labels=labels,
        config=release_config(architecture, steps, named_or_numbered(labels, classes)),
        assumed={} if source.config or recipe.weights else assumed,
        library_name=library,
        card_values=asdict(steps) | {"arguments": arguments, "versioned": arch.startswith("mnasnet")},
        loader_record=record,
        reference=TorchvisionReference(
            original, arch, arguments, recipe.weights, source.config.get("pretrained_cfg"), overrides
        ),
        runtimes=(
            TorchvisionRuntime(arch, arguments, architecture.shapes),
            TimmRuntime(is_optional=True),
            TimmInTransformers(),
        ),
    )
