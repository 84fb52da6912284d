"""In a worker: describes a torchvision architecture, checks whether timm has it, and makes the release's config."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from hubtool.common.errors import InputError, did_you_mean
from hubtool.common.frameworks import timm, torch, torchvision
from hubtool.runtimes.image_models import Preprocessing, shapes_of
from hubtool.tensors.lazy import Shape

# Architectures whose builders add an input transform with pretrained weights, and can leave out the auxiliary heads.
_INCEPTION_LIKE = {"googlenet": "aux1.", "inception_v3": "AuxLogits."}
# timm's loaders would take an `architecture` whose tensors differ from torchvision's, and make up the weights.
_NOT_FOR_TIMM = "torchvision_architecture"


@dataclass(frozen=True)
class Architecture:
    name: str
    arguments: dict[str, Any]
    shapes: dict[str, Shape]
    preprocessing: Preprocessing
    """The preprocessing of the stated weight set, or else of the first."""
    timm_layers: dict[str, str] | None
    """The names of the first convolution and the classifier, if timm has a model of the same name and tensors."""


def libraries_with(arch: str) -> list[str]:
    known = {"torchvision": torchvision.models.list_models(module=torchvision.models), "timm": timm.list_models()}
    if found := [library for library, names in known.items() if arch.partition(".")[0] in names]:
        return found
    hint = did_you_mean(arch, [*known["torchvision"], *known["timm"]])
    raise InputError(f"Neither torchvision nor timm has a model '{arch}'.{hint} Pass --set arch=NAME.")


def weight_set(arch: str, weights: str | None) -> Any:
    known = torchvision.models.list_models(module=torchvision.models)
    if arch not in known:
        raise InputError(f"torchvision has no classifier '{arch}'.{did_you_mean(arch, known)} Pass --set arch=NAME.")
    sets = torchvision.models.get_model_weights(arch).__members__
    if weights is not None and weights not in sets:
        raise InputError(f"{arch} has no weights '{weights}'. Choose from {', '.join(sets)}.")
    return sets[weights or next(iter(sets))]


def weights_url(arch: str, weights: str) -> str:
    return str(weight_set(arch, weights).url)


def imagenet_labels() -> list[str]:
    return list(weight_set("resnet18", None).meta["categories"])


def build(arch: str, arguments: dict[str, Any]) -> Any:
    """Builds the model, on the meta device if its builder allows that."""
    with torch.device("cpu" if arch.startswith("regnet") else "meta"):
        return torchvision.models.get_model(arch, **arguments).eval()


def describe_architecture(arch: str, weights: str | None, crop: int | None, stored: dict[str, Shape]) -> Architecture:
    steps = weight_set(arch, weights).transforms()
    preprocessing = Preprocessing(
        steps.resize_size[0], steps.crop_size[0], steps.interpolation.value, list(steps.mean), list(steps.std)
    )
    arguments: dict[str, Any] = {}
    if arch in _INCEPTION_LIKE:
        has_auxiliary = any(name.startswith(_INCEPTION_LIKE[arch]) for name in stored)
        arguments = {"aux_logits": has_auxiliary, "transform_input": True, "init_weights": False}
    if arch.startswith("vit_") and (size := crop or preprocessing.crop) != 224:
        arguments["image_size"] = size
    last_bias = [name for name in shapes_of(build(arch, arguments)) if name.endswith(("weight", "bias"))][-1]
    arguments["num_classes"] = classes_in(stored, last_bias.rpartition(".")[0]) or 1000
    shapes = shapes_of(build(arch, arguments))
    return Architecture(arch, arguments, shapes, preprocessing, _timm_layers(arch, arguments, shapes))


def classes_in(stored: dict[str, Shape], head: str) -> int:
    """Returns the rows of the head, which a dropout before it may have renamed, or 0 if there is no head."""
    places = (f"{place}.weight" for place in (head, f"{head}.1", head.removesuffix(".1")))
    return next((stored[name][0] for name in places if stored.get(name)), 0)


def _timm_layers(arch: str, arguments: dict[str, Any], shapes: dict[str, Shape]) -> dict[str, str] | None:
    if len(arguments) > 1 or not timm.is_model(arch):
        return None
    with torch.device("meta"):
        model = timm.create_model(arch, num_classes=arguments["num_classes"])
    layers = {key: model.pretrained_cfg[key] for key in ("first_conv", "classifier")}
    return layers if shapes_of(model) == shapes else None


def release_config(architecture: Architecture, steps: Preprocessing, labels: list[str]) -> dict[str, Any]:
    config: dict[str, Any] = {"num_classes": len(labels), "label_names": labels}
    if architecture.timm_layers is None:
        return config | {
            _NOT_FOR_TIMM: architecture.name,
            "arguments": architecture.arguments,
            "preprocessing": asdict(steps),
        }
    return config | {
        "architecture": architecture.name,
        "pretrained_cfg": {
            "input_size": [3, steps.crop, steps.crop],
            "interpolation": steps.interpolation,
            "crop_pct": crop_share(steps.crop, steps.resize),
            "crop_mode": "center",
            "mean": steps.mean,
            "std": steps.std,
            **architecture.timm_layers,
        },
    }


def crop_share(crop: int, resize: int) -> float:
    """Returns the shortest `crop_pct` from which timm, rounding down, gets the resize back."""
    candidates = (math.floor(crop / resize * 10**digits) / 10**digits for digits in range(1, 12))
    return float(next(share for share in candidates if share and math.floor(crop / share) == resize))


def architecture_in(config: dict[str, Any]) -> str | None:
    name = config.get("architecture") or config.get(_NOT_FOR_TIMM)
    return str(name) if name else None
