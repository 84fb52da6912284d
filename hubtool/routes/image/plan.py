"""The plan of a classifier's release."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.checkpoints.weights import read_tensor_file
from hubtool.recipes.schema import Recipe, Source
from hubtool.release.card import CardFacts
from hubtool.release.manifest import LoaderRecord
from hubtool.routes.base import Plan
from hubtool.routes.image.catalog import Architecture, describe_architecture, weights_url
from hubtool.routes.image.config import architecture_in, preprocessing_in, release_config
from hubtool.routes.image.proof import ClassifierTruth, TimmLoader, TorchvisionLoader
from hubtool.routes.image.runs import Original
from hubtool.runtime.errors import InputError, first_few
from hubtool.runtime.files import json_bytes, read_json
from hubtool.runtime.progress import log
from hubtool.runtime.workers import TORCH
from hubtool.tensors.lazy import LazyTensor, from_array

_STEPS = ("resize", "crop", "interpolation", "mean", "std")
_OFFICIAL = "https://download.pytorch.org/"


def plan_classifier(recipe: Recipe, weights: Path, timm_file: Path | None, origin: Source) -> Plan:
    source = read_tensor_file(weights)
    timm_config = read_json(timm_file) if timm_file else {}
    arch = recipe.arch or architecture_in(timm_config) or ""
    if timm_file and (architecture_in(timm_config) != arch or timm_config.get("model_args")):
        raise InputError(f"{timm_file} describes another model than torchvision's {arch}. Correct or remove `arch`.")
    tensors = {_current_name(name): tensor for name, tensor in source.items()}
    while len({name.partition(".")[0] for name in tensors}) == 1 and all("." in name for name in tensors):
        # An attribute of a training wrapper, such as Lightning's `model.`: no classifier has a single child.
        tensors = {_current_name(name.partition(".")[2]): tensor for name, tensor in tensors.items()}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    architecture = TORCH.call(describe_architecture, arch, recipe.weights, recipe.crop, shapes)
    if recipe.weights and origin.url and origin.url.startswith(_OFFICIAL):
        official = TORCH.call(weights_url, arch, recipe.weights)
        if origin.url != official:
            raise InputError(
                f"The source is {origin.url}, which is not {arch}'s {recipe.weights}. "
                f"Add --set source.url={official}, or correct `weights`."
            )
    if recipe.transform_input is not None:
        if "transform_input" not in architecture.arguments:
            raise InputError(f"transform_input applies to googlenet and inception_v3, and not to {arch}. Remove it.")
        architecture.arguments["transform_input"] = recipe.transform_input
    for name in architecture.shapes:
        if name.endswith("num_batches_tracked"):  # older files lack this counter, and torch starts it at zero
            tensors.setdefault(name, from_array(np.array(0, np.int64)))
    _require_fit(tensors, architecture, weights)

    overrides = {key: value for key in _STEPS if (value := getattr(recipe, key)) is not None}
    steps = preprocessing_in(timm_config, timm_file) if timm_file else architecture.preprocessing
    steps = replace(steps, **overrides)
    if steps.resize < steps.crop:
        raise InputError(f"A crop of {steps.crop} does not fit in a resize of {steps.resize}. Set both.")
    settings = asdict(steps) | {key: value for key, value in architecture.arguments.items() if key == "transform_input"}
    assumed = [] if timm_file or recipe.weights else [key for key in settings if getattr(recipe, key) is None]
    if assumed:
        log.warning(f"Assuming {', '.join(f'{key}={settings[key]}' for key in assumed)}. --set overrides each.")
    classes = architecture.arguments["num_classes"]
    labels = _labels(recipe, timm_config, architecture)
    if labels is not None and len(labels) != classes:
        raise InputError(
            f"There are {len(labels)} labels, but {weights.name} has {classes} classes. Give one for each."
        )
    if labels is None:
        log.warning(f"The {classes} classes have no names. Give them with --set labels=labels.txt, one on each line.")
    config = release_config(architecture, steps, labels or [f"LABEL_{index}" for index in range(classes)])

    in_timm = architecture.timm_layers is not None
    item_size = {None: 0, "float32": 4}.get(recipe.dtype, 2)
    size = sum(tensor.size * item_size or tensor.nbytes for tensor in tensors.values())
    metadata = {
        "library_name": "torchvision" if not in_timm else "timm" if size <= recipe.max_shard_size else "transformers",
        "pipeline_tag": "image-classification",
        "base_model": origin.hub,
    }
    values = asdict(steps) | {
        "arch": arch,
        "arguments": architecture.arguments,
        "num_classes": classes,
        "assumed": assumed,
        "named_labels": labels is not None,
        "versioned": arch.startswith("mnasnet"),
    }
    original = Original(weights, arch, architecture.arguments, recipe.weights, timm_file, overrides)
    return Plan(
        family="torchvision",
        tensors=tensors,
        dtypes={name: tensor.dtype for name, tensor in tensors.items()},
        files={"config.json": json_bytes(config)},
        source_tensors=source,
        skipped={},
        card=CardFacts("torchvision.md.jinja", f"{arch} image classifier", metadata, values),
        loader_record=LoaderRecord(library="transformers", name="AutoModelForImageClassification")
        if in_timm
        else LoaderRecord(library="torchvision", name=arch),
        truth=ClassifierTruth(original, labels),
        loaders=(TorchvisionLoader(original, architecture.shapes), TimmLoader(), TimmLoader(through_transformers=True)),
        inferred={"arch": arch, "assumed": assumed},
    )


def _current_name(name: str) -> str:
    """Without the prefixes of DataParallel and torch.compile, and with DenseNet's old `norm.1` as `norm1`."""
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])", r"\1\2", re.sub(r"^(module\.|_orig_mod\.)+", "", name))


def _require_fit(tensors: dict[str, LazyTensor], architecture: Architecture, weights: Path) -> None:
    expected = architecture.shapes
    problems = {
        "lacks": [name for name in expected if name not in tensors],
        "also has": [name for name in tensors if name not in expected],
        "has another shape for": [
            name for name in expected if name in tensors and tensors[name].shape != expected[name]
        ],
    }
    if found := [f"{verb} {first_few(names, 3)}" for verb, names in problems.items() if names]:
        raise InputError(
            f"{weights} is not torchvision's {architecture.name}: it {'; and it '.join(found)}. "
            "Check --set arch. A model whose layers were changed, but for its number of classes, cannot be converted."
        )


def _labels(recipe: Recipe, timm_config: dict[str, Any], architecture: Architecture) -> list[str] | None:
    """A bare file with 1,000 classes need not be ImageNet's, so it gets no names."""
    if stated := recipe.labels or timm_config.get("label_names"):
        return [str(label) for label in stated]
    on_imagenet = recipe.weights or str(timm_config.get("pretrained_cfg", {}).get("tag")).endswith("in1k")
    return architecture.imagenet_labels if on_imagenet and architecture.arguments["num_classes"] == 1000 else None
