"""The full-checkpoint route: takes a checkpoint's weights and small files, and only small files from its base."""

import posixpath
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hubtool.checkpoints import readers, torchtune
from hubtool.checkpoints.accounting import advice_to_ignore, is_ignored, refuse_unaccounted, unaccounted
from hubtool.checkpoints.checkpoint import Checkpoint
from hubtool.checkpoints.tree import LocalTree, Tree, config_in
from hubtool.checkpoints.weights import MODEL_FILES, TENSOR_SUFFIXES, open_weights, weight_names
from hubtool.common import extras
from hubtool.common.errors import InputError, first_few
from hubtool.common.text import natural_order
from hubtool.models import sentences, side_files
from hubtool.models.as_trained import StockReference
from hubtool.models.run_folder import with_run_files
from hubtool.models.settings import runs_own_code
from hubtool.recipes.sources import OpenedSource
from hubtool.release.checks import Level
from hubtool.routes.base import VERIFY_NONE_ADVICE, ConvertedModel, Request, Route, given_base
from hubtool.routes.full.plan import FRAMEWORKS, Sources, plan_full
from hubtool.verification.base import LoadModel, NoBaseModel

LONE = "weights"  # a lone file is pinned under one name, so that a renamed copy gives the same release
_DISTRIBUTED = (".distcp", "_model_states.pt", "_optim_states.pt")
# The same weights in another format or type, which transformers passes over too.
_OTHER_COPY = re.compile(
    r"((pytorch_)?model|consolidated)([.-](fp16|bf16|fp32|safetensors|of|\d+))*"
    r"\.(bin|safetensors)(\.index(\.\w+)?\.json)?"
)


class FullRoute(Route):
    families = ("transformers",)
    description = (
        "a whole transformers model (a folder or Hub id, or a Trainer, FSDP, DeepSpeed or Lightning checkpoint)"
    )
    extra = "transformers"
    recipe_keys = frozenset({"base", "labels", "config", "generation", "ema", "bert4torch"})

    def __init__(self, request: Request, source: OpenedSource) -> None:
        source = with_run_files(source, request.recipe.ignore)
        self._request, self._label, tree, ignore = request, source.tree.label, source.tree, request.recipe.ignore
        self._located = located = _locate(tree)
        _refuse_two_saves(tree, ignore)
        self._base = base = base_for_files(request)
        own_config, base_config = config_in(tree), config_in(base.tree) if base else {}
        # Beside a lone file, the config of some other model is not part of the source.
        is_foreign = bool(base) and own_config.get("model_type") != base_config.get("model_type")
        own = side_files.of_trainer(tree, base.tree if base else None)
        if tree.chosen and tree.chosen not in MODEL_FILES and (is_foreign or not own_config):
            own = []
        own = [name for name in own if not is_ignored(name, ignore)]
        config = own_config if "config.json" in own and "model_type" in own_config else base_config
        require_config(tree, config)
        if not tree.chosen or tree.chosen in MODEL_FILES:
            used = [*located.names, *own, *filter(_OTHER_COPY.fullmatch, tree.names)]
            used += torchtune.ADAPTERS if torchtune.own_adapter(tree) else ()  # the weights are their merge
            refuse_unaccounted(tree, unaccounted(tree, used, ignore))
        self.runs_source_code = runs_own_code(config, request.recipe, source.notes(), trusted=request.trust_remote_code)

        if located.reader is readers.LONE_FILE:
            self.fetched = {"source": source.take({LONE: located.names[0]} | {name: name for name in own})}
        else:
            streamable = located.names if located.reader is readers.MODEL_FOLDER else ()
            self.fetched = {"source": side_files.take(source, located.names, own, streamable)}
        if base:
            inherited = side_files.of_base(base.tree, with_modules=sentences.MODULES not in own)
            self.fetched["base"] = side_files.take(base, [], inherited)

    @staticmethod
    def recognises(tree: Tree) -> bool:
        if tree.chosen:
            return tree.chosen.endswith((*TENSOR_SUFFIXES, ".index.json"))
        return any(name.endswith((*TENSOR_SUFFIXES, *_DISTRIBUTED)) or name in MODEL_FILES for name in tree.names)

    @staticmethod
    def require_extras(level: Level) -> None:
        if level != "none":
            extras.require("transformers", FRAMEWORKS, "Verifying a transformers model", VERIFY_NONE_ADVICE)

    @staticmethod
    def release_name(request: Request, tree: Tree) -> tuple[str, bool] | None:
        """Names a step's folder after its run, as Trainer names the repo that it pushes to."""
        _locate(tree)
        folder = Path(tree.label).resolve()
        if isinstance(tree, LocalTree) and re.fullmatch(r"checkpoint-\d+|global_step\d+", folder.name):
            return (folder.parent.name, False) if folder.parent.name else None
        return None

    def plan(self) -> ConvertedModel:
        own, base = self.fetched["source"], self.fetched.get("base")
        weights = {LONE, *self._located.names}
        sources = Sources(
            label=self._label,
            checkpoint=self._read(),
            is_saved_by_transformers=self._located.reader is readers.MODEL_FOLDER,
            own_files={name: path for name, path in own.paths.items() if name not in weights},
            base_files=base.paths if base else {},
            base_id=base.origin.hub if base else None,
            trust_remote_code=self.runs_source_code,
        )
        converted = plan_full(self._request.recipe, sources)
        if sentences.MODULES in converted.files and self._request.level != "none":
            sentences.require_library()
        return replace(converted, base_loader=partial(self._base_loader, converted)) if base else converted

    def _base_loader(self, converted: ConvertedModel) -> LoadModel:
        """Fetches the base's weights. No byte of the release comes from them, so they are not pinned."""
        assert self._base and isinstance(converted.reference, StockReference)
        tree = self._base.tree
        if not any(name in tree.names for name in MODEL_FILES):
            raise NoBaseModel(f"{tree.label} has no weights")
        tensors = open_weights(list(tree.fetch(weight_names(tree)).values()), {}).tensors
        return replace(converted.reference.model, tensors=tensors).load_as_base

    def _read(self) -> Checkpoint:
        taken, reader, names = self.fetched["source"], self._located.reader, self._located.names
        if reader is readers.MODEL_FOLDER:
            return taken.open_weights(names)
        return reader.read({name: taken.paths[name] for name in ([LONE] if reader is readers.LONE_FILE else names)})


def _locate(tree: Tree) -> readers.Located:
    """Locates the checkpoint. Refuses a run's folder, which holds several checkpoints and is not one itself."""
    holding = {posixpath.dirname(name) for name in tree.names if name.endswith((*TENSOR_SUFFIXES, *_DISTRIBUTED))}
    runs = sorted({folder.partition("/")[0] for folder in holding if folder}, key=natural_order)
    located = readers.locate(tree)
    is_inside = located is None or (located.reader is readers.LONE_FILE and "/" in located.names[0])
    if is_inside and runs:
        raise InputError(
            f"{tree.label} is not a checkpoint itself, but holds {first_few(runs, 8)}. "
            f"Pick one, such as: {tree.label.rstrip('/')}/{runs[-1]}"
        )
    return located or readers.require_located(tree)


def _refuse_two_saves(tree: Tree, ignore: list[str]) -> None:
    """Refuses a single file beside shards: saving shards leaves an older file in place, and loaders prefer it."""
    single, index = MODEL_FILES[:2]
    has_shards = index in tree.names and any(re.fullmatch(r"model-\d+-of-\d+\.safetensors", n) for n in tree.names)
    if has_shards and single in tree.names and not tree.chosen and not is_ignored(index, ignore):
        raise InputError(
            f"{tree.label} holds the model twice, in {single} and in shards, and one may be an earlier run's. For "
            f"the shards, pass {tree.label.rstrip('/')}/{index} as the source. For the single file: "
            f"{advice_to_ignore([index])}"
        )


def base_for_files(request: Request) -> OpenedSource | None:
    stated = request.recipe.base
    place = given_base(request, {}) or ((stated, None) if stated.files else None)
    base = request.fetcher.open("base", *place) if place else None
    if len(request.bases) > 1:
        raise InputError("The checkpoint holds its own weights, so it has only one base. Give --base once.")
    if base and "config.json" not in base.tree.names:
        raise InputError(f"The base {base.tree.label} has no config.json. Pass a transformers model with --base.")
    return base


def require_config(tree: Tree, config: dict[str, Any]) -> None:
    if "model_type" in config:
        return
    problem = "a config.json with no model_type" if "config.json" in tree.names else "no config.json"
    raise InputError(
        f"{tree.label} has {problem}, so nothing says what model it is. Pass the transformers model that it "
        "was trained from with --base: a folder, or a Hub id. Its weights do not go into the release."
    )
