"""The adapter route: fetches the adapter and its base, and nothing that the merge does not need."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from hubtool.checkpoints import torchtune
from hubtool.checkpoints.accounting import is_ignored, refuse_unaccounted, unaccounted
from hubtool.checkpoints.recording import Notes
from hubtool.checkpoints.tree import Tree, config_in, fetch_one
from hubtool.checkpoints.weights import ADAPTER_FILES, MODEL_FILES, TENSOR_SUFFIXES, read_tensor_file, weight_names
from hubtool.common import extras
from hubtool.common.errors import HubError, InputError
from hubtool.common.frameworks import preload_module
from hubtool.common.progress import log
from hubtool.common.workers import TORCH
from hubtool.models import sentences, side_files
from hubtool.models.run_folder import with_run_files
from hubtool.models.settings import runs_own_code
from hubtool.models.stock import preload
from hubtool.recipes.sources import FetchedSource, OpenedSource
from hubtool.release.checks import Level
from hubtool.routes.adapter import stack
from hubtool.routes.adapter.as_adapter import as_adapter, require_public_base
from hubtool.routes.adapter.layouts import quantized_weights
from hubtool.routes.adapter.merging.methods import METHODS
from hubtool.routes.adapter.plan import plan_merge
from hubtool.routes.adapter.quantized_base import quantized_base, with_assumptions
from hubtool.routes.adapter.saved.config import CONFIG_NAME, AdapterConfig, parse_adapter_config, reason_for_peft
from hubtool.routes.adapter.saved.locate import (
    adapter_folders,
    adapter_weights,
    locate_base,
    open_run,
    short_name,
    warn_of_another_base,
)
from hubtool.routes.adapter.saved.quantization import (
    KINDS,
    BaseQuantization,
    base_quantization,
    without_quantization_suffix,
)
from hubtool.routes.adapter.saved.run import TRAINING_ARGS, Run
from hubtool.routes.adapter.saved.sources import BaseFiles, Sources, open_sources
from hubtool.routes.adapter.saved.unsaved import (
    refuse_disguised_pissa,
    refuse_the_bases_labels,
    refuse_unsaved_arguments,
    with_trained_class,
)
from hubtool.routes.adapter.stored_formats import BITSANDBYTES
from hubtool.routes.adapter.trainers.table import todays_config, trainers_of
from hubtool.routes.adapter.translation import translated
from hubtool.routes.adapter.weights import FRAMEWORKS, require_peft_path
from hubtool.routes.base import VERIFY_NONE_ADVICE, ConvertedModel, Request, Route, Variant
from hubtool.tensors.lazy import Tensors


class AdapterRoute(Route):
    families = ("adapter",)
    description = f"a PEFT adapter (a folder with {CONFIG_NAME})"
    extra = "adapter"
    recipe_keys = frozenset(
        {"base", "labels", "config", "generation", "include_adapter", "bert4torch"}
        | {"base_quantization", "quantized_experts", "merge_into"}
    )
    _earlier: "AdapterRoute | None" = None
    """The route of the adapter that this one was trained on top of."""
    _above: tuple[str, ...] = ()
    """The labels of the adapters that were trained on top of this one."""

    def __init__(self, request: Request, source: OpenedSource, above: tuple[str, ...] = ()) -> None:
        source = with_run_files(source, request.recipe.ignore)
        self._request, self._above, tree, ignore = request, above, source.tree, request.recipe.ignore
        self._weights = adapter_weights(tree)
        config = self._read_config(open_run(tree, ignore), fetch_one(tree, CONFIG_NAME))
        refuse_disguised_pissa(tree)
        if len(folders := adapter_folders(tree)) > 1:
            log.info(f"Taking the adapter at the top of {tree.label}, and not one inside it, such as {folders[-1]}")

        base, notes = self._open_base(config), source.notes()
        base_config = config_in(base.tree)
        self._decide_quantization(read_tensor_file(fetch_one(tree, self._weights)), notes, base)
        if request.keeps_adapter:
            require_public_base(base, self._quantization)
        self._config = config = with_trained_class(config, base_config, request.recipe, notes)
        self.runs_source_code = runs_own_code(base_config, request.recipe, notes, trusted=request.trust_remote_code)

        own = [name for name in side_files.of_trainer(tree, base.tree) if not is_ignored(name, ignore)]
        leftovers = [name for trainer in trainers_of(self._run) for name in trainer.leftovers(self._run)]
        others = unaccounted(tree, [CONFIG_NAME, *ADAPTER_FILES, *own, *leftovers], ignore)
        self._side_weights = [name for name in others if name.endswith(TENSOR_SUFFIXES) and "/" not in name]
        refuse_unaccounted(tree, [name for name in others if name not in self._side_weights])
        refuse_unsaved_arguments(self._run, own, base_config, request.recipe)
        refuse_the_bases_labels(tree, own, base_config, request.recipe)
        # A classifier that was trained on an embedding model has no use for that model's pooling.
        is_bare = config.task_type in (None, "FEATURE_EXTRACTION") and "For" not in config.base_class
        inherited = side_files.of_base(base.tree, with_modules=is_bare and sentences.MODULES not in own)
        if sentences.MODULES in (*own, *inherited) and request.level != "none":
            sentences.require_library()
        needed = [CONFIG_NAME, self._weights, *self._side_weights, *self._deciding_files()]
        self.fetched = {"source": side_files.take(source, needed, own), "base": self._take_base(base, inherited)}
        stack.refuse_to_merge_twice(self.fetched["source"], self._weights, base.tree)

    def _read_config(self, run: Run, path: Path) -> AdapterConfig:
        self._run, self._config_values = run, todays_config(run, path)
        config = parse_adapter_config(self._config_values, path)
        self._peft_reason = reason_for_peft(config, path) if config.peft_type in METHODS else config.peft_type
        if self._peft_reason:
            require_peft_path(self._request, self._peft_reason)
        return config

    def _open_base(self, config: AdapterConfig) -> OpenedSource:
        """Returns the model at the bottom. If the base is an adapter, that gets a route of its own on the way."""
        request, tree = self._request, self._run.tree
        try:
            source, copy = locate_base(request, config, tree)
            base = request.fetcher.open("base", source, copy)
        except HubError as error:
            raise HubError(f"{error} If the adapter's base is elsewhere, pass it with --base.") from None
        # A release's own pins are compared by their hashes, which gives the better message.
        is_nested = request.recipe.base.base and not (request.bases or request.fetcher.from_manifest)
        if CONFIG_NAME in base.tree.names and base.tree.label != tree.label:
            self._earlier = self._route_of_earlier(base)
            base = self._earlier._first_base
        elif "config.json" not in base.tree.names:
            raise InputError(f"The base {base.tree.label} has no config.json. Pass a transformers model with --base.")
        elif len(request.bases) > 1 or is_nested:
            raise InputError(
                f"{base.tree.label} is a whole model, so no other base can follow it. Name the adapters first, from "
                "the latest to the earliest, and the model last."
            )
        else:
            warn_of_another_base(request, config, short_name(source, copy))
        stack.refuse_missing_adapters(self._run, self._count_below())
        self._first_base: OpenedSource = base
        self._base_weights = weight_names(base.tree)
        return base

    def _route_of_earlier(self, base: OpenedSource) -> "AdapterRoute":
        label, request = base.tree.label, stack.request_for_earlier(self._request)
        if any(name in base.tree.names for name in MODEL_FILES) and not torchtune.own_adapter(base.tree):
            raise InputError(
                f"The base {label} holds an adapter of its own, which loaders would apply to it. Convert that one "
                "first, and pass its release with --base."
            )
        if label in self._above:
            raise InputError(f"{label} names itself among its bases. Pass the model at the bottom with a last --base.")
        try:
            route = AdapterRoute(
                request, base.with_recording(request.recipe.ignore), (*self._above, self._run.tree.label)
            )
        except InputError as error:
            raise InputError(
                f"The base {label} is an adapter too. {error}\nTo name its own base, give --base again. If it needs "
                "another flag, convert it by itself, and pass that release with --base."
            ) from None
        if route._quantization.kind or route._quantization.stored is BITSANDBYTES:
            raise InputError(
                f"The base {label} is a QLoRA, and nothing says which weights it was merged into before this adapter "
                "was trained. Convert it by itself, as it was merged then, and pass that release with --base."
            )
        return route

    def _count_below(self) -> int:
        return 1 + self._earlier._count_below() if self._earlier else 0

    def _decide_quantization(self, adapter: Tensors, notes: Notes | None, base: OpenedSource) -> None:
        request, base_config = self._request, {} if self._earlier else config_in(base.tree)
        self._quantization = found = base_quantization(request, self._run, adapter, notes, base.tree.label, base_config)
        if (found.stored or found.is_rebuilt) and request.level != "none":
            library = (found.stored or BITSANDBYTES).library
            extras.require("adapter", (library,), "Verifying a merge into quantized weights", VERIFY_NONE_ADVICE)

    def _deciding_files(self) -> list[str]:
        return [TRAINING_ARGS] if self._quantization.is_from_training_args else []

    def _take_base(self, base: OpenedSource, inherited: list[str]) -> FetchedSource:
        if self._earlier:
            return replace(self._earlier.fetched["source"], base=self._earlier.fetched["base"])
        return side_files.take(base, self._base_weights, inherited, weights=self._base_weights)

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(adapter_folders(tree)) and not torchtune.is_read_as_merged(tree)

    @staticmethod
    def require_extras(level: Level) -> None:
        if level != "none":
            extras.require("adapter", FRAMEWORKS, "Verifying a merge", VERIFY_NONE_ADVICE)

    @staticmethod
    def release_name(request: Request, tree: Tree) -> tuple[str, bool] | None:
        adapter_weights(tree)
        path = fetch_one(tree, CONFIG_NAME)
        base, copy = locate_base(request, parse_adapter_config(todays_config(open_run(tree), path), path), tree)
        return f"{without_quantization_suffix(short_name(base, copy))}-finetune", bool(base.hub)

    def plan(self) -> ConvertedModel:
        if self._request.level == "forward":
            TORCH.submit(preload)
            TORCH.submit(preload_module, "peft")
        return self._plan(self._quantization)

    def named_repos(self) -> list[str]:
        return [self._config.base_model_name_or_path or "", *(self._earlier.named_repos() if self._earlier else ())]

    def variants(self) -> Iterator[Variant]:
        found = self._quantization
        if found.merges_into_original:
            kinds = [kind for kind in KINDS if kind == found.kind]
        elif found.stored or found.noted:
            kinds = []
        else:
            kinds = [kind for kind in (*KINDS, "none") if kind != (found.kind or "none")]
        for kind in kinds:
            with suppress(InputError):  # the base cannot be quantized so
                quantization = BaseQuantization(None if kind == "none" else kind, noted=found.noted)
                yield Variant(f"--base-quantization {kind}", self._plan(quantization))

    @cached_property
    def _earlier_model(self) -> ConvertedModel | None:
        return self._earlier.plan() if self._earlier else None

    def _stored_base(self) -> BaseFiles:
        if self._earlier:
            return self._earlier._stored_base()
        base = self.fetched["base"]
        tensors = base.open_weights(self._base_weights).tensors
        return BaseFiles(tensors=tensors, files=base.paths, hub_id=base.origin.hub)

    def _trained_on(self) -> BaseFiles:
        if self._earlier_model:
            return stack.merge_as_base(self._earlier_model, self._stored_base(), self._request.fetcher.scratch)
        return self._stored_base()

    def _open_sources(self) -> Sources:
        return open_sources(
            self._request.recipe,
            self._config,
            self.fetched["source"],
            self._trained_on(),
            weights=self._weights,
            side_weights=self._side_weights,
        )

    def _plan(self, quantization: BaseQuantization) -> ConvertedModel:
        request, earlier = self._request, self._earlier_model
        sources, adapter = translated(request, self._run, self._config_values, self._open_sources())
        if quantization.is_rebuilt:
            names = quantized_weights(request, self._run, sources, quantization.noted)
            sources = replace(sources, trained_base=quantized_base(sources.base, quantization, names))
        converted = plan_merge(request, sources, self._peft_reason)

        def unmerge(merged: ConvertedModel) -> ConvertedModel:
            return as_adapter(merged, sources, self.fetched["base"].origin, quantization)

        of_the_run = () if earlier else stack.assumptions_of_a_first_adapter(self._run)
        converted = replace(converted, assumptions=(*adapter.assumptions, *of_the_run), unmerge=unmerge)
        converted = with_assumptions(converted, quantization, sources.trained_base)
        return stack.on_top_of(earlier, converted) if earlier else converted
