"""The TensorFlow route: finds the checkpoint's files, and hands them to the family that knows its variables."""

import posixpath
import re
from fnmatch import fnmatchcase

from hubtool.checkpoints import tf_locate
from hubtool.checkpoints.tf_checkpoint import TfCheckpoint
from hubtool.checkpoints.tree import Tree
from hubtool.models.stock import preload
from hubtool.recipes.sources import Opened
from hubtool.release.verification import Level
from hubtool.routes.base import WITHOUT_THE_GATE, Plan, Request, Route
from hubtool.routes.tensorflow import files
from hubtool.routes.tensorflow.encoder.families import ENCODERS, REFUSED
from hubtool.routes.tensorflow.encoder.plan import plan_encoder
from hubtool.routes.tensorflow.marks import Marks, choose_family
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.t5.plan import plan_t5
from hubtool.runtime import extras
from hubtool.runtime.workers import TORCH

FAMILIES = {"t5": Marks(has=("shared/embedding",)), **{name: family.marks for name, family in ENCODERS.items()}}

SKIP_RULES = {
    "optimizer slots": re.compile(
        r".*/(adam_[mv]|lamb_[mv]|(Adam|AdamW|AdamWeightDecayOptimizer|Adafactor|LAMB|Momentum|RMSProp)(_\d+)?)"
        r"|.*_slot_(m|v|vr|vc)|.*/adafactor_(m|v|vr|vc)"
    ),
    "training counters": re.compile(r"(.*/)?(global_step|beta[12]_power|good_steps|bad_steps|(current_)?loss_scale)"),
}


class TensorFlowRoute(Route):
    families = tuple(FAMILIES)
    description = "a TensorFlow checkpoint (NAME.index and NAME.data-*)"
    extra = "tf"
    recipe_keys = frozenset({"shapes", "trained_with", "lowercase", "cut_words", "labels", "config"})

    def __init__(self, request: Request, source: Opened) -> None:
        self._request = request
        tree, ignore = source.tree, request.recipe.ignore
        parts = tf_locate.checkpoint_names(tree)
        names = [name for name in tree.names if not any(fnmatchcase(name, pattern) for pattern in ignore)]
        beside = files.side_files(tree, names, parts[0])
        further = files.further_configs(tree, names, parts[0], beside.get("config"))
        if pins := source.source.files:  # hubtool 0.1.0 pinned none of these
            further = [name for name in further if posixpath.basename(name) in pins]
        taken = source.take({posixpath.basename(name): name for name in (*parts, *beside.values(), *further)})
        self.taken = {"source": taken}
        self._parts = [taken.paths[posixpath.basename(name)] for name in parts]
        self._beside = {kind: taken.paths[posixpath.basename(name)] for kind, name in beside.items()}
        self._further = tuple(taken.paths[posixpath.basename(name)] for name in further)

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return tf_locate.holds_checkpoint(tree)

    @staticmethod
    def require_extras(level: Level) -> None:
        extras.require("tf", ("tensorflow",), "Reading a TensorFlow checkpoint")
        if level != "none":
            extras.require("tf", ("torch", "transformers", "jieba"), "Verifying the release", WITHOUT_THE_GATE)

    def plan(self) -> Plan:
        request, beside = self._request, self._beside
        if request.level != "none":
            TORCH.submit(preload, "PreTrainedModel", "AutoTokenizer")
        source = TfSource(
            checkpoint=TfCheckpoint(self._parts),
            recipe=request.recipe,
            trust_remote_code=request.trust_remote_code,
            is_checked=request.level != "none",
            is_released=request.fetcher.from_manifest,
            config_file=beside.get("config"),
            further_configs=self._further,
            gin_file=beside.get("gin"),
            vocab_file=beside.get("vocab"),
            sentencepiece_file=beside.get("sentencepiece"),
        )
        family, names = choose_family(source, FAMILIES, REFUSED), source.checkpoint.variables
        skipped = {name: rule for name in names for rule, pattern in SKIP_RULES.items() if pattern.fullmatch(name)}
        return plan_t5(source, skipped) if family == "t5" else plan_encoder(source, ENCODERS[family], skipped)
