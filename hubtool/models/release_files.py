"""A release's small files, with the tokenizer, the config and the generation config made to agree."""

import copy
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from hubtool.checkpoints.tree import FetchedTree
from hubtool.common.errors import InputError, first_few
from hubtool.common.files import json_bytes, read_json, read_text
from hubtool.common.privacy import without_private_values
from hubtool.common.progress import log
from hubtool.models import older_sentences
from hubtool.models.behaviour import reads_padding, token_list
from hubtool.models.chat_template import tokens_after_an_answer
from hubtool.models.older_readers import config_for_both_versions, tokenizer_settings_for_both_versions
from hubtool.models.settings import GENERATION_KEYS, generation_changes, overlaid, text_part
from hubtool.models.side_files import carried_paths, content_of, has_tokenizer, sets_tokenizer, tokenizer_template
from hubtool.models.tokenizer_files import code_files
from hubtool.models.vocabulary import Vocabulary, read_vocabulary
from hubtool.recipes.schema import Recipe

_GENERATION, _TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
_GENERATES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel", "EncoderDecoderModel")
_PADDED_TO = 8  # an embedding that is only padded for speed has a multiple of this many rows
_PROCESSOR_CONFIG = "processor_config.json"
# Each part's key in that file, which overrules the part's own file.
_PROCESSOR_PARTS = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}


def release_files(
    config: dict[str, Any],
    class_name: str,
    recipe: Recipe,
    own_files: Mapping[str, Path],
    base_files: Mapping[str, Path],
    tensor_names: Collection[str],
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Returns the final config and the content of every small file. A file that needs no change keeps its bytes."""
    paths, config = carried_paths(base_files, own_files), copy.deepcopy(config)
    code = code_files(FetchedTree(paths), {"config.json": config})
    paths = {name: path for name, path in paths.items() if name in code or not name.endswith(".py")}
    saved = without_private_values(read_json(paths[_GENERATION])) if _GENERATION in paths else None
    stated = text_part(config) | config
    as_found = saved or {key: stated[key] for key in GENERATION_KEYS if stated.get(key) is not None}
    generation = overlaid(as_found | generation_changes(config, own_files, base_files), recipe.generation)
    generates = class_name.endswith(_GENERATES) or saved is not None
    if recipe.generation and not generates:
        raise InputError(f"{class_name} does not generate, so [generation] would do nothing. Remove it.")

    is_own = sets_tokenizer(own_files)
    if is_own or reads_padding(class_name):
        vocabulary = read_vocabulary(paths)
        if reads_padding(class_name) and "pad_token_id" not in recipe.config:
            _agree_on_padding(config, vocabulary)
        if is_own and generates and not reads_padding(class_name) and "eos_token_id" not in recipe.generation:
            _agree_on_stopping(config, generation, vocabulary)
        if is_own and has_tokenizer(base_files) and not class_name.endswith("ForCTC"):
            _refuse_tokens_without_rows(config, vocabulary, base_files)
    if not is_own and base_files:
        _check_inherited_tokenizer(config, class_name, base_files)
    if generates and not reads_padding(class_name) and "eos_token_id" not in recipe.generation:
        _stop_at_the_end_of_a_turn(generation, paths)

    files = dict(content_of(name, path) for name, path in paths.items()) | processor_files(paths, own_files)
    if generation != as_found:
        # With this mark, transformers would make the generation config from config.json again.
        generation.pop("_from_model_config", None)
        files[_GENERATION] = json_bytes(generation, sort_keys=False)
    if _TOKENIZER_CONFIG in files:
        settings = json.loads(files[_TOKENIZER_CONFIG])
        for_both = tokenizer_settings_for_both_versions(
            settings, lambda: json.loads(files.get("tokenizer.json", "{}")), generates=generates
        )
        files |= {_TOKENIZER_CONFIG: json_bytes(for_both, sort_keys=False)} if for_both != settings else {}
    files |= older_sentences.files_for_both_versions(files)
    config = config_for_both_versions(config, tensor_names) | older_sentences.config_for_both_versions(config, files)
    originals = [taken["config.json"] for taken in (base_files, own_files) if "config.json" in taken]
    same = next((path for path in originals if read_json(path) == config), None)
    files["config.json"] = read_text(same).encode() if same else json_bytes(config, sort_keys=False)
    return config, files


def _set_token_id(config: dict[str, Any], key: str, value: int) -> None:
    text_part(config)[key] = value
    if key in config:
        config[key] = value


def _agree_on_padding(config: dict[str, Any], vocabulary: Vocabulary) -> None:
    pad = vocabulary.id_of("pad")
    if pad is not None and text_part(config).get("pad_token_id") != pad:
        log.info(f"Setting pad_token_id to {pad}, which is the tokenizer's {vocabulary.roles['pad']}")
        _set_token_id(config, "pad_token_id", pad)


def _agree_on_stopping(config: dict[str, Any], generation: dict[str, Any], vocabulary: Vocabulary) -> None:
    end, stops = vocabulary.id_of("eos"), token_list(generation.get("eos_token_id"))
    if end is not None and end not in stops:
        log.info(f"Generation will also stop at the tokenizer's end token, {vocabulary.roles['eos']} ({end})")
        generation["eos_token_id"] = [end, *stops] if stops else end
        _set_token_id(config, "eos_token_id", end)


def _stop_at_the_end_of_a_turn(generation: dict[str, Any], files: Mapping[str, Path]) -> None:
    """A model that was taught to chat ends its answer as the template does, and a base model does not stop there."""
    stops = token_list(generation.get("eos_token_id"))
    ends = tokens_after_an_answer(files)
    if ends and not set(ends.values()) & set(stops):
        token, index = next(iter(ends.items()))
        log.info(f"Generation will also stop at {token} ({index}), with which the chat template ends an answer")
        generation["eos_token_id"] = [*stops, index]


def _refuse_tokens_without_rows(config: dict[str, Any], vocabulary: Vocabulary, base_files: Mapping[str, Path]) -> None:
    rows = text_part(config).get("vocab_size")
    if isinstance(rows, int) and vocabulary.size > rows:
        in_base = read_vocabulary(base_files).ids
        if added := [token for token, index in vocabulary.ids.items() if index >= rows and token not in in_base]:
            raise InputError(
                f"The tokenizer has gained {first_few(added)}, but the embedding has only {rows} rows, so the model "
                "would crash on them. Save the resized embedding too (save_embedding_layers=True) or, if they were "
                "never used, take the base's tokenizer: --set 'ignore=tokenizer*,*tokens*.json,vocab*,merges.txt'"
            )


def _check_inherited_tokenizer(config: dict[str, Any], class_name: str, base_files: Mapping[str, Path]) -> None:
    old, new = (text_part(each).get("vocab_size") for each in (read_json(base_files["config.json"]), config))
    if old != new and has_tokenizer(base_files):
        change = f"Training changed the vocabulary from {old} to {new} tokens, and its tokenizer was not saved"
        if class_name.endswith("ForCTC"):
            raise InputError(
                f"{change}. The base model's tokenizer would give the wrong characters, so save yours beside the "
                "weights."
            )
        is_padding = isinstance(new, int) and isinstance(old, int) and (new < old or new % _PADDED_TO == 0)
        if not is_padding:
            raise InputError(
                f"{change}. The base model's tokenizer lacks the new tokens, so save yours beside the weights."
            )
        log.warning(
            f"{change}, so the release has the base model's tokenizer. If you changed it, save it beside the weights."
        )


def processor_files(carried: Mapping[str, Path], own: Mapping[str, Path]) -> dict[str, bytes]:
    """Returns the processor files that the release needs instead of the carried ones, or beside them."""
    files = {}
    if _PROCESSOR_CONFIG in carried and _PROCESSOR_CONFIG not in own:
        settings = without_private_values(read_json(carried[_PROCESSOR_CONFIG]))
        saved = [part for part, name in _PROCESSOR_PARTS.items() if part in settings and name in own]
        # Pictures and sounds share a file's name, and the file says which it is for.
        replaced = [part for part in saved if f"{part}_type" in read_json(own[_PROCESSOR_PARTS[part]])] or saved
        if replaced:
            kept = {key: value for key, value in settings.items() if key not in replaced}
            files[_PROCESSOR_CONFIG] = json_bytes(kept, sort_keys=False)
    is_processor = any(name.endswith(_PROCESSOR_CONFIG) for name in carried)
    has_template_file = bool(carried.keys() & {"chat_template.jinja", "chat_template.json"})
    if is_processor and not has_template_file and isinstance(template := tokenizer_template(own), str):
        files["chat_template.jinja"] = template.encode()  # a processor does not look in the tokenizer's settings
    return files
