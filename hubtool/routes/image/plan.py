"""Plans a converted image model, in the library that its checkpoint belongs to."""

from hubtool.cards.carried import license_and_citations
from hubtool.cards.facts import CardFacts, Prose
from hubtool.common.errors import InputError
from hubtool.common.files import json_bytes
from hubtool.common.privacy import without_private_values
from hubtool.common.progress import log
from hubtool.common.workers import TORCH
from hubtool.recipes.schema import Recipe, Source
from hubtool.recipes.sources import FetchedSource
from hubtool.release.checks import Assumption
from hubtool.routes.base import RECORD_OUTPUTS, ConvertedModel
from hubtool.routes.finite import refusing_nan
from hubtool.routes.image.catalog import describe_architecture, libraries_with
from hubtool.routes.image.in_timm import in_timm
from hubtool.routes.image.in_torchvision import in_torchvision, script_preprocessing
from hubtool.routes.image.model import ImageModel
from hubtool.routes.image.source import ImageSource, fit, misfit
from hubtool.runtimes.image_models import preprocessing_in


def plan_image_model(recipe: Recipe, source: ImageSource, taken: FetchedSource) -> ConvertedModel:
    origin = taken.origin
    image_model = _model_in_its_library(recipe, source, origin)
    tensors, classes = image_model.fitted.tensors, image_model.config["num_classes"]
    if image_model.assumed:
        log.warning(
            f"Assuming {', '.join(f'{k}={value}' for k, value in image_model.assumed.items())}. --set overrides each."
        )
    if head := image_model.fitted.moved_head:
        log.warning(
            f"The head is {head}. Assuming that it differs from {image_model.arch}'s own only by a dropout layer."
        )
    license, citations = license_and_citations(taken.paths)
    metadata = license | {
        "library_name": image_model.library_name,
        "pipeline_tag": "image-classification" if classes else "image-feature-extraction",
        "base_model": origin.hub,
    }
    values = image_model.card_values | {
        "arch": image_model.arch,
        "num_classes": classes,
        "assumed": list(image_model.assumed),
        "named_labels": image_model.labels is not None,
        "is_averaged": source.unwrapped.is_averaged,
        "moved_head": head,
    }
    title = f"{image_model.arch} image {'classifier' if classes else 'encoder'}"
    return ConvertedModel(
        family=image_model.family,
        tensors={name: refusing_nan(tensor, name) for name, tensor in tensors.items()},
        dtypes={name: tensor.dtype for name, tensor in tensors.items()},
        files={"config.json": json_bytes(without_private_values(image_model.config))},
        source_tensors=source.unwrapped.checkpoint.tensors,
        skipped=source.naming.skipped,
        card=CardFacts(
            f"{image_model.family}.md.jinja", title, metadata, values, Prose() if recipe.card.citation else citations
        ),
        loader_record=image_model.loader_record,
        reference=image_model.reference,
        runtimes=image_model.runtimes,
        inferred={"arch": image_model.arch, "assumed": list(image_model.assumed)},
        assumptions=(
            Assumption(f"the head differs from {image_model.arch}'s own only by a dropout layer", RECORD_OUTPUTS),
        )
        if head
        else (),
        caveats=(_assumed_steps(image_model),) if image_model.assumed else (),
    )


def _model_in_its_library(recipe: Recipe, source: ImageSource, origin: Source) -> ImageModel:
    """Picks the library. torchvision is preferred, since timm and transformers may then load the release too."""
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


def _assumed_steps(image_model: ImageModel) -> Assumption:
    steps = ", ".join(image_model.assumed)
    return Assumption(f"training used the architecture's usual {steps}", "State each with --set.")
