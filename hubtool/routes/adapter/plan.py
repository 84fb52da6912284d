"""The plan of a merged release."""

from dataclasses import replace
from typing import Any

from hubtool.checkpoints.weights import read_folder, read_tensor_file, read_weights
from hubtool.gate.stock import StockClass
from hubtool.gate.stored import counterparts, require_finite
from hubtool.recipes.lockfile import Role
from hubtool.recipes.sources import Taken
from hubtool.release.manifest import Loader
from hubtool.routes.adapter import describe
from hubtool.routes.adapter.ask_model import layout_from_model
from hubtool.routes.adapter.base_model import refuse_quantized
from hubtool.routes.adapter.carried import VOCABULARIES, carried_files
from hubtool.routes.adapter.config import CONFIG_NAME, AdapterConfig
from hubtool.routes.adapter.keys import AdapterTensors, sort_tensors
from hubtool.routes.adapter.layout import (
    TASKS,
    Layout,
    implied_rows,
    layout_from_files,
    stated_class,
    untrained_names,
)
from hubtool.routes.adapter.merge import Merge, Merger
from hubtool.routes.adapter.methods import METHODS
from hubtool.routes.adapter.peft_merge import merge_in_memory
from hubtool.routes.adapter.proof import AdapterProof
from hubtool.routes.adapter.unmerged import Trained
from hubtool.routes.base import Plan, Request, main_dtype
from hubtool.runtime import extras
from hubtool.runtime.errors import InputError, first_few
from hubtool.runtime.files import json_bytes, read_json, read_text
from hubtool.runtime.progress import log, step
from hubtool.runtime.resources import require_memory
from hubtool.runtime.workers import TORCH
from hubtool.tensors.dtypes import is_float
from hubtool.tensors.lazy import LazyTensor, Tensors

FRAMEWORKS = ("torch", "transformers", "peft")


def require_peft_path(request: Request, reason: str) -> None:
    extras.require("adapter", FRAMEWORKS, f"Merging an adapter with {reason}")
    if request.level != "forward":
        raise InputError(
            f"An adapter with {reason} is merged by peft, whose merge can be wrong with no error, so it needs the "
            f"forward check. Leave out --verify {request.level}."
        )


class Planner:
    def __init__(
        self, request: Request, config: AdapterConfig, taken: dict[Role, Taken], weights: str, base_weights: list[str]
    ) -> None:
        self.request, self.config, self.base_id = request, config, taken["base"].origin.hub
        self.own_files, self.base_files = taken["source"].paths, taken["base"].paths
        self.weights_file = self.own_files[weights]
        self.base_config = read_json(self.base_files["config.json"])
        self.base = read_weights(self.base_files[name] for name in base_weights)
        self.own = read_tensor_file(self.weights_file)
        if not self.own:
            raise InputError(
                f"{self.weights_file} is empty, as happens when a sharded (ZeRO-3 or FSDP) model is saved without "
                "gathering it. Save the adapter again, or use another checkpoint."
            )
        if any(not is_float(t.dtype) and name.endswith(("weight", "qweight")) for name, t in self.base.items()):
            refuse_quantized(self.base_id or str(self.base_files["config.json"].parent), {"quantization": True})
        self.adapter = sort_tensors(self.own, config.saves)
        require_finite(self.adapter.saved | self.adapter.in_place | self.adapter.tokens)  # the merge checks the factors

    def streamed(self) -> Plan:
        config, method = self.config, METHODS[self.config.peft_type]
        self._refuse_stray_modules()
        shapes = {name: tensor.shape for name, tensor in self.base.items()}
        layout = layout_from_files(config, self.adapter, self.base_config, shapes)
        if isinstance(layout, str):
            extras.require("adapter", FRAMEWORKS[:2], f"{layout}. Asking transformers about that")
            layout = self._ask_model(self.adapter)
        renamed = layout.adapter_names
        adapter = self.adapter.renamed(lambda name: renamed.get(name, name))
        if adapter.weight_names() & layout.fused or any(f"{m}.in_proj_weight" in layout.shapes for m in adapter.parts):
            require_peft_path(self.request, "fused weights")
            return self.through_peft("fused weights")

        updates = [method.update(module, parts, config) for module, parts in self.adapter.parts.items()]
        merger = Merger(config, adapter, dict(zip(adapter.parts, updates, strict=True)), layout, self.base)
        merge = merger.run()
        if absent := untrained_names(config, adapter, layout):
            raise InputError(
                f"The adapter is partial: its config calls for {first_few(absent)}, which its weights lack. "
                "Save it again, whole; or, if it was trained on another model, name that with --base."
            )
        if merger.is_untrained():
            raise InputError(
                f"{self.weights_file} is untrained: it has no effect. Use a checkpoint from later in training."
            )

        tensors, stored_name = self._in_the_base_files_names(merge, layout)
        before = {
            stored_name[name]: original
            for name, tensor in merge.tensors.items()
            if (original := merger.base.get(name)) and original.shape == tensor.shape and name != merge.rescaled
        }
        skipped = adapter.skipped | self._skipped(tensors, layout, adapter)
        reach = [token for indices, _ in merger.token_rows.values() for token in indices]
        plan = self._plan(method.title(config), layout, tensors, {}, reach, untied=merge.untied)
        return replace(plan, source_tensors=[*self.base, *self.own], skipped=skipped, before=before)

    def through_peft(self, reason: str) -> Plan:
        log.warning(f"peft merges this adapter ({reason}) in memory: neither bounded in memory nor byte-reproducible.")
        require_memory(2 * 4 * sum(tensor.size for tensor in self.base.values()), "Merging with peft", "")
        replaced = (self.adapter.saved | self.adapter.in_place).items()
        whole = {name: tensor for name, tensor in replaced if name.endswith((".weight", ".bias"))}
        layout = self._ask_model(AdapterTensors(self.adapter.parts, in_place=whole))
        folder = self.request.fetcher.scratch / "merged"
        with step("Merging with peft"):
            config_changes, untied = TORCH.call(merge_in_memory, self._trained(layout), folder)
        tensors, config = read_folder(folder), self.config
        title = METHODS[config.peft_type].title(config) if config.peft_type in METHODS else config.peft_type
        plan = self._plan(title, layout, tensors, config_changes, [], untied=untied)
        pairs = counterparts(tensors, self.base).items()
        before = {name: self.base[old] for name, old in pairs if self.base[old].shape == tensors[name].shape}
        # peft itself accounts for the tensors here: loading refuses any that is left over or missing.
        return replace(plan, before=before, reproducible=False)

    def _refuse_stray_modules(self) -> None:
        if stray := [
            m for m in self.adapter.parts if self.config.targets(m) is False and not self.config.ensure_weight_tying
        ]:
            raise InputError(
                f"The adapter has weights for {first_few(stray)}, which its config does not target, so peft would "
                f"ignore them. Use the {CONFIG_NAME} that was saved with these weights."
            )

    def _ask_model(self, adapter: AdapterTensors) -> Layout:
        trust = self.request.trust_remote_code and "auto_map" in self.base_config
        task_class = TASKS.get(self.config.task_type or "", (None,))[0]
        if trust:
            own_classes = sorted((name for name in self.base_config["auto_map"] if "Model" in name), reverse=True)
            names = [task_class, *own_classes]
        else:
            names = [self.config.auto_mapping.get("base_model_class"), task_class, stated_class(self.base_config)]
            names += ["AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification"]
        candidates = [StockClass(str(name), trust) for name in dict.fromkeys(names) if name]
        folder = self.base_files["config.json"].parent
        with step("Asking transformers how the base is laid out"):
            return TORCH.call(
                layout_from_model, folder, candidates, list(self.base), adapter.weight_names(), implied_rows(adapter)
            )

    def _in_the_base_files_names(self, merge: Merge, layout: Layout) -> tuple[dict[str, LazyTensor], dict[str, str]]:
        """The release's tensors, and its name for each of the model's. The base's spelling is kept where it can be."""
        stored_name = {name: name for name in merge.tensors} | layout.on_disk
        is_new_class = layout.class_name != stated_class(self.base_config)
        if is_new_class or merge.tensors.keys() - layout.on_disk.keys():
            # New tensors have the model's names, and older loaders cannot mix those with names that lack its prefix.
            pairs = counterparts(layout.on_disk.values(), layout.on_disk)
            stored_name |= {name: name for name, disk_name in layout.on_disk.items() if pairs.get(disk_name) == name}
        moved = {disk_name: stored_name[name] for name, disk_name in layout.on_disk.items()}
        dropped = layout.unused_on_disk if is_new_class else ()
        tensors = {moved.get(name, name): tensor for name, tensor in self.base.items() if name not in dropped}
        return tensors | {stored_name[name]: tensor for name, tensor in merge.tensors.items()}, stored_name

    def _skipped(self, tensors: Tensors, layout: Layout, adapter: AdapterTensors) -> dict[str, str]:
        tied = {name for group in layout.ties for name in group}
        replaced = adapter.saved.keys() | adapter.in_place.keys()
        of_tied = [
            tensor
            for name in tied
            for module in [name.removesuffix(".weight")]
            for tensor in (
                adapter.saved.get(name),
                adapter.in_place.get(name),
                adapter.tokens.get(module),
                *adapter.parts.get(module, {}).values(),
            )
        ]
        rules = {
            "not a part of the adapter's class": layout.unused_on_disk,
            "replaced by the adapter": [disk for name, disk in layout.on_disk.items() if name in replaced],
            "the same as a tied tensor": [
                *(layout.on_disk[name] for name in tied & layout.on_disk.keys()),
                *(key for tensor in of_tied if tensor for key in tensor.sources),
            ],
            "peft's second copy of a saved module": [
                key for name in adapter.saved.keys() & adapter.in_place.keys() for key in adapter.in_place[name].sources
            ],
        }
        used = {source for tensor in tensors.values() for source in tensor.sources}
        return {name: rule for rule, names in reversed(rules.items()) for name in names if name not in used}

    def _trained(self, layout: Layout) -> Trained:
        folder, config_file = self.base_files["config.json"].parent, self.own_files[CONFIG_NAME]
        switched_on = tuple(self.config.switched_on())
        return Trained(folder, layout.stock, layout.config_changes, config_file, self.weights_file, switched_on)

    def _plan(
        self,
        method: str,
        layout: Layout,
        tensors: dict[str, LazyTensor],
        config_changes: dict[str, Any],
        reach: list[int],
        *,
        untied: bool,
    ) -> Plan:
        carried = carried_files(self.base_files, self.own_files)
        config = describe.merged_config(self.base_config, layout, self.request.recipe, self.own_files, untied=untied)
        config |= config_changes
        unchanged = read_text(self.base_files["config.json"]).encode()
        files = carried | {
            "config.json": unchanged if config == self.base_config else json_bytes(config, sort_keys=False)
        }

        usual = main_dtype(self.base)
        stored_as = {name: self.base[old].dtype for name, old in counterparts(tensors, self.base).items()}
        dtypes = {name: stored_as.get(name, usual if is_float(t.dtype) else t.dtype) for name, t in tensors.items()}
        old_size = self.base_config.get("vocab_size") or 0
        added = range(old_size, layout.config_changes.get("vocab_size", 0)) if old_size else ()
        readmes = (self.base_files.get("README.md"), self.own_files.get("README.md"))
        has_tokenizer = bool({"tokenizer.json", *VOCABULARIES} & self.own_files.keys())
        same_class = layout.class_name == stated_class(self.base_config)
        return Plan(
            family="adapter",
            tensors=tensors,
            dtypes=dtypes,
            files=files,
            source_tensors=(),
            skipped={},
            card=describe.card_facts(
                method, layout, config, self.base_id, readmes, files, same_class=same_class, untied=untied
            ),
            loader=Loader(
                library="transformers", name=layout.stock.name, trust_remote_code=layout.stock.trust_remote_code
            ),
            proof=AdapterProof(
                self._trained(layout), (*reach, *added), self.config.changes_base, carried, has_tokenizer
            ),
            inferred={"method": method, "class": layout.class_name},
        )
