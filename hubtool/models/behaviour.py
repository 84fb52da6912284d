"""In a worker: what decides a model's behaviour and shows in no logits, as facts for the gate to compare."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hubtool.runtime.frameworks import transformers

SETTINGS, GENERATION, STOP_TOKENS, PREPROCESSING = "settings", "generation settings", "stop tokens", "preprocessing"
VOCABULARY, SPECIAL_TOKENS, TOKEN_IDS, CHAT_TEMPLATE = "vocabulary", "special tokens", "token ids", "chat template"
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
# Keys that steer training or saving, or that the gate judges in another way: ties by the weights, and special
# tokens' ids by the stop tokens and the tokenizer.
_NOT_BEHAVIOUR = re.compile(
    r"_.*|.*_version|(torch_)?dtype|architectures|auto_map|use_cache|quantization_config|gradient_checkpointing"
    r"|.*(dropout|pdrop|layerdrop)(_prob|_rate|_ratio)?|initializer_.*|init_std|unsloth_.*|name_or_path|label2id"
    r"|output_(attentions|hidden_states|router_logits)|return_dict|tie_word_embeddings|scale_decoder_outputs"
    r"|(bos|eos|pad)_token_id|processor_class"
)
_TOKEN_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def _behaviour_in(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _behaviour_in(value) if isinstance(value, dict) and key != "id2label" else value
        for key, value in values.items()
        if not _NOT_BEHAVIOUR.fullmatch(key)
    }


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return _behaviour_in(json.loads(json.dumps(values, default=str)))


def reads_padding(class_name: str) -> bool:
    """A decoder classifies at the last token that is not padding, and a CTC head takes padding as its blank."""
    return class_name.endswith(("ForSequenceClassification", "ForCTC"))


def settings_of(model: Any) -> dict[str, Any]:
    settings = _plain(model.config.to_dict())
    if reads_padding(type(model).__name__):
        settings["pad_token_id"] = getattr(model.config.get_text_config(), "pad_token_id", None)
    return settings


def generation_config_in(folder: Path, model: Any) -> Any:
    if (folder / "generation_config.json").is_file():
        return transformers.GenerationConfig.from_pretrained(folder)
    return transformers.GenerationConfig.from_model_config(model.config)


def token_list(ids: int | Sequence[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def generation_facts(generation: Any) -> dict[str, Any]:
    return {GENERATION: _plain(generation.to_dict()), STOP_TOKENS: sorted(set(token_list(generation.eos_token_id)))}


def load_tokenizer(folder: Path, config: Any, *, trust_remote_code: bool) -> Any:
    """None where the folder has none. Given no files, transformers would make up an empty one."""
    if not any((folder / name).is_file() for name in _TOKENIZER_FILES) and not any(folder.glob("*vocab*")):
        return None
    return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trust_remote_code)


def tokenizer_facts(tokenizer: Any, texts: Sequence[str]) -> dict[str, Any]:
    if tokenizer is None:
        return dict.fromkeys(TOKENIZER_FACTS)
    vocabulary = tokenizer.get_vocab()
    return {
        VOCABULARY: vocabulary,
        SPECIAL_TOKENS: {role: token for role in _TOKEN_ROLES if (token := getattr(tokenizer, f"{role}_token"))},
        TOKEN_IDS: {text: _ids(tokenizer, text) for text in texts},
        CHAT_TEMPLATE: {"source": tokenizer.chat_template or ""},
    }


def _ids(tokenizer: Any, text: str) -> list[int] | str:
    try:
        return list(tokenizer(text)["input_ids"])
    except Exception as error:  # one with no unknown token, or that wants more than text, must fail on both sides
        return type(error).__name__


def preprocessing_in(folder: Path) -> dict[str, Any] | None:
    """Versions of transformers keep these settings in two places, and the nested one wins."""
    found: dict[str, Any] = {}
    for name in ("preprocessor_config.json", "processor_config.json"):
        if (folder / name).is_file():
            values = json.loads((folder / name).read_bytes())
            nested = [values.pop(key) for key in ("image_processor", "feature_extractor") if key in values]
            found = (nested[0] if nested else found) | values
    # A size may be spelt as a number or as a table, and the classes have been renamed.
    kept = {key: value for key, value in _plain(found).items() if not key.endswith(("_type", "mel_filters"))}
    return {key: sorted(set(_numbers(value))) if "size" in key else value for key, value in kept.items()} or None


def _numbers(value: Any) -> list[float]:
    if isinstance(value, dict | list):
        return [number for item in (value.values() if isinstance(value, dict) else value) for number in _numbers(item)]
    return [value] if isinstance(value, int | float) else []
