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
from hubtool.checkpoints.weights import ADAPTER_FILES
from hubtool.checkpoints.wrappers import unwrap
from hubtool.common.errors import InputError
from hubtool.common.files import json_bytes, read_json
from hubtool.models import side_files
from hubtool.models.run_folder import with_run_files
from hubtool.models.settings import runs_own_code
from hubtool.recipes.sources import OpenedSource
from hubtool.release.checks import Assumption
from hubtool.routes.adapter.in_peft.reference import UnmergedReference
from hubtool.routes.adapter.route import AdapterRoute
from hubtool.routes.adapter.saved.config import CONFIG_NAME
from hubtool.routes.adapter.saved.in_checkpoint import config_of, holds_lora, split
from hubtool.routes.adapter.saved.quantization import BaseQuantization
from hubtool.routes.adapter.saved.run import Run
from hubtool.routes.adapter.saved.sources import BaseFiles, Sources, sources_of
from hubtool.routes.adapter.saved.unsaved import refuse_the_bases_labels, refuse_unsaved_arguments, with_trained_class
from hubtool.routes.adapter.stack import refuse_to_merge_twice
from hubtool.routes.adapter.trainers import verl
from hubtool.routes.base import ConvertedModel, Request, Variant
from hubtool.routes.full.plan import refuse_other_weights
from hubtool.routes.full.route import LONE, FullRoute, base_for_files, require_config
from hubtool.routes.full.weights import refuse_quantized, stored_types
from hubtool.verification.base import Expected


class LoraInCheckpointRoute(AdapterRoute):
    families = ("lora-in-checkpoint",)
    description = "a trainer's checkpoint that holds a LoRA"
    recipe_keys = AdapterRoute.recipe_keys - {"include_adapter"} | {"lora_alpha", "ema"}

    def __init__(self, request: Request, source: OpenedSource) -> None:
        source = with_run_files(source, request.recipe.ignore)
        self._request, self._label, tree, recipe = request, source.tree.label, source.tree, request.recipe
        if request.keeps_adapter:
            raise InputError(
                f"{tree.label} is not an adapter that peft can load. Remove adapter from --format, to merge it."
            )
        located, notes = readers.require_located(tree), source.notes()
        unwrapped = unwrap(located.reader.read(tree.fetch(located.names)), ema=recipe.ema, ignore=recipe.ignore)
        self._checkpoint = replace(unwrapped.checkpoint, saved={}, alternative=None)  # which a worker can be sent
        refuse_quantized(tree.label, self._checkpoint)
        refuse_other_weights(tree.label, self._checkpoint, recipe)
        self._split = split(unwrapped.namings, tree.label)

        beside = [CONFIG_NAME] if CONFIG_NAME in tree.names and not is_ignored(CONFIG_NAME, recipe.ignore) else []
        saved = read_json(tree.fetch(beside)[CONFIG_NAME]) if beside else notes.adapter_config if notes else None
        alpha = recipe.lora_alpha
        if saved is None and (of_verl := verl.saved_alpha(tree, recipe, self._split.ranks)):
            beside, alpha = [] if recipe.lora_alpha else [of_verl[0]], of_verl[1]
        self._is_alpha_stated = saved is None and not of_verl
        values = config_of(self._split, saved, alpha, tree.label)
        self._config_file = Path(tempfile.mkdtemp(dir=request.fetcher.scratch), CONFIG_NAME)
        self._config_file.write_bytes(json_bytes(values, sort_keys=False))
        config = self._read_config(Run(tree, values, recipe.ignore), self._config_file)

        self._quantization, self._base_weights = BaseQuantization(), []
        base = base_for_files(request) if self._split.base else self._open_base(config)
        base_config = config_in(base.tree if base else tree)
        require_config(tree, base_config)
        self._config = with_trained_class(config, base_config, recipe, notes)
        self.runs_source_code = runs_own_code(base_config, recipe, notes, trusted=request.trust_remote_code)
        if self._split.base and (recipe.base_quantization or recipe.merge_into):
            raise InputError(f"{tree.label} holds its base as it was trained. Remove base_quantization and merge_into.")
        if base and not self._split.base:
            self._decide_quantization(self._split.adapter, notes, base)

        small = side_files.of_trainer(tree, base.tree if base else None)
        own = [name for name in small if not is_ignored(name, recipe.ignore)]
        if not tree.chosen:
            used = [*located.names, *beside, *own, *verl.copies_for_peft(tree)]
            refuse_unaccounted(tree, unaccounted(tree, used, recipe.ignore))
        refuse_unsaved_arguments(self._run, own, base_config, recipe)
        refuse_the_bases_labels(tree, own, base_config, recipe)
        is_lone = located.reader is readers.LONE_FILE
        self._weight_files = {LONE: located.names[0]} if is_lone else {name: name for name in located.names}
        small_files = {name: name for name in (*beside, *own, *self._deciding_files())}
        self.fetched = {"source": source.take(self._weight_files | small_files)}
        if base:
            self.fetched["base"] = self._take_base(base, side_files.of_base(base.tree, with_modules=False))
        if base and not self._split.base:
            refuse_to_merge_twice(self.fetched["source"], next(iter(self._weight_files)), base.tree)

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
        if self._split.base:
            hub_id = base.origin.hub if base else None
            trained_on = BaseFiles(tensors=self._split.base, files=base.paths if base else files, hub_id=hub_id)
        else:
            trained_on = self._trained_on()
        sources = sources_of(
            self._request.recipe,
            self._config,
            trained_on,
            label=self._label,
            adapter=self._split.adapter,
            own_files=files | {CONFIG_NAME: self._config_file},
        )
        if self._split.base:
            return replace(
                sources, base_dtypes=stored_types(self._split.base, self._checkpoint, sources.trained_config)
            )
        return sources

    def variants(self) -> Iterator[Variant]:
        if not self._split.base:  # a base from the checkpoint is the one that was trained on
            yield from super().variants()

    def _plan(self, quantization: BaseQuantization) -> ConvertedModel:
        converted = super()._plan(quantization)
        assumptions = [*converted.assumptions]
        if self._is_alpha_stated:
            text = f"the LoRA's scale in training was {self._config.lora_alpha:g} divided by its rank, as stated"
            assumptions.append(Assumption(text, "Record outputs in training to check that."))
        return replace(
            converted,
            family=self.families[0],
            source_tensors=[*converted.source_tensors, *self._split.skipped],
            skipped={**converted.skipped, **self._split.skipped},
            reference=_CrossCheckedReference(**vars(converted.reference), checkpoint=self._checkpoint),
            assumptions=tuple(assumptions),
        )


@dataclass(frozen=True, kw_only=True)
class _CrossCheckedReference(UnmergedReference):
    checkpoint: Checkpoint

    def run(self) -> Expected:
        claims = cross_check(self.checkpoint.tensors, self.checkpoint.second_readings)
        expected = super().run()
        return replace(expected, checks=(*expected.checks, *claims))
