"""In a worker: gathers the facts that verification compares, which decide a model's behaviour but show in no logits."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.checkpoints.tree import LocalTree
from hubtool.common.files import read_json, sha256_of
from hubtool.common.frameworks import transformers
from hubtool.common.privacy import without_private_values
from hubtool.models.chat_template import ANSWER, ANSWERED_TURN
from hubtool.models.side_files import has_tokenizer, loaded_files, tokenizer_template
from hubtool.models.tokenizer_files import code_files
from hubtool.tensors.lazy import Array

SETTINGS, GENERATION, STOP_TOKENS, PREPROCESSING = "settings", "generation settings", "stop tokens", "preprocessing"
VOCABULARY, SPECIAL_TOKENS, TOKEN_IDS, CHAT_TEMPLATE = "vocabulary", "special tokens", "token ids", "chat template"
PROCESSOR_TEMPLATE, LABELS = "processor's chat template", "labels"
TOKENIZER_FACTS = (VOCABULARY, SPECIAL_TOKENS, TOKEN_IDS, CHAT_TEMPLATE)

AWKWARD_TEXTS = (
    "The Quick brown fox DOESN'T jump; it's 1949, or 3.14159 × 1234567.",
    "  two spaces,\ta tab\n\nand lines  \r\n",
    "Zoë's café, naïve Ångström, straße",
    "今天天气很好。こんにちは 안녕 Привет مرحبا",
    "def f(x):\n    return x**2  # 🙂👍🏽",
)
CONVERSATIONS = {
    "one turn": [{"role": "user", "content": "Hello?"}],
    "several turns": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": " Two plus two? "},
        {"role": "assistant", "content": "Four."},
        {"role": "user", "content": "Why?"},
    ],
}

PROSE = (
    "The ferry left the harbour shortly after dawn, and most of the passengers went below to look for coffee. "
    "By the time it reached the island, the wind had dropped and the water was so clear that the children could "
    "count the stones on the bottom. Their teacher explained that the tide is caused by the pull of the moon, and "
    "asked them to write down three things that they had seen on the way."
)

# Keys that steer training or saving, or that verification judges in another way: ties by the weights, and special
# tokens' ids by the stop tokens and the tokenizer.
_NOT_BEHAVIOUR = re.compile(
    r"_.*|.*_version|(torch_)?dtype|architectures|auto_map|use_cache|quantization_config|gradient_checkpointing"
    r"|.*(dropout|pdrop|layerdrop)(_prob|_rate|_ratio)?|initializer_.*|init_std|unsloth_.*|name_or_path|label2id"
    r"|output_(attentions|hidden_states|router_logits)|return_dict|tie_word_embeddings|scale_decoder_outputs"
    r"|(bos|eos|pad)_token_id|processor_class"
)
# What `generate` takes for a setting that is not given. Some tools write these out.
_GENERATION_DEFAULTS = {
    **dict.fromkeys(("do_sample", "early_stopping"), False),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "length_penalty"), 1.0),
    **{"num_beams": 1, "num_return_sequences": 1, "top_k": 50, "min_length": 0, "no_repeat_ngram_size": 0},
}
_TOKEN_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_PICTURE_SIZES = ("size", "crop_size", "pad_size")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def _behaviour_in(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _behaviour_in(value) if isinstance(value, dict) and key != "id2label" else value
        for key, value in values.items()
        if steers_behaviour(key)
    }


def steers_behaviour(key: str) -> bool:
    return not _NOT_BEHAVIOUR.fullmatch(key)


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return _behaviour_in(json.loads(json.dumps(values, default=str)))


def reads_padding(class_name: str) -> bool:
    """Whether the class reads the pad token: as CTC's blank, or to find the last token for a decoder to classify."""
    return class_name.endswith(("ForSequenceClassification", "ForCTC"))


def settings_of(model: Any) -> dict[str, Any]:
    settings = _plain(model.config.to_dict())
    if reads_padding(type(model).__name__):
        settings["pad_token_id"] = getattr(model.config.get_text_config(), "pad_token_id", None)
    return settings


def generation_config_in(file: Path | None, model: Any) -> Any:
    if file is not None and file.is_file():
        return transformers.GenerationConfig.from_pretrained(file.parent)
    return transformers.GenerationConfig.from_model_config(model.config)


def token_list(ids: int | Sequence[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def generation_facts(generation: Any) -> dict[str, Any]:
    settings = without_private_values(_plain(generation.to_dict()))
    settings |= {key: default for key, default in _GENERATION_DEFAULTS.items() if settings.get(key) is None}
    return {GENERATION: settings, STOP_TOKENS: sorted(set(token_list(generation.eos_token_id)))}


_last_tokenizer: dict[object, Any] = {}


def load_tokenizer(folder: Path, config: Any, *, trust_remote_code: bool, **settings: Any) -> Any:
    """Returns the folder's tokenizer, or None if it has none, where transformers would make up an empty one."""
    tree = LocalTree(folder)
    names = [name for name in (*loaded_files(tree), *code_files(tree)) if name != "generation_config.json"]
    if not has_tokenizer(names) and "tokenizer_config.json" not in names:
        return None
    # A release mostly has its source's very files, and a large tokenizer takes a second to load.
    hashes = tuple((name, sha256_of(folder / name)) for name in names)
    key = (hashes, type(config), getattr(config, "tokenizer_class", None), trust_remote_code, repr(settings))
    if key not in _last_tokenizer:
        _last_tokenizer.clear()
        _last_tokenizer[key] = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code, **settings
        )
    return _last_tokenizer[key]


def texts_for(tokenizer: Any) -> tuple[str, ...]:
    """Returns awkward texts and some of the tokenizer's own words and special tokens, or () without a tokenizer."""
    if tokenizer is None:
        return ()
    words = tokenizer.convert_ids_to_tokens(list(range(0, len(tokenizer), len(tokenizer) // 12 + 1)))
    added = list(tokenizer.get_added_vocab())[-8:]
    return (*AWKWARD_TEXTS, " ".join(word for word in words if isinstance(word, str)), "a".join(["", *added, ""]))


def prose_in_place_of(inputs: dict[str, Array], folder: Path) -> dict[str, Array]:
    """Returns a paragraph's ids in place of seeded ones, if the inputs are only text and the folder has a tokenizer."""
    if inputs.keys() != {"input_ids", "attention_mask"} or not (folder / "tokenizer.json").is_file():
        return inputs
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    ids = np.array([tokenizer(PROSE)["input_ids"][: inputs["input_ids"].shape[1]]])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def tokenizer_facts(tokenizer: Any, texts: Sequence[str]) -> dict[str, Any]:
    if tokenizer is None:
        return dict.fromkeys(TOKENIZER_FACTS)
    facts = {
        VOCABULARY: tokenizer.get_vocab(),
        SPECIAL_TOKENS: {role: token for role in _TOKEN_ROLES if (token := getattr(tokenizer, f"{role}_token"))},
        TOKEN_IDS: {text: _ids(tokenizer, text) for text in texts},
        CHAT_TEMPLATE: None,
    }
    if tokenizer.chat_template:
        rendered = {name: _rendered(tokenizer, turns, ask=True) for name, turns in CONVERSATIONS.items()}
        facts[CHAT_TEMPLATE] = {"source": tokenizer.chat_template} | {n: text for n, text in rendered.items() if text}
    return facts


def _ids(tokenizer: Any, text: str) -> list[int] | str:
    try:
        return list(tokenizer(text)["input_ids"])
    except Exception as error:  # one with no unknown token, or that wants more than text, must fail on both sides
        return type(error).__name__


def _rendered(tokenizer: Any, turns: list[dict[str, str]], *, ask: bool) -> str | None:
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=ask))
    except Exception:  # a template may refuse a system message, and raises what it likes
        return None


def with_end_of_turn(tokenizer: Any, stop_tokens: list[int]) -> list[int]:
    """Returns the stop tokens, with the one that ends an answer in the chat template if none of them does."""
    text = _rendered(tokenizer, ANSWERED_TURN, ask=False) if tokenizer is not None and tokenizer.chat_template else None
    if not text or ANSWER not in text:
        return stop_tokens
    added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    ends = [
        index
        for index in tokenizer(text.rpartition(ANSWER)[2], add_special_tokens=False)["input_ids"]
        if index in added
    ]
    return stop_tokens if set(ends) & set(stop_tokens) else [*stop_tokens, *ends[:1]]


def processor_template_in(files: Mapping[str, Path]) -> object:
    """Returns the processor's chat template. The older chat_template.json wins over the tokenizer's template."""
    if "chat_template.json" in files:
        return read_json(files["chat_template.json"]).get("chat_template")
    return tokenizer_template(files)


def preprocessing_in(files: Mapping[str, Path], config: Any) -> dict[str, Any] | None:
    """Returns the processor's settings. Versions of transformers keep them in two places, and the nested one wins."""
    found: dict[str, Any] = {}
    paths = [files[name] for name in PROCESSOR_FILES if name in files and files[name].is_file()]
    for path in paths:
        values = without_private_values(read_json(path))
        nested = [values.pop(key) for key in ("image_processor", "feature_extractor") if key in values]
        found = (nested[0] if nested else found) | values
    # The classes have been renamed, so their names are left out.
    kept = {key: value for key, value in _plain(found).items() if not key.endswith(("_type", "mel_filters"))}
    sizes = {key: _picture_size(key, kept[key], paths[0].parent, config) for key in _PICTURE_SIZES if kept.get(key)}
    return {key: value for key, value in kept.items() if value is not None} | sizes or None


def _picture_size(key: str, stated: Any, folder: Path, config: Any) -> str:
    """Returns a size with each side named. Only the class knows if a number is a square or the shortest edge."""
    if not isinstance(stated, dict):
        with suppress(ImportError, OSError, ValueError, TypeError, AttributeError):  # then it must be spelt alike
            processor = transformers.AutoImageProcessor.from_pretrained(folder, config=config, trust_remote_code=False)
            stated = dict(getattr(processor, key))
    if not isinstance(stated, dict):
        return str(stated)
    return ", ".join(f"{side} {length}" for side, length in sorted(stated.items()) if length is not None)
