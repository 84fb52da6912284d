"""The TensorFlow route: finds the checkpoint's files, and hands them to the family that knows its variables."""

import fnmatch
import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from hubtool.checkpoints import tf_locate
from hubtool.checkpoints.tf_checkpoint import TfCheckpoint
from hubtool.checkpoints.tree import Tree
from hubtool.models.stock import preload
from hubtool.recipes.sources import Opened
from hubtool.release.verification import Level
from hubtool.routes.base import WITHOUT_THE_GATE, Plan, Request, Route
from hubtool.routes.tensorflow.bert.plan import plan_bert
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.t5.plan import plan_t5
from hubtool.runtime import extras
from hubtool.runtime.errors import InputError, first_few
from hubtool.runtime.workers import TORCH

# Each family: a variable that marks it, and its planner, which also gets the variables that are left out.
FAMILIES: dict[str, tuple[str, Callable[[TfSource, dict[str, str]], Plan]]] = {
    "t5": ("shared/embedding", plan_t5),
    "bert": ("bert/embeddings/word_embeddings", plan_bert),
}

SKIP_RULES = {
    "optimizer slots": re.compile(
        r".*/(adam_[mv]|lamb_[mv]|(Adam|AdamW|AdamWeightDecayOptimizer|Adafactor|LAMB|Momentum|RMSProp)(_\d+)?)"
        r"|.*_slot_(m|v|vr|vc)|.*/adafactor_(m|v|vr|vc)"
    ),
    "training counters": re.compile(r"(.*/)?(global_step|beta[12]_power|good_steps|bad_steps|(current_)?loss_scale)"),
}

# Each kind of file beside the checkpoint: the patterns of its name, the likeliest first.
SIDE_FILES = {
    "config": ("bert_config.json", "config.json", "*bert*config*.json", "*t5*config*.json"),
    "gin": ("operative_config.gin",),
    "vocab": ("vocab.txt",),
    "sentencepiece": ("spiece.model", "sentencepiece.model", "*.model"),
}


class TensorFlowRoute(Route):
    families = tuple(FAMILIES)
    description = "a TensorFlow checkpoint (NAME.index and NAME.data-*)"
    extra = "tf"
    recipe_keys = frozenset({"shapes", "trained_with", "lowercase"})

    def __init__(self, request: Request, source: Opened) -> None:
        self._request = request
        parts = tf_locate.checkpoint_names(source.tree)
        beside = {kind: _beside(source.tree, parts[0], patterns) for kind, patterns in SIDE_FILES.items()}
        names = [*parts, *filter(None, beside.values())]
        taken = source.take({posixpath.basename(name): name for name in names})
        self.taken = {"source": taken}
        self._parts = [taken.paths[posixpath.basename(name)] for name in parts]
        self._beside: dict[str, Path] = {k: taken.paths[posixpath.basename(name)] for k, name in beside.items() if name}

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
        checkpoint = TfCheckpoint(self._parts)
        names = checkpoint.variables
        family = next((name for name, (mark, _) in FAMILIES.items() if mark in names), None)
        if family is None:
            raise InputError(
                f"No family knows the variables of {checkpoint.prefix}: {first_few(names) or 'it has none'}. "
                f"hubtool converts {' and '.join(FAMILIES)} checkpoints under Google's names."
            )
        if request.recipe.family not in (None, family):
            raise InputError(
                f"{checkpoint.prefix} is a {family} checkpoint, not {request.recipe.family}. Check the source."
            )
        side_files = (beside.get(kind) for kind in ("config", "gin", "vocab", "sentencepiece"))
        source = TfSource(checkpoint, request.recipe, request.trust_remote_code, *side_files)
        skipped = {name: rule for name in names for rule, pattern in SKIP_RULES.items() if pattern.fullmatch(name)}
        return FAMILIES[family][1](source, skipped)


def _beside(tree: Tree, index: str, patterns: tuple[str, ...]) -> str | None:
    """In the checkpoint's folder or, failing that, in one above it within the source."""
    folder = index
    while folder:
        folder = posixpath.dirname(folder)
        here = {posixpath.basename(name): name for name in tree.names if posixpath.dirname(name) == folder}
        for pattern in patterns:
            found = [
                name for base, name in here.items() if fnmatch.fnmatchcase(base, pattern) and "bert4torch" not in base
            ]
            if len(found) > 1:
                raise InputError(f"{tree.label} holds {first_few(found)}. Keep only the one that is this checkpoint's.")
            if found:
                return found[0]
    return None
