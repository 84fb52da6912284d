"""The plan of an image model's release, in the library that its checkpoint belongs to."""

from hubtool.cards.facts import CardFacts
from hubtool.loaders.image_models import preprocessing_in
from hubtool.recipes.schema import Recipe, Source
from hubtool.routes.base import Plan
from hubtool.routes.finite import refusing_nan
from hubtool.routes.image.catalog import describe_architecture, libraries_with
from hubtool.routes.image.in_timm import in_timm
from hubtool.routes.image.in_torchvision import in_torchvision, script_preprocessing
from hubtool.routes.image.model import ImageModel
from hubtool.routes.image.source import ImageSource, fit, misfit
from hubtool.runtime.errors import InputError
from hubtool.runtime.files import json_bytes
from hubtool.runtime.progress import log
from hubtool.runtime.workers import TORCH


def plan_image_model(recipe: Recipe, source: ImageSource, origin: Source) -> Plan:
    placed = _place(recipe, source, origin)
    tensors, classes = placed.fitted.tensors, placed.config["num_classes"]
    if placed.assumed:
        log.warning(
            f"Assuming {', '.join(f'{k}={value}' for k, value in placed.assumed.items())}. --set overrides each."
        )
    if head := placed.fitted.moved_head:
        log.warning(f"The head is {head}. Assuming that it differs from {placed.arch}'s own by a dropout alone.")
    metadata = {
        "library_name": placed.library_name,
        "pipeline_tag": "image-classification" if classes else "image-feature-extraction",
        "base_model": origin.hub,
    }
    values = placed.card_values | {
        "arch": placed.arch,
        "num_classes": classes,
        "assumed": list(placed.assumed),
        "named_labels": placed.labels is not None,
        "is_averaged": source.unwrapped.is_averaged,
        "moved_head": head,
    }
    title = f"{placed.arch} image {'classifier' if classes else 'encoder'}"
    return Plan(
        family=placed.family,
        tensors={name: refusing_nan(tensor, name) for name, tensor in tensors.items()},
        dtypes={name: tensor.dtype for name, tensor in tensors.items()},
        files={"config.json": json_bytes(placed.config)},
        source_tensors=source.unwrapped.checkpoint.tensors,
        skipped=source.naming.skipped,
        card=CardFacts(f"{placed.family}.md.jinja", title, metadata, values),
        loader_record=placed.loader_record,
        truth=placed.truth,
        loaders=placed.loaders,
        inferred={"arch": placed.arch, "assumed": list(placed.assumed)},
    )


def _place(recipe: Recipe, source: ImageSource, origin: Source) -> ImageModel:
    """In torchvision wherever it has the same model, since timm and transformers may then load the release too."""
    arch = recipe.arch or source.arch
    if not arch:
        raise InputError(
            f"{source.path} does not say which architecture it is. Give `arch` in the recipe, or as in "
            "--set arch=resnet18. For a transformers model, pass --set family=transformers and --base."
        )
    if source.config and source.arch != arch:
        raise InputError(f"{source.config_file} describes {source.arch}, and not {arch}. Correct or remove `arch`.")
    libraries = TORCH.call(libraries_with, arch)
    needs_timm = source.config.get("model_args") or (source.config and not preprocessing_in(source.config))
    if recipe.family != "torchvision" and "timm" in libraries:
        if recipe.family == "timm" or source.is_from_timms_script or needs_timm or "." in arch:
            libraries = ["timm"]
    elif recipe.family == "timm" or needs_timm:
        raise InputError(f"{source.path} is not {recipe.family or 'torchvision'}'s {arch}. Check `family` and `arch`.")
    else:
        libraries = ["torchvision"]
    if "torchvision" not in libraries:
        return in_timm(recipe, source, arch)
    crop = recipe.crop or script_preprocessing(source).get("crop")
    architecture = TORCH.call(describe_architecture, arch, recipe.weights, crop, source.shapes)
    fitted = fit(source, architecture.shapes)
    if source.config and architecture.timm_layers is None and "timm" in libraries:
        return in_timm(recipe, source, arch)
    if not fitted.problems:
        return in_torchvision(recipe, source, architecture, origin)
    if "timm" in libraries and architecture.timm_layers is None and not recipe.weights:
        return in_timm(recipe, source, arch, otherwise=misfit(source, fitted, f"torchvision's {arch}, nor timm's"))
    raise misfit(source, fitted, f"torchvision's {arch}")
