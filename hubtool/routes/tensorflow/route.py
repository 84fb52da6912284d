"""The TensorFlow route: finds the checkpoint's files, and hands them to the family that knows its variables."""

import posixpath
import re
from dataclasses import replace
from pathlib import Path

from hubtool.checkpoints import tf_checkpoint
from hubtool.checkpoints.tf_checkpoint import TfCheckpoint
from hubtool.checkpoints.tree import Tree
from hubtool.common import extras
from hubtool.common.errors import first_few
from hubtool.common.progress import log
from hubtool.common.workers import TORCH
from hubtool.models.stock import preload
from hubtool.recipes.sources import OpenedSource
from hubtool.release.checks import Level
from hubtool.routes.base import VERIFY_NONE_ADVICE, ConvertedModel, Request, Route
from hubtool.routes.tensorflow.encoder.families import ENCODERS, REFUSED
from hubtool.routes.tensorflow.encoder.plan import plan_encoder
from hubtool.routes.tensorflow.files import choose_files, refuse_other_files
from hubtool.routes.tensorflow.marks import ANY_FAMILY, Marks, choose_family
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.t5.plan import plan_t5

FAMILIES = {"t5": Marks(has=("shared/embedding",)), **{name: family.marks for name, family in ENCODERS.items()}}

SKIP_RULES = {
    "optimizer slots": re.compile(
        r".*/(adam_[mv]|lamb_[mv]|(Adam|AdamW|AdamWeightDecayOptimizer|Adafactor|LAMB|Momentum|RMSProp)(_\d+)?)"
        r"|.*_slot_(m|v|vr|vc)|.*/adafactor_(m|v|vr|vc)"
    ),
    "training counters": re.compile(r"(.*/)?(global_step|beta[12]_power|good_steps|bad_steps|(current_)?loss_scale)"),
}


class TensorFlowRoute(Route):
    families = (ANY_FAMILY, *FAMILIES)
    description = "a TensorFlow checkpoint (NAME.index and NAME.data-*)"
    extra = "tf"
    recipe_keys = frozenset({"shapes", "trained_with", "lowercase", "cut_words", "labels", "config", "bert4torch"})

    def __init__(self, request: Request, source: OpenedSource) -> None:
        self._request = request
        chosen, pins = choose_files(source.tree, request.recipe.ignore), source.source.files
        if not request.fetcher.from_manifest:  # a manifest's pins already say what the publisher chose
            refuse_other_files(source.tree, chosen, request.recipe.ignore)
        # Pins that version 0.1.0 wrote lack these, and must still hold.
        if unpinned := [name for name in chosen.further_configs if pins and posixpath.basename(name) not in pins]:
            chosen = replace(chosen, further_configs=[name for name in chosen.further_configs if name not in unpinned])
            log.warning(f"{first_few(unpinned)} is not pinned, so its settings are not read. `hubtool lock` pins it.")
        self._chosen = chosen
        self.fetched = {"source": source.take({posixpath.basename(name): name for name in chosen.names})}

    def _path(self, name: str) -> Path:
        return self.fetched["source"].paths[posixpath.basename(name)]

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return tf_checkpoint.holds_checkpoint(tree)

    @staticmethod
    def require_extras(level: Level) -> None:
        extras.require("tf", ("tensorflow",), "Reading a TensorFlow checkpoint")
        if level != "none":
            extras.require("tf", ("torch", "transformers", "jieba"), "Verifying the release", VERIFY_NONE_ADVICE)

    def plan(self) -> ConvertedModel:
        request, chosen = self._request, self._chosen
        beside = {kind: self._path(name) for kind, name in chosen.beside.items()}
        if request.level != "none":
            TORCH.submit(preload, "AutoTokenizer")
        source = TfSource(
            checkpoint=TfCheckpoint([self._path(name) for name in chosen.parts]),
            recipe=request.recipe,
            trust_remote_code=request.trust_remote_code,
            is_checked=request.level != "none",
            is_released=request.fetcher.from_manifest,
            config_file=beside.get("config"),
            further_configs=tuple(map(self._path, chosen.further_configs)),
            gin_file=beside.get("gin"),
            vocab_file=beside.get("vocab"),
            sentencepiece_file=beside.get("sentencepiece"),
        )
        family, names = choose_family(source, FAMILIES, REFUSED), source.checkpoint.variables
        skipped = {name: rule for name in names for rule, pattern in SKIP_RULES.items() if pattern.fullmatch(name)}
        return plan_t5(source, skipped) if family == "t5" else plan_encoder(source, ENCODERS[family], skipped)
