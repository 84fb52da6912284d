"""A transformers model as its trainer had it. A reference model reads it through transformers alone."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError, first_few, summary_of
from hubtool.common.files import json_among, read_text
from hubtool.common.progress import log
from hubtool.models import behaviour, sentences
from hubtool.models.input_search import run_on_some_input
from hubtool.models.inputs import what_inputs_cover
from hubtool.models.running import as_state, lazily_or_whole, load
from hubtool.models.settings import generation_changes
from hubtool.models.side_files import has_tokenizer, sets_tokenizer, tokenizer_template
from hubtool.models.stock import StockClass, read_config
from hubtool.models.vocabulary import spelling
from hubtool.recipes.schema import Recipe
from hubtool.tensors.lazy import Tensors
from hubtool.verification.base import Expected, LoadModel, NoBaseModel, Reference, Samples
from hubtool.verification.torch_run import fingerprints, watch_weights


@dataclass(frozen=True, kw_only=True)
class AsTrained:
    stock: StockClass
    tensors: Tensors
    config: dict[str, Any]
    """The result of `settings.release_config`, before it is made to agree with the tokenizer."""
    own_files: dict[str, Path]
    """The small files that training saved."""
    base_files: dict[str, Path] = field(default_factory=dict)
    recipe: Recipe

    def read_config(self) -> Any:
        folder = (self.base_files or self.own_files)["config.json"].parent
        config = read_config(folder, self.stock, self.config)
        class_name = (self.config.get("architectures") or [self.stock.name])[0]
        if behaviour.reads_padding(class_name) and "pad_token_id" not in self.recipe.config:
            pad = getattr(self._tokenizer(config), "pad_token_id", None)
            if pad is not None:
                config.get_text_config().pad_token_id = pad
                if "pad_token_id" in self.config:
                    config.pad_token_id = pad
        return config

    def load_as_base(self, *, whole: bool) -> Any:
        """Loads `tensors` that are a base model's. Raises if they do not fill the trained model's class."""
        state = as_state(self.tensors, whole=whole)
        model, absent = load(self.stock, self.read_config(), state, ignore_mismatched_sizes=True)
        if absent:
            raise NoBaseModel(f"it has no weights that fit {first_few(absent, 2)}")
        return model

    def observe(self, model: Any, trained_tokens: tuple[int, ...] = ()) -> Expected:
        """Runs the loaded model, and gathers every fact about it but its weights."""
        config = self.read_config()
        tokenizer = self._tokenizer(config)
        texts = behaviour.texts_for(tokenizer)
        watch_weights(model)
        inputs, run = run_on_some_input(model, self.base_files | self.own_files, trained_tokens)
        run = replace(run, facts=self._facts(model, config, tokenizer, texts))
        if sentences.MODULES in self.own_files.keys() | self.base_files.keys():
            files = self.own_files if sentences.MODULES in self.own_files else self.base_files | self.own_files
            run = sentences.with_embeddings(run, model, files, texts, trust_remote_code=self.stock.trust_remote_code)
        checks = what_inputs_cover(model, inputs)
        if tokenizer is None and has_tokenizer(self.own_files | self.base_files):
            checks.append("The tokenizer's files were copied, but it did not load, so it is unverified.")
        return Expected(Samples(inputs, texts, with_weights=True), run, checks=tuple(checks))

    def _tokenizer(self, config: Any) -> Any:
        files, settings = self.own_files, {}
        if not has_tokenizer(files):  # the base's, with whatever settings training saved for it
            files, settings = self.base_files, _tokenizer_settings(self.own_files)
        folder = next((path.parent for name, path in files.items() if has_tokenizer([name])), None)
        if folder is None:
            return None
        try:
            return behaviour.load_tokenizer(folder, config, trust_remote_code=self.stock.trust_remote_code, **settings)
        except Exception as error:  # it needs its own code, or a library that is not here
            log.warning(f"The tokenizer was not checked, as it does not load: {summary_of(error, 150)}")
            return None

    def _processor_template(self) -> object:
        """Returns the processor's chat template, or None if it has none apart from the tokenizer's."""
        keeps_the_bases = tokenizer_template(self.own_files) in (None, tokenizer_template(self.base_files))
        files = self.base_files | self.own_files if keeps_the_bases else self.own_files
        return behaviour.processor_template_in(files) if "chat_template.json" in files else None

    def _facts(self, model: Any, config: Any, tokenizer: Any, texts: tuple[str, ...]) -> dict[str, Any]:
        facts: dict[str, Any] = {behaviour.SETTINGS: behaviour.settings_of(model)}
        for files in (self.base_files, self.own_files):
            if preprocessing := behaviour.preprocessing_in(files, config):
                facts[behaviour.PREPROCESSING] = preprocessing
        if template := self._processor_template():
            facts[behaviour.PROCESSOR_TEMPLATE] = template
        if tokenizer is not None:
            facts |= {name: fact for name, fact in behaviour.tokenizer_facts(tokenizer, texts).items() if fact}
            rows = getattr(config.get_text_config(), "vocab_size", None)
            if rows and (beyond := [token for token, index in facts[behaviour.VOCABULARY].items() if index >= rows]):
                log.warning(f"The tokenizer has {first_few(sorted(beyond))}, beyond the model's {rows} tokens.")
        if model.can_generate():
            saved = (self.base_files | self.own_files).get("generation_config.json")
            generation = copy.deepcopy(behaviour.generation_config_in(saved, model))
            in_config = generation_changes(self.config, self.own_files, self.base_files)
            for key, value in (in_config | self.recipe.generation).items():
                setattr(generation, key, value)
            end = tokenizer.eos_token_id if tokenizer is not None and sets_tokenizer(self.own_files) else None
            if end is not None and "eos_token_id" not in self.recipe.generation:
                generation.eos_token_id = [end, *behaviour.token_list(generation.eos_token_id)]
            if "eos_token_id" not in self.recipe.generation:
                generation.eos_token_id = behaviour.with_end_of_turn(
                    tokenizer, behaviour.token_list(generation.eos_token_id)
                )
            facts |= behaviour.generation_facts(generation)
        return facts


def _tokenizer_settings(files: dict[str, Path]) -> dict[str, Any]:
    saved = json_among(files, "tokenizer_config.json")
    settings = {key: spelling(value) for key, value in saved.items() if key.endswith(("_token", "chat_template"))}
    if "chat_template.jinja" in files:
        settings["chat_template"] = read_text(files["chat_template.jinja"])
    return settings


@dataclass(frozen=True)
class StockReference(Reference):
    """The reference model of a full checkpoint: the model in the class that it was trained in."""

    model: AsTrained

    @property
    def title(self) -> str:
        return "the checkpoint in its own class"

    def run(self) -> Expected:
        def observe(whole: bool) -> Expected:
            model = self._load(whole=whole)
            expected = self.model.observe(model)
            return replace(expected, run=replace(expected.run, weights=fingerprints(model.state_dict())))

        return lazily_or_whole(self.model.tensors, observe)

    def loader(self) -> tuple[str, LoadModel]:
        return "transformers", self._load

    def _load(self, *, whole: bool) -> Any:
        stock = self.model.stock
        model, absent = load(stock, self.model.read_config(), as_state(self.model.tensors, whole=whole))
        if absent:
            raise InputError(
                f"{stock.name} needs {first_few(absent)}, which the checkpoint lacks. Save the whole model again."
            )
        return model
