"""The torchvision route: one file of weights, with timm's config where it comes with one."""

from hubtool.checkpoints.tree import Tree, fetch_one
from hubtool.checkpoints.weights import TENSOR_SUFFIXES
from hubtool.recipes.schema import Recipe, Source
from hubtool.recipes.sources import Opened
from hubtool.release.verification import Level
from hubtool.routes.base import Plan, Request, Route
from hubtool.routes.image.catalog import weights_url
from hubtool.routes.image.plan import plan_classifier
from hubtool.runtime import extras
from hubtool.runtime.errors import InputError, first_few
from hubtool.runtime.files import read_json
from hubtool.runtime.workers import TORCH

_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")


class TorchvisionRoute(Route):
    families = ("torchvision",)
    description = "a torchvision classifier (a .pth or .safetensors file, or a timm repo)"
    extra = "vision"
    recipe_keys = frozenset(
        {"arch", "weights", "labels", "resize", "crop", "interpolation", "mean", "std", "transform_input"}
    )

    def __init__(self, request: Request, source: Opened) -> None:
        self._recipe, tree = request.recipe, source.tree
        found = _weight_files(tree)
        if len(found) != 1:
            raise InputError(
                f"{tree.label} holds {first_few(found) or 'no weights'}. Pass the path of one file of weights."
            )
        # Under one name, so that a renamed copy of the file gives the same release.
        names = {"weights": found[0]}
        if found[0] in _USUAL_NAMES and "pretrained_cfg" in _config_of(tree):
            names["config.json"] = "config.json"
        elif not request.recipe.arch:
            raise InputError(
                f"{tree.label} does not say which architecture it is. Give `arch` in the recipe, or as in "
                "--set arch=resnet18."
            )
        self.taken = {"source": source.take(names)}

    @staticmethod
    def recognises(tree: Tree) -> bool:
        found = _weight_files(tree)
        return bool(found) and not (found[0] in _USUAL_NAMES and "model_type" in _config_of(tree))

    @staticmethod
    def require_extras(level: Level) -> None:
        extras.require("vision", ("torch", "torchvision", "timm", "transformers"), "Converting a torchvision model")

    @staticmethod
    def implied_source(recipe: Recipe) -> Source | None:
        return (
            Source(url=TORCH.call(weights_url, recipe.arch, recipe.weights)) if recipe.arch and recipe.weights else None
        )

    def plan(self) -> Plan:
        taken = self.taken["source"]
        return plan_classifier(self._recipe, taken.paths["weights"], taken.paths.get("config.json"), taken.origin)


def _weight_files(tree: Tree) -> list[str]:
    names = [tree.chosen] if tree.chosen else [name for name in tree.names if "/" not in name]
    return [name for name in _USUAL_NAMES if name in names][:1] or [
        name for name in names if name.endswith(TENSOR_SUFFIXES)
    ]


def _config_of(tree: Tree) -> dict[str, object]:
    return read_json(fetch_one(tree, "config.json")) if "config.json" in tree.names else {}
