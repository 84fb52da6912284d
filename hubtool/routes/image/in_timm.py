"""A checkpoint as a model of timm."""

import json
from typing import Any

from hubtool.checkpoints.stand_ins import fields_of
from hubtool.common.errors import InputError, first_few
from hubtool.common.workers import TORCH, FrameworkError
from hubtool.recipes.schema import Recipe
from hubtool.release.manifest import LoaderRecord
from hubtool.routes.image.model import ImageModel, fits_one_file, labels_for, named_or_numbered, original_of
from hubtool.routes.image.reference import TimmReference
from hubtool.routes.image.source import ImageSource, fit, misfit, overrides_in
from hubtool.routes.image.timm_catalog import TimmRecipe, describe_timm
from hubtool.runtimes.timm import TimmInTransformers, TimmRuntime
from hubtool.verification.base import Runtime

# The training script's arguments that change what the model computes once it is trained, and timm's names for them.
_MODEL_ARGUMENTS = {"num_classes": "num_classes", "gp": "global_pool", "in_chans": "in_chans", "bn_eps": "bn_eps"}
_DATA_ARGUMENTS = ("in_chans", "input_size", "img_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")
# Arguments that make timm open files, or return something other than the model.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir", "features_only", "device")


def in_timm(recipe: Recipe, source: ImageSource, arch: str, otherwise: InputError | None = None) -> ImageModel:
    """Returns the checkpoint as a timm model. `otherwise` is the error to raise if the weights do not fit."""
    if foreign := [key for key in ("weights", "transform_input") if getattr(recipe, key) is not None]:
        raise InputError(f"{first_few(foreign)} applies to torchvision's models, and this is timm's. Remove it.")
    try:
        model = TORCH.call(describe_timm, _timm_recipe(recipe, source, arch), source.shapes, source.config)
    except FrameworkError as error:
        raise InputError(f"timm cannot build {arch} as {source.path} describes it: {error}. Upgrade timm.") from None
    fitted = fit(source, model.shapes)
    if fitted.problems:
        raise otherwise or misfit(source, fitted, f"timm's {arch}")
    if not fits_one_file(recipe, fitted):
        raise InputError("timm cannot load shards. Raise --max-shard-size, so that the model fits in one file.")
    labels = labels_for(recipe, source, model.classes)
    config = dict(model.config)
    if model.classes:
        config["label_names"] = named_or_numbered(labels, model.classes)
    if "label_descriptions" in source.config and not recipe.labels:
        config["label_descriptions"] = source.config["label_descriptions"]
    steps = config["pretrained_cfg"]
    defaults = {"crop": steps["input_size"][1], "resize": int(steps["input_size"][1] / steps["crop_pct"])}
    defaults |= {key: steps[key] for key in ("interpolation", "mean", "std")}
    is_described = bool(source.config) or source.is_from_timms_script
    runtimes: list[Runtime] = [TimmRuntime()]
    if model.classes and steps["input_size"][0] == 3:
        runtimes.append(TimmInTransformers())
    return ImageModel(
        family="timm",
        arch=config["architecture"],
        fitted=fitted,
        labels=labels,
        config=config,
        assumed={} if is_described else {k: value for k, value in defaults.items() if k not in overrides_in(recipe)},
        library_name="timm",
        card_values={"steps": steps},
        loader_record=LoaderRecord(library="timm", name=config["architecture"]),
        reference=TimmReference(original_of(source, fitted, labels), model.recipe),
        runtimes=tuple(runtimes),
    )


def _timm_recipe(recipe: Recipe, source: ImageSource, arch: str) -> TimmRecipe:
    script = source.script_arguments if source.is_from_timms_script else {}
    arguments = {name: script[key] for key, name in _MODEL_ARGUMENTS.items() if script.get(key) is not None}
    data = {key: script[key] for key in _DATA_ARGUMENTS if script.get(key)}
    _require_plain(source, arguments | data | fields_of(script.get("model_kwargs")))
    _require_plain(source, fields_of(source.config.get("model_args")))
    if "in_chans" not in arguments and data.get("input_size", [3])[0] != 3:
        arguments["in_chans"] = data["input_size"][0]
    overrides = overrides_in(recipe)
    if crop := overrides.pop("crop", None):
        data["input_size"] = [arguments.get("in_chans", 3), crop, crop]
    resize = overrides.pop("resize", None)
    folder = source.config_file.parent if source.config_file else None
    return TimmRecipe(arch, folder, arguments | fields_of(script.get("model_kwargs")), data | overrides, resize)


def _require_plain(source: ImageSource, arguments: dict[str, Any]) -> None:
    for key, value in arguments.items():
        try:
            json.dumps(value)
        except (TypeError, ValueError):
            is_plain = False
        else:
            is_plain = not str(key).startswith(_LOADING_ARGUMENTS)
        if not is_plain:
            raise InputError(
                f"{source.path} builds its model with `{key}`, which a release's config cannot hold. "
                "Load the model in timm, and pass what `timm.models.save_for_hf` writes."
            )
