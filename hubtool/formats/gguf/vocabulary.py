"""The tokenizer, the chat template, the stop tokens and the sampling defaults, as GGUF metadata."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import gguf

from hubtool.formats.derived import Files, settings_in
from hubtool.formats.gguf.pre_tokenizers import flattened, pre_tokenizer_name
from hubtool.formats.gguf.refusal import Unsupported
from hubtool.runtime.errors import InputError, first_few

_ROLES = ("bos", "eos", "pad", "unk")


def add_tokenizer(header: gguf.GGUFWriter, files: Files, vocab_size: int) -> None:
    if "tokenizer.json" not in files:
        raise InputError(
            "A GGUF file holds its tokenizer, and the source has no tokenizer.json. Save the tokenizer beside the "
            "weights, with AutoTokenizer.from_pretrained(...).save_pretrained(...)."
        )
    tokenizer, settings = settings_in(files, "tokenizer.json"), settings_in(files, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # only then does transformers read the older file
        settings |= settings_in(files, "special_tokens_map.json")
    header.add_tokenizer_model("gpt2")
    header.add_tokenizer_pre(pre_tokenizer_name(tokenizer))
    tokens = _tokens(tokenizer, settings, vocab_size)
    header.add_token_list([text for text, _ in tokens])
    header.add_token_types([kind for _, kind in tokens])
    merges = tokenizer["model"]["merges"]
    header.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    ids = {text: index for index, (text, _) in enumerate(tokens)}
    roles = {role: ids.get(_token_text(settings.get(f"{role}_token"))) for role in _ROLES}
    _add_special_tokens(header, roles, _surrounding_tokens(tokenizer), _stop_tokens(files, vocab_size))
    _add_chat_templates(header, files, settings)


def _tokens(tokenizer: Mapping[str, Any], settings: Mapping[str, Any], count: int) -> list[tuple[str, gguf.TokenType]]:
    known = {index: (text, gguf.TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    added = {token["id"]: token for token in tokenizer.get("added_tokens", [])}
    added |= {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    # transformers also makes a special token of an ordinary one that is given a role.
    for text in (_token_text(settings.get(f"{role}_token")) for role in _ROLES):
        if text in tokenizer["model"]["vocab"]:
            added.setdefault(tokenizer["model"]["vocab"][text], {"content": text, "special": True})
    for index, token in added.items():
        known[index] = token["content"], gguf.TokenType.CONTROL if token.get("special") else gguf.TokenType.USER_DEFINED
    if beyond := [text for index, (text, _) in known.items() if index >= count]:
        raise InputError(
            f"The model has {count} embeddings, and none for the tokenizer's {first_few(beyond)}. llama.cpp needs one "
            "for each token. Use the tokenizer that the model was trained with."
        )
    return [known.get(index) or (f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(count)]


def _token_text(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token or "")


def _surrounding_tokens(tokenizer: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """Returns the ids of the tokens that the tokenizer puts before and after a text, each None if there is none."""
    before: list[int] = []
    after: list[int] = []
    for step in flattened(tokenizer.get("post_processor"), "processors"):
        if step["type"] == "TemplateProcessing":
            side = before
            for piece in step["single"]:
                if "Sequence" in piece:
                    side = after
                else:
                    side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
        elif step["type"] != "ByteLevel":  # which only moves offsets
            raise Unsupported(f"its tokenizer ends with {step['type']}")
    if len(before) > 1 or len(after) > 1:
        raise Unsupported("its tokenizer puts several tokens before or after a text")
    return next(iter(before), None), next(iter(after), None)


def _generation(files: Files) -> dict[str, Any]:
    return settings_in(files, "generation_config.json" if "generation_config.json" in files else "config.json")


def _stop_tokens(files: Files, vocab_size: int) -> list[int]:
    stated = _generation(files).get("eos_token_id")
    return [token for token in ([stated] if isinstance(stated, int) else stated or []) if 0 <= token < vocab_size]


def _add_special_tokens(
    header: gguf.GGUFWriter, roles: dict[str, int | None], surrounding: tuple[int | None, int | None], stops: list[int]
) -> None:
    first, last = surrounding
    stops = list(dict.fromkeys(token for token in (last, roles["eos"], *stops) if token is not None))
    if not stops:  # llama.cpp would stop at token 11
        raise InputError("The source names no end token. Give eos_token_id under [generation] in the recipe.")
    slots = (header.add_eos_token_id, header.add_eot_token_id, header.add_eom_token_id)
    if len(stops) > len(slots):
        raise InputError(
            f"The model stops at the tokens {stops}, and a GGUF file can name {len(slots)}. "
            "Give the ones to keep as eos_token_id under [generation] in the recipe."
        )
    for add, token in zip(slots, stops, strict=False):
        add(token)
    # Without one, llama.cpp takes token 11, which is ordinary text.
    header.add_bos_token_id(next(token for token in (first, roles["bos"], stops[0]) if token is not None))
    for add, role in ((header.add_pad_token_id, "pad"), (header.add_unk_token_id, "unk")):
        if (index := roles[role]) is not None:
            add(index)
    header.add_add_bos_token(first is not None)
    header.add_add_eos_token(last is not None)


def chat_templates(files: Files, settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the chat templates by name. As in transformers, template files override tokenizer_config.json."""
    paths = {PurePosixPath(name).stem: name for name in files if name.startswith("additional_chat_templates/")}
    if "chat_template.jinja" in files:
        paths["default"] = "chat_template.jinja"
    if paths:
        return {name: files[path].decode("utf-8-sig").replace("\r\n", "\n") for name, path in paths.items()}
    stated = settings.get("chat_template") or []
    return {"default": stated} if isinstance(stated, str) else {each["name"]: each["template"] for each in stated}


def _add_chat_templates(header: gguf.GGUFWriter, files: Files, settings: Mapping[str, Any]) -> None:
    # One by one, because the library's call for several lists their names in another order on each run.
    templates = chat_templates(files, settings)
    header.add_chat_template(templates.pop("default", ""))
    for name in sorted(templates):
        header.add_string(gguf.Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name), templates[name])
    header.add_array(gguf.Keys.Tokenizer.CHAT_TEMPLATES, sorted(templates))


def add_sampling(header: gguf.GGUFWriter, files: Files) -> None:
    generation = _generation(files)
    for key, add in (
        ("temperature", header.add_sampling_temp),
        ("top_k", header.add_sampling_top_k),
        ("top_p", header.add_sampling_top_p),
        ("min_p", header.add_sampling_min_p),
        ("repetition_penalty", header.add_sampling_penalty_repeat),
    ):
        if generation.get(key) is not None:
            add(generation[key])
