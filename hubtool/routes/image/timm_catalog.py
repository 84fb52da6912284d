"""In a worker: builds a timm model as its source did, and describes it for a release's config."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError
from hubtool.common.frameworks import timm
from hubtool.routes.image.catalog import classes_in, crop_share
from hubtool.runtimes.image_models import shapes_of
from hubtool.tensors.lazy import Shape


@dataclass(frozen=True)
class TimmRecipe:
    name: str
    """An architecture, perhaps with the tag of a weight set."""
    folder: Path | None = None
    """The folder of the source's own config, which timm then reads itself."""
    arguments: dict[str, Any] = field(default_factory=dict)
    data_arguments: dict[str, Any] = field(default_factory=dict)
    """The preprocessing, as timm's scripts take it."""
    resize: int | None = None

    def build(self) -> Any:
        return timm.create_model(f"local-dir:{self.folder}" if self.folder else self.name, **self.arguments)

    def data_config(self, model: Any) -> dict[str, Any]:
        steps: dict[str, Any] = timm.data.resolve_data_config(self.data_arguments, model=model)
        channels, crop, _ = steps["input_size"]
        if self.resize and self.resize < crop:
            raise InputError(f"A crop of {crop} does not fit in a resize of {self.resize}. Set both.")
        if len(steps["mean"]) != channels:
            raise InputError(f"The model takes {channels} channels, and the checkpoint has no mean and std for them.")
        return steps | ({"crop_pct": crop_share(crop, self.resize)} if self.resize else {})


@dataclass(frozen=True)
class TimmModel:
    recipe: TimmRecipe
    """The recipe, with the arguments that the weights and the preprocessing imply."""
    shapes: dict[str, Shape]
    classes: int
    config: dict[str, Any]


def describe_timm(recipe: TimmRecipe, stored: dict[str, Shape], stated: dict[str, Any]) -> TimmModel:
    """Builds the model, and returns its shapes and release config. `stated` is the source's config, if any."""
    arch, model = recipe.name.partition(".")[0], recipe.build()
    usual = model.pretrained_cfg
    _, *size = timm.data.resolve_data_config(recipe.data_arguments, model=model)["input_size"]
    head = usual["classifier"] if isinstance(usual["classifier"], str) else (usual["classifier"] or [""])[0]
    implied: dict[str, Any] = {}
    if head and (classes := classes_in(stored, head)) != model.num_classes:
        implied["num_classes"] = classes
    if usual.get("fixed_input_size") and size != list(usual["input_size"][1:]):
        implied["img_size"] = size
    # Older versions of timm record a changed pooling, and no version reads that record back.
    pooling = getattr(model, "global_pool", None)
    if isinstance(pooling, str) and stated.get("global_pool", pooling) != pooling:
        implied["global_pool"] = stated["global_pool"]
    if implied:
        recipe = replace(recipe, arguments=recipe.arguments | implied)
        model = recipe.build()

    steps = recipe.data_config(model)
    arguments = (stated.get("model_args") or {}) | recipe.arguments
    arguments.pop("num_classes", None)  # transformers passes that itself, and builds from these arguments alone
    registered = timm.models.get_pretrained_cfg(arch)
    if usual.get("fixed_input_size") and (not registered or size != list(registered.input_size[1:])):
        arguments.setdefault("img_size", size)
    if steps["input_size"][0] != 3:
        arguments["in_chans"] = steps["input_size"][0]
    # The weight set's tag and licence are left out, since even random weights inherit them.
    kept = ["first_conv", "classifier", "fixed_input_size"]
    if recipe.folder and not (recipe.data_arguments or recipe.resize):
        kept += ["test_input_size", "test_crop_pct"]
    settings = steps | {key: usual[key] for key in kept if usual.get(key) is not None}
    config = {"architecture": arch, "num_classes": model.num_classes, "pretrained_cfg": settings}
    if arguments:
        config["model_args"] = arguments
    return TimmModel(recipe, shapes_of(model), model.num_classes, config)
