"""The image route: one file of weights, with timm's config where it comes with one."""

import re

from hubtool.checkpoints import readers
from hubtool.checkpoints.accounting import is_ignored, refuse_unaccounted, unaccounted
from hubtool.checkpoints.tree import Tree, config_in, fetch_one
from hubtool.checkpoints.weights import open_tensor_file
from hubtool.common import extras
from hubtool.common.errors import InputError
from hubtool.common.workers import TORCH
from hubtool.recipes.schema import Recipe, Source
from hubtool.recipes.sources import OpenedSource
from hubtool.release.checks import Level
from hubtool.release.manifest import CARD_NAME
from hubtool.routes.base import ConvertedModel, Request, Route
from hubtool.routes.image.catalog import weights_url
from hubtool.routes.image.plan import plan_image_model
from hubtool.routes.image.source import STEPS, open_source

_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")
_BEST_OF_A_RUN = "model_best.pth.tar"
# What transformers calls the first layers of its own models. torchvision and timm use none of these names.
_OF_TRANSFORMERS = re.compile(r"embeddings?\.|embedder\.|embed_(tokens|in)\.|\.convolution\.|(^|\.)(wte|shared)\.")


class ImageRoute(Route):
    families = ("image", "torchvision", "timm")
    description = "an image model of torchvision or timm (a .pth or .safetensors file, or a timm repo)"
    extra = "vision"
    recipe_keys = frozenset({"arch", "weights", "labels", "transform_input", "ema", *STEPS})

    def __init__(self, request: Request, source: OpenedSource) -> None:
        self._recipe, tree = request.recipe, source.tree
        weights = _weights_file(tree)
        if weights is None:
            raise InputError(f"{tree.label} holds no weights. Pass the path of one file of weights.")
        # Under one name, so that a renamed copy of the file gives the same release.
        names = {"weights": weights}
        if weights in _USUAL_NAMES and "pretrained_cfg" in config_in(tree):
            names["config.json"] = "config.json"
            is_wanted = CARD_NAME in source.source.files or not source.source.files  # pins before 0.4.0 lack it
            if is_wanted and CARD_NAME in tree.names and not is_ignored(CARD_NAME, request.recipe.ignore):
                names[CARD_NAME] = CARD_NAME
        if not tree.chosen and not source.source.files:  # pins name the very files that were once accepted
            others = [name for name in tree.names if name.endswith(".pth.tar") and weights == _BEST_OF_A_RUN]
            used = [weights, *_USUAL_NAMES, "config.json", *others]
            refuse_unaccounted(tree, unaccounted(tree, used, request.recipe.ignore))
        self.fetched = {"source": source.take(names)}

    @staticmethod
    def recognises(tree: Tree) -> bool:
        config = config_in(tree)
        if "model_type" in config and (not tree.chosen or tree.chosen in _USUAL_NAMES):
            return False
        weights = _weights_file(tree)
        if weights is None or (weights in _USUAL_NAMES and "pretrained_cfg" in config):
            return weights is not None
        tensors = open_tensor_file(fetch_one(tree, weights)).tensors
        has_convolutions = any(len(tensor.shape) == 4 for tensor in tensors.values())
        return has_convolutions and not any(map(_OF_TRANSFORMERS.search, tensors))

    @staticmethod
    def require_extras(level: Level) -> None:
        extras.require("vision", ("torch", "torchvision", "timm", "transformers"), "Converting an image model")

    @staticmethod
    def implied_source(recipe: Recipe) -> Source | None:
        if recipe.arch and recipe.weights:
            return Source(url=TORCH.call(weights_url, recipe.arch, recipe.weights))
        return None

    def plan(self) -> ConvertedModel:
        taken = self.fetched["source"]
        source = open_source(self._recipe, taken.paths["weights"], taken.paths.get("config.json"))
        return plan_image_model(self._recipe, source, taken)


def _weights_file(tree: Tree) -> str | None:
    usual = [] if tree.chosen else [name for name in (*_USUAL_NAMES, _BEST_OF_A_RUN) if name in tree.names]
    if usual:
        return usual[0]
    located = readers.locate(tree)
    return located.names[0] if located and located.reader is readers.LONE_FILE and "/" not in located.names[0] else None
