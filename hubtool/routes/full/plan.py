"""Plans the converted model of a full checkpoint, and its reference model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from hubtool.cards.carried import inherited_card
from hubtool.cards.transformers import ReleasedModel, card_facts
from hubtool.checkpoints.accounting import advice_to_ignore, is_ignored
from hubtool.checkpoints.checkpoint import Checkpoint, SecondReading
from hubtool.checkpoints.cross_check import cross_check
from hubtool.checkpoints.recording import notes_in
from hubtool.checkpoints.wrappers import Unwrapped, unwrap
from hubtool.common import extras
from hubtool.common.errors import InputError, first_few
from hubtool.common.files import read_json
from hubtool.common.progress import log, step
from hubtool.common.workers import TORCH
from hubtool.models.as_trained import AsTrained, StockReference
from hubtool.models.languages import language_of
from hubtool.models.layout import Layout, stated_class
from hubtool.models.older_readers import oldest_reader
from hubtool.models.release_files import release_files
from hubtool.models.sentences import is_module_file
from hubtool.models.settings import release_config, stored_as, trained_config
from hubtool.models.side_files import BERT4TORCH_CONFIG, sets_tokenizer
from hubtool.models.untying import untied
from hubtool.recipes.schema import Recipe
from hubtool.release.checks import Assumption
from hubtool.release.file_kinds import PROCESSOR_CONFIGS
from hubtool.routes.base import ConvertedModel
from hubtool.routes.finite import refusing_nan
from hubtool.routes.full.classes import ClassSearch, find_class, plain_decoder_layout
from hubtool.routes.full.weights import refuse_what_is_not_a_plain_model, stored_types, weights_to_store
from hubtool.routes.labels import agreed_labels
from hubtool.routes.language import with_language
from hubtool.runtimes.transformers import runtime_for
from hubtool.tensors.lazy import Tensors, main_dtype
from hubtool.verification.base import Expected

FRAMEWORKS = ("torch", "transformers")


@dataclass(frozen=True, kw_only=True)
class Sources:
    label: str
    checkpoint: Checkpoint
    is_saved_by_transformers: bool
    own_files: dict[str, Path]
    base_files: dict[str, Path]
    base_id: str | None
    trust_remote_code: bool


class _FoundLayout(NamedTuple):
    depth: int
    """The index of the naming that is the model's."""
    layout: Layout
    skipped_search: ClassSearch | None = None
    """The class search that was skipped, if the layout came from the files alone."""


def plan_full(recipe: Recipe, sources: Sources) -> ConvertedModel:
    recipe = _with_noted_class(recipe, sources)
    unwrapped = unwrap(sources.checkpoint, ema=recipe.ema, ignore=recipe.ignore)
    checkpoint = unwrapped.checkpoint
    refuse_what_is_not_a_plain_model(sources.label, checkpoint)
    refuse_other_weights(sources.label, checkpoint, recipe)
    base_config = read_json(sources.base_files["config.json"]) if sources.base_files else None
    trained = _trained_config(base_config, sources, recipe)
    found = _find_layout(_search(sources, unwrapped, trained, recipe))
    layout, naming = found.layout, unwrapped.namings[found.depth]
    if layout.head or not layout.class_name.endswith("Model"):
        sources = _without_the_bases_pooling(sources)
    if layout.class_name.endswith("Classification"):
        recipe = _with_saved_labels(recipe, checkpoint, layout, trained)
    is_class_inferred = layout.is_new_to(trained)
    if is_class_inferred:
        log.info(f"The tensors fit {layout.class_name}, so the model is taken to be of that class")
    if not found.depth and "architectures" not in recipe.config:
        _refuse_lightnings_own_layers(sources.label, checkpoint, layout)

    weights = weights_to_store(naming, layout, trained)
    tensors = {name: refusing_nan(tensor, name) for name, tensor in weights.naming.tensors.items()}
    dtypes = stored_types(tensors, checkpoint, trained)
    as_trained = release_config(untied(trained) if weights.is_untied else trained, layout, recipe)
    dtype = recipe.dtype or main_dtype({name: replace(t, dtype=dtypes[name]) for name, t in tensors.items()}).name
    if dtype != (as_trained.get("dtype") or as_trained.get("torch_dtype") or "float32"):
        as_trained = stored_as(as_trained, dtype)
    language = language_of(as_trained, layout.class_name, recipe, sources.own_files, sources.base_files)
    recipe = language.applied_to(recipe)
    config, files = release_files(as_trained, layout.class_name, recipe, sources.own_files, sources.base_files, tensors)
    if "vocab_size" in config and not sets_tokenizer(files):
        log.warning("The release has no tokenizer. To take the base model's, pass that with --base.")

    runtime, loader_record = runtime_for(layout.stock, files)
    released = ReleasedModel(
        class_name=layout.class_name,
        loader=loader_record,
        config=config,
        files=files,
        has_class_of_base=layout.class_name == stated_class(base_config or trained),
        oldest_reader=oldest_reader(config, tensors),
        has_seen_pictures=any(name in sources.own_files for name in PROCESSOR_CONFIGS),
    )
    card = card_facts(
        released,
        inherited_card(sources.own_files, sources.base_files, sources.base_id, recipe),
        "full.md.jinja",
        method=None,
        is_averaged=unwrapped.is_averaged,
        inferred_class=layout.class_name if is_class_inferred else None,
        lacks_pooler=bool(layout.stock.may_lack),
        trained_apart=weights.is_untied,
    )
    model = AsTrained(
        stock=layout.stock,
        tensors=naming.tensors,
        config=as_trained,
        own_files=sources.own_files,
        base_files=sources.base_files,
        recipe=recipe,
    )
    converted = ConvertedModel(
        family="transformers",
        tensors=tensors,
        dtypes=dtypes,
        files=files,
        source_tensors=checkpoint.tensors,
        skipped=weights.naming.skipped,
        card=card,
        loader_record=loader_record,
        reference=CrossCheckedReference(model, checkpoint.tensors, checkpoint.second_readings, found.skipped_search),
        runtimes=(runtime,),
        bert4torch_config=sources.own_files.get(BERT4TORCH_CONFIG),
        inferred={"class": layout.class_name, "checkpoint": checkpoint.format},
        assumptions=(_assumed_class(layout.class_name),) if is_class_inferred else (),
    )
    return with_language(converted, language, config.get("model_type"))


def _assumed_class(name: str) -> Assumption:
    text = f"it was trained as {name}, which was chosen from the tensors' names"
    return Assumption(text, f"State it with --set config.architectures={name}, or record outputs in training.")


def _with_noted_class(recipe: Recipe, sources: Sources) -> Recipe:
    """Returns the recipe with the class that the recorder saw, if no saved config names one."""
    notes = notes_in(sources.own_files)
    if not notes or not notes.is_stock_class or "config.json" in sources.own_files:
        return recipe
    return recipe.model_copy(update={"config": {"architectures": [notes.class_name]} | recipe.config})


def _without_the_bases_pooling(sources: Sources) -> Sources:
    """Drops the base's sentence-transformers files, which a model with a head does not use."""
    files = sources.base_files
    return replace(sources, base_files={name: files[name] for name in files if not is_module_file(name, files)})


def _with_saved_labels(recipe: Recipe, checkpoint: Checkpoint, layout: Layout, config: dict[str, Any]) -> Recipe:
    classes = layout.size_changes.get("num_labels") or len(config.get("id2label") or ()) or 2
    return recipe.model_copy(update={"labels": agreed_labels(recipe.labels, checkpoint, classes, {})})


def refuse_other_weights(label: str, checkpoint: Checkpoint, recipe: Recipe) -> None:
    if others := [key for key in checkpoint.others if not is_ignored(key, recipe.ignore)]:
        raise InputError(
            f"{label} also holds weights under {first_few(others)}, which may be a part of the trained model. "
            f"If they are not, say so: {advice_to_ignore(others)}"
        )


def _trained_config(base: dict[str, Any] | None, sources: Sources, recipe: Recipe) -> dict[str, Any]:
    """Returns the model's config. The base's counts only if the checkpoint has none of its own."""
    config = trained_config(base, sources.own_files, recipe)  # which refuses a base of another type
    if "config.json" in sources.own_files and "model_type" in read_json(sources.own_files["config.json"]):
        config = trained_config(None, sources.own_files, recipe)
    config.pop("quantization_config", None)  # of a base that was published quantized
    stated = config["architectures"] if isinstance(config.get("architectures"), str) else stated_class(config)
    if stated:
        config["architectures"] = [stated.removeprefix("FSDP")]  # FSDP renames the class that it wraps
    return config


def _refuse_lightnings_own_layers(label: str, checkpoint: Checkpoint, layout: Layout) -> None:
    if "pytorch-lightning_version" in checkpoint.saved:
        raise InputError(
            f"The Lightning module in {label} put its layers together itself, so its outputs depend on its own code. "
            f"If that computes what {layout.class_name} does, pass --set config.architectures={layout.class_name}"
        )


def _search(sources: Sources, unwrapped: Unwrapped, config: dict[str, Any], recipe: Recipe) -> ClassSearch:
    namings = [{name: tensor.shape for name, tensor in naming.tensors.items()} for naming in unwrapped.namings]
    if not any(all(shape) for shape in namings[0].values() if len(shape) > 1):
        raise InputError(
            f"{sources.label} holds no matrices, as happens when a sharded (ZeRO-3 or FSDP) model is saved without "
            "gathering it. Pass the trainer's own checkpoint folder, with every rank's files."
        )
    is_own = sources.is_saved_by_transformers and "config.json" in sources.own_files
    return ClassSearch(
        label=sources.label,
        folder=(sources.base_files or sources.own_files)["config.json"].parent,
        config=config,
        namings=namings,
        is_class_known=is_own or "architectures" in recipe.config,
        trust_remote_code=sources.trust_remote_code,
    )


def _find_layout(search: ClassSearch) -> _FoundLayout:
    for depth, shapes in enumerate(search.namings):
        if layout := plain_decoder_layout(search.config, shapes):
            return _FoundLayout(depth, layout, replace(search, namings=[shapes], is_class_known=True))
    extras.require("transformers", FRAMEWORKS, "Finding this model's class")
    with step("Reading the model's structure in transformers"):
        return _FoundLayout(*TORCH.call(find_class, search))


@dataclass(frozen=True)
class CrossCheckedReference(StockReference):
    """The stock class on the source's tensors, once a second reading has given the same values."""

    saved: Tensors
    second_readings: list[SecondReading]
    skipped_search: ClassSearch | None
    """A class search that planning skipped. It runs here, as loading silently ignores tensors that the class lacks."""

    def run(self) -> Expected:
        if self.skipped_search:
            find_class(self.skipped_search)
        claims = cross_check(self.saved, self.second_readings)
        expected = super().run()
        return replace(expected, checks=(*expected.checks, *claims))
