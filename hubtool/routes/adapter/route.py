"""The adapter route: fetches the adapter and its base, and nothing that the merge does not need."""

from collections.abc import Collection

from hubtool.checkpoints.tree import Tree, fetch_one
from hubtool.checkpoints.weights import weight_names
from hubtool.models import side_files as carried
from hubtool.recipes.sources import Opened, Taken
from hubtool.release.verification import Level
from hubtool.routes.adapter.merging.methods import METHODS
from hubtool.routes.adapter.plan import FRAMEWORKS, plan_merge, require_peft_path
from hubtool.routes.adapter.saved.base_model import locate_base, refuse_quantized, short_name
from hubtool.routes.adapter.saved.config import CONFIG_NAME, AdapterConfig, read_adapter_config, reason_for_peft
from hubtool.routes.adapter.saved.files import adapter_folders, adapter_weights
from hubtool.routes.adapter.saved.sources import open_sources
from hubtool.routes.base import WITHOUT_THE_GATE, Plan, Request, Route
from hubtool.runtime import extras
from hubtool.runtime.errors import HubError, InputError
from hubtool.runtime.files import read_json
from hubtool.runtime.progress import log


class AdapterRoute(Route):
    families = ("adapter",)
    description = f"a PEFT adapter (a folder with {CONFIG_NAME})"
    extra = "adapter"
    recipe_keys = frozenset({"base", "labels", "config", "generation", "include_adapter"})

    def __init__(self, request: Request, source: Opened) -> None:
        self._request, tree = request, source.tree
        self._weights = adapter_weights(tree)
        self._config = config = _read_config(tree)
        path = fetch_one(tree, CONFIG_NAME)
        self._peft_reason = reason_for_peft(config, path) if config.peft_type in METHODS else config.peft_type
        if self._peft_reason:
            require_peft_path(request, self._peft_reason)
        if len(folders := adapter_folders(tree)) > 1:
            log.info(f"Taking the adapter at the top of {tree.label}, and not one inside it, such as {folders[-1]}")

        stated, copy = locate_base(request, config, tree)
        try:
            base = request.fetcher.open("base", stated, copy)
        except HubError as error:
            raise HubError(f"{error} If the adapter's base is elsewhere, pass it with --base.") from None
        if "config.json" not in base.tree.names:
            raise InputError(f"The base {base.tree.label} has no config.json. Pass a transformers model with --base.")
        base_config = read_json(fetch_one(base.tree, "config.json"))
        refuse_quantized(base.tree.label, base_config)
        self._base_weights = weight_names(base.tree)
        code = [name for name in base.tree.names if name.endswith(".py") and "/" not in name]
        self.taken = {
            "source": _take(source, [CONFIG_NAME, self._weights], carried.of_adapter(tree.names, base.tree.names)),
            "base": _take(
                base,
                self._base_weights + code * _names_code(base.tree),
                carried.of_base(base.tree.names),
                weights=self._base_weights,
            ),
        }

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(adapter_folders(tree))

    @staticmethod
    def require_extras(level: Level) -> None:
        if level != "none":
            extras.require("adapter", FRAMEWORKS, "Verifying a merge", WITHOUT_THE_GATE)

    @staticmethod
    def release_name(request: Request, tree: Tree) -> tuple[str, bool]:
        adapter_weights(tree)
        base, copy = locate_base(request, _read_config(tree), tree)
        return f"{short_name(base, copy)}-finetune", bool(base.hub)

    def plan(self) -> Plan:
        sources = open_sources(
            self._config, self.taken["source"], self._weights, self.taken["base"], self._base_weights
        )
        return plan_merge(self._request, sources, self._peft_reason)


def _read_config(tree: Tree) -> AdapterConfig:
    return read_adapter_config(fetch_one(tree, CONFIG_NAME))


def _names_code(tree: Tree) -> bool:
    configs = [name for name in tree.names if name.endswith("config.json") and "/" not in name]
    return any("auto_map" in read_json(path) for path in tree.fetch(configs).values())


def _take(opened: Opened, needed: list[str], side_files: list[str], weights: Collection[str] = ()) -> Taken:
    optional = [
        *side_files,
        *(name for name in ("config.json", "README.md", "trainer_state.json") if name in opened.tree.names),
    ]
    if opened.source.files and "trainer_state.json" not in opened.source.files:  # version 0.1.0 did not pin it
        optional = [name for name in optional if name != "trainer_state.json"]
    if opened.fetcher.from_manifest:  # an offline build may have seen only some of them
        optional = [name for name in optional if name in opened.source.files]
    return opened.take({name: name for name in (*needed, *optional)}, weights)
