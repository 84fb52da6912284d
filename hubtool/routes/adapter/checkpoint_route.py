"""The route of a LoRA inside a trainer's checkpoint, with or without its base. The merge is the adapter route's."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from hubtool.checkpoints import readers
from hubtool.checkpoints.accounting import is_ignored, refuse_unaccounted, unaccounted
from hubtool.checkpoints.checkpoint import Checkpoint
from hubtool.checkpoints.cross_check import cross_check
from hubtool.checkpoints.tree import LocalTree, Tree, config_in
from hubtool.checkpoints.weights import ADAPTER_FILES, weight_names
from hubtool.checkpoints.wrappers import unwrap
from hubtool.gate.base import Expected
from hubtool.models import side_files
from hubtool.models.run_folder import with_run_files
from hubtool.models.settings import runs_own_code
from hubtool.recipes.sources import OpenedSource
from hubtool.release.verification import Assumption
from hubtool.routes.adapter.in_peft.truth import UnmergedTruth
from hubtool.routes.adapter.route import AdapterRoute, open_base
from hubtool.routes.adapter.saved.config import CONFIG_NAME, read_adapter_config, reason_for_peft
from hubtool.routes.adapter.saved.in_checkpoint import config_of, holds_lora, split
from hubtool.routes.adapter.saved.quantization import BaseQuantization, base_quantization
from hubtool.routes.adapter.saved.sources import Sources, sources_of
from hubtool.routes.adapter.saved.unsaved import with_trained_class
from hubtool.routes.adapter.weights import require_peft_path
from hubtool.routes.base import Plan, Request, Variant
from hubtool.routes.full.plan import refuse_other_weights
from hubtool.routes.full.route import LONE, FullRoute, base_for_files, require_config
from hubtool.routes.full.weights import refuse_quantized, stored_types
from hubtool.runtime.errors import InputError
from hubtool.runtime.files import json_bytes, read_json


class LoraInCheckpointRoute(AdapterRoute):
    families = ("lora-in-checkpoint",)
    description = "a trainer's checkpoint that holds a LoRA"
    recipe_keys = AdapterRoute.recipe_keys - {"include_adapter"} | {"lora_alpha", "ema"}

    def __init__(self, request: Request, source: OpenedSource) -> None:
        source = with_run_files(source, request.recipe.ignore)
        self._request, self._label, tree, recipe = request, source.tree.label, source.tree, request.recipe
        if recipe.format == "adapter":
            raise InputError(f"{tree.label} is no adapter that peft can load. Leave out --format, to merge it.")
        located, notes = readers.require_located(tree), source.notes()
        unwrapped = unwrap(located.reader.read(tree.fetch(located.names)), ema=recipe.ema, ignore=recipe.ignore)
        self._checkpoint = replace(unwrapped.checkpoint, saved={}, alternative=None)  # which a worker can be sent
        refuse_quantized(tree.label, self._checkpoint)
        refuse_other_weights(tree.label, self._checkpoint, recipe)
        self._split = split(unwrapped.namings, tree.label)

        beside = [CONFIG_NAME] if CONFIG_NAME in tree.names and not is_ignored(CONFIG_NAME, recipe.ignore) else []
        saved = read_json(tree.fetch(beside)[CONFIG_NAME]) if beside else notes.adapter_config if notes else None
        self._is_alpha_stated = saved is None
        self._config_file = Path(tempfile.mkdtemp(dir=request.fetcher.scratch), CONFIG_NAME)
        self._config_file.write_bytes(json_bytes(config_of(self._split, saved, recipe.lora_alpha, tree.label)))
        config = read_adapter_config(self._config_file)
        self._peft_reason = reason_for_peft(config, self._config_file)
        if self._peft_reason:
            require_peft_path(request, self._peft_reason)

        base = base_for_files(request) if self._split.base else open_base(request, config, tree)
        base_config = config_in(base.tree if base else tree)
        require_config(tree, base_config)
        self._config = with_trained_class(config, base_config, recipe, notes)
        self.runs_source_code = runs_own_code(base_config, recipe, notes, trusted=request.trust_remote_code)
        self._quantization, self._base_weights = BaseQuantization(), []
        if self._split.base and (recipe.base_quantization or recipe.merge_into):
            raise InputError(f"{tree.label} holds its base as it was trained. Remove base_quantization and merge_into.")
        if base and not self._split.base:
            self._quantization = base_quantization(request, config, tree, notes, base.tree, base_config)
            self._base_weights = weight_names(base.tree)

        small = side_files.of_trainer(tree, base.tree if base else None)
        own = [name for name in small if not is_ignored(name, recipe.ignore)]
        if not tree.chosen:
            refuse_unaccounted(tree, unaccounted(tree, [*located.names, *beside, *own], recipe.ignore))
        is_lone = located.reader is readers.LONE_FILE
        self._weight_files = {LONE: located.names[0]} if is_lone else {name: name for name in located.names}
        self.fetched = {"source": source.take(self._weight_files | {name: name for name in (*beside, *own)})}
        if base:
            inherited = side_files.of_base(base.tree, with_modules=False)
            self.fetched["base"] = side_files.take(base, self._base_weights, inherited, weights=self._base_weights)

    @staticmethod
    def recognises(tree: Tree) -> bool:
        """Only the tensors' names tell, so a source on the Hub needs `family` in its recipe."""
        if not isinstance(tree, LocalTree) or tree.chosen in (CONFIG_NAME, *ADAPTER_FILES):
            return False
        if not tree.chosen and any(name in tree.names for name in ADAPTER_FILES):
            return False
        try:
            located = readers.locate(tree)
            if located is None or located.reader is readers.TENSORFLOW:
                return False
            if located.reader is readers.LONE_FILE and "/" in located.names[0]:
                return False
            return holds_lora(located.reader.read(tree.fetch(located.names)).tensors)
        except InputError:  # which the route for such a file reports
            return False

    @staticmethod
    def release_name(request: Request, tree: Tree) -> tuple[str, bool] | None:
        return FullRoute.release_name(request, tree)

    def _open_sources(self) -> Sources:
        own, base = self.fetched["source"], self.fetched.get("base")
        files = {name: path for name, path in own.paths.items() if name not in self._weight_files}
        sources = sources_of(
            self._request.recipe,
            self._config,
            label=self._label,
            adapter=self._split.adapter,
            own_files=files | {CONFIG_NAME: self._config_file},
            stored=base.open_weights(self._base_weights).tensors if base and self._base_weights else self._split.base,
            base_files=base.paths if base else files,
            base_id=base.origin.hub if base else None,
        )
        if self._split.base:
            return replace(
                sources, base_dtypes=stored_types(self._split.base, self._checkpoint, sources.trained_config)
            )
        return sources

    def variants(self) -> Iterator[Variant]:
        if not self._split.base:  # a base from the checkpoint is the one that was trained on
            yield from super().variants()

    def _plan(self, quantization: BaseQuantization) -> Plan:
        plan = super()._plan(quantization)
        assumptions = [*plan.assumptions]
        if self._is_alpha_stated:
            text = f"the LoRA's scale in training was {self._config.lora_alpha:g} divided by its rank, as stated"
            assumptions.append(Assumption(text, "Record outputs in training to check that."))
        return replace(
            plan,
            family=self.families[0],
            source_tensors=[*plan.source_tensors, *self._split.skipped],
            skipped={**plan.skipped, **self._split.skipped},
            truth=_CrossCheckedTruth(**vars(plan.truth), checkpoint=self._checkpoint),
            assumptions=tuple(assumptions),
        )


@dataclass(frozen=True, kw_only=True)
class _CrossCheckedTruth(UnmergedTruth):
    checkpoint: Checkpoint

    def run(self) -> Expected:
        claims = cross_check(self.checkpoint.tensors, self.checkpoint.second_readings)
        expected = super().run()
        return replace(expected, checks=(*expected.checks, *claims))
