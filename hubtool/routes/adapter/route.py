"""The adapter route: fetches the adapter and its base, and nothing that the merge does not need."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from hubtool.checkpoints.accounting import is_ignored, refuse_unaccounted, unaccounted
from hubtool.checkpoints.tree import Tree, fetch_one
from hubtool.checkpoints.weights import ADAPTER_FILES, TENSOR_SUFFIXES, weight_names
from hubtool.models import sentences, side_files
from hubtool.models.run_folder import with_run_files
from hubtool.models.settings import runs_own_code
from hubtool.models.stock import preload
from hubtool.recipes.sources import OpenedSource
from hubtool.release.verification import Level
from hubtool.routes.adapter.as_adapter import as_adapter, require_public_base
from hubtool.routes.adapter.layouts import quantized_weights
from hubtool.routes.adapter.merging.methods import METHODS
from hubtool.routes.adapter.plan import plan_merge
from hubtool.routes.adapter.quantized_base import quantized_base, with_assumptions
from hubtool.routes.adapter.saved.config import CONFIG_NAME, AdapterConfig, read_adapter_config, reason_for_peft
from hubtool.routes.adapter.saved.locate import (
    adapter_folders,
    adapter_weights,
    locate_base,
    short_name,
    warn_of_another_base,
)
from hubtool.routes.adapter.saved.quantization import (
    KINDS,
    BaseQuantization,
    base_quantization,
    without_quantization_suffix,
)
from hubtool.routes.adapter.saved.sources import Sources, open_sources
from hubtool.routes.adapter.saved.unsaved import (
    refuse_disguised_pissa,
    refuse_the_bases_labels,
    refuse_unsaved_arguments,
    with_trained_class,
)
from hubtool.routes.adapter.weights import FRAMEWORKS, require_peft_path
from hubtool.routes.base import VERIFY_NONE_ADVICE, Plan, Request, Route, Variant
from hubtool.runtime import extras
from hubtool.runtime.errors import HubError, InputError
from hubtool.runtime.files import read_json
from hubtool.runtime.frameworks import preload_module
from hubtool.runtime.progress import log
from hubtool.runtime.workers import TORCH


class AdapterRoute(Route):
    families = ("adapter",)
    description = f"a PEFT adapter (a folder with {CONFIG_NAME})"
    extra = "adapter"
    recipe_keys = frozenset(
        {"base", "labels", "config", "generation", "include_adapter", "base_quantization", "merge_into"}
    )

    def __init__(self, request: Request, source: OpenedSource) -> None:
        source = with_run_files(source, request.recipe.ignore)
        self._request, tree, ignore = request, source.tree, request.recipe.ignore
        self._weights = adapter_weights(tree)
        path = fetch_one(tree, CONFIG_NAME)
        config = read_adapter_config(path)
        refuse_disguised_pissa(tree)
        self._peft_reason = reason_for_peft(config, path) if config.peft_type in METHODS else config.peft_type
        if self._peft_reason:
            require_peft_path(request, self._peft_reason)
        if len(folders := adapter_folders(tree)) > 1:
            log.info(f"Taking the adapter at the top of {tree.label}, and not one inside it, such as {folders[-1]}")

        base = open_base(request, config, tree)
        base_config = read_json(fetch_one(base.tree, "config.json"))
        notes = source.notes()
        self._quantization = base_quantization(request, config, tree, notes, base.tree, base_config)
        if request.recipe.format == "adapter":
            require_public_base(base, self._quantization)
        if (self._quantization.is_stored or self._quantization.is_rebuilt) and request.level != "none":
            extras.require("adapter", ("bitsandbytes",), "Verifying a merge into quantized weights", VERIFY_NONE_ADVICE)
        self._config = config = with_trained_class(config, base_config, request.recipe, notes)
        self._base_weights = weight_names(base.tree)
        self.runs_source_code = runs_own_code(base_config, request.recipe, notes, trusted=request.trust_remote_code)

        own = [name for name in side_files.of_trainer(tree, base.tree) if not is_ignored(name, ignore)]
        others = unaccounted(tree, [CONFIG_NAME, *ADAPTER_FILES, *own], ignore)
        self._side_weights = [name for name in others if name.endswith(TENSOR_SUFFIXES) and "/" not in name]
        refuse_unaccounted(tree, [name for name in others if name not in self._side_weights])
        refuse_unsaved_arguments(tree, own, base_config, request.recipe)
        refuse_the_bases_labels(tree, own, base_config, request.recipe)
        # A classifier that was trained on an embedding model has no use for that model's pooling.
        is_bare = config.task_type in (None, "FEATURE_EXTRACTION") and "For" not in config.base_class
        inherited = side_files.of_base(base.tree, with_modules=is_bare and sentences.MODULES not in own)
        if sentences.MODULES in (*own, *inherited) and request.level != "none":
            sentences.require_library()
        self.fetched = {
            "source": side_files.take(source, [CONFIG_NAME, self._weights, *self._side_weights], own),
            "base": side_files.take(base, self._base_weights, inherited, weights=self._base_weights),
        }

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(adapter_folders(tree))

    @staticmethod
    def require_extras(level: Level) -> None:
        if level != "none":
            extras.require("adapter", FRAMEWORKS, "Verifying a merge", VERIFY_NONE_ADVICE)

    @staticmethod
    def release_name(request: Request, tree: Tree) -> tuple[str, bool] | None:
        adapter_weights(tree)
        base, copy = locate_base(request, read_adapter_config(fetch_one(tree, CONFIG_NAME)), tree)
        return f"{without_quantization_suffix(short_name(base, copy))}-finetune", bool(base.hub)

    def plan(self) -> Plan:
        if self._request.level == "forward":
            TORCH.submit(preload)
            TORCH.submit(preload_module, "peft")
        return self._plan(self._quantization)

    def variants(self) -> Iterator[Variant]:
        found = self._quantization
        if found.merges_into_original:
            kinds = [kind for kind in KINDS if kind == found.kind]
        elif found.is_stored or found.noted:
            kinds = []
        else:
            kinds = [kind for kind in (*KINDS, "none") if kind != (found.kind or "none")]
        for kind in kinds:
            with suppress(InputError):  # the base cannot be quantized so
                quantization = BaseQuantization(None if kind == "none" else kind, noted=found.noted)
                yield Variant(f"--base-quantization {kind}", self._plan(quantization))

    def _open_sources(self) -> Sources:
        return open_sources(
            self._request.recipe,
            self._config,
            self.fetched,
            weights=self._weights,
            side_weights=self._side_weights,
            base_weights=self._base_weights,
        )

    def _plan(self, quantization: BaseQuantization) -> Plan:
        sources = self._open_sources()
        if quantization.is_rebuilt:
            names = quantized_weights(self._request, sources, quantization.noted)
            sources = replace(sources, trained_base=quantized_base(sources.base, quantization, names))
        plan = plan_merge(self._request, sources, self._peft_reason)
        if self._request.recipe.format == "adapter":
            plan = as_adapter(plan, sources, self.fetched["base"].origin, quantization)
        return with_assumptions(plan, quantization, sources.trained_base)


def open_base(request: Request, config: AdapterConfig, adapter: Tree) -> OpenedSource:
    try:
        source, copy = locate_base(request, config, adapter)
        warn_of_another_base(request, config, short_name(source, copy))
        base = request.fetcher.open("base", source, copy)
    except HubError as error:
        raise HubError(f"{error} If the adapter's base is elsewhere, pass it with --base.") from None
    if CONFIG_NAME in base.tree.names and base.tree.label != adapter.label:
        raise InputError(
            f"The base {base.tree.label} holds an adapter of its own, which loaders put on it. Convert that one "
            "first, and pass its release with --base."
        )
    if "config.json" not in base.tree.names:
        raise InputError(f"The base {base.tree.label} has no config.json. Pass a transformers model with --base.")
    return base
