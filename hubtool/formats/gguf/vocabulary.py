"""The tokenizer, the chat template, the stop tokens and the sampling defaults, as GGUF metadata."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import gguf

from hubtool.common.errors import InputError, first_few
from hubtool.formats.derived import Files, settings_in
from hubtool.formats.gguf.pre_tokenizers import flattened, normalizers, pre_tokenizer_name
from hubtool.formats.gguf.refusal import Unsupported
from hubtool.formats.gguf.sentence_pieces import SPACE, adds_space, as_tokenizer_json, is_sentencepiece, scores_of

_ROLES = ("bos", "eos", "pad", "unk")

STOP_KEYS = (gguf.Keys.Tokenizer.EOS_ID, gguf.Keys.Tokenizer.EOT_ID, gguf.Keys.Tokenizer.EOM_ID)

_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Mapping[str, Any]
    """The parsed tokenizer.json."""
    settings: Mapping[str, Any]

    @property
    def roles(self) -> dict[str, str]:
        return {role: _token_text(self.settings.get(f"{role}_token")) for role in _ROLES}

    @property
    def added(self) -> dict[int, Mapping[str, Any]]:
        added = {token["id"]: token for token in self.tokenizer.get("added_tokens", [])}
        added |= {int(index): token for index, token in self.settings.get("added_tokens_decoder", {}).items()}
        # transformers also makes a special token of an ordinary one that is given a role.
        ordinary = self.tokenizer["model"]["vocab"]
        return {
            ordinary[text]: {"content": text, "special": True} for text in self.roles.values() if text in ordinary
        } | added

    @property
    def strips_as_phi3(self) -> bool:
        """Whether spaces after a special token are dropped, which llama.cpp does only for a model named Phi-3."""
        strips = {token["content"]: token.get("rstrip") for token in self.added.values()}
        return bool(strips.get("<|end|>")) and strips.keys() >= {"<unk>", "<s>", "</s>", "<|endoftext|>"}


def vocabulary_in(files: Files) -> Vocabulary:
    settings = settings_in(files, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # only then does transformers read the older file
        settings |= settings_in(files, "special_tokens_map.json")
    if "tokenizer.json" in files:
        return Vocabulary(settings_in(files, "tokenizer.json"), settings)
    if "tokenizer.model" in files:
        added = settings_in(files, "added_tokens.json")
        return Vocabulary(as_tokenizer_json(files["tokenizer.model"], settings, added), settings)
    raise InputError(
        "A GGUF file holds its tokenizer, and the source has no tokenizer.json. Save the tokenizer beside the "
        "weights, with AutoTokenizer.from_pretrained(...).save_pretrained(...)."
    )


def name_for_tokenizer(name: str, vocabulary: Vocabulary) -> str:
    """Returns the model's name for the header, in which llama.cpp looks for "phi3"."""
    neutral = re.sub(r"(?i)(phi)-?3", r"\1 3", name)
    return f"{neutral} (phi3)" if vocabulary.strips_as_phi3 else neutral


def add_tokenizer(header: gguf.GGUFWriter, files: Files, vocabulary: Vocabulary, vocab_size: int) -> None:
    tokenizer = vocabulary.tokenizer
    has_scores = is_sentencepiece(tokenizer)
    header.add_tokenizer_model("llama" if has_scores else "gpt2")
    header.add_tokenizer_pre("default" if has_scores else pre_tokenizer_name(tokenizer))
    texts, kinds = zip(*_tokens(vocabulary, vocab_size), strict=True)
    header.add_token_list(list(texts))
    header.add_token_types(list(kinds))
    if has_scores:
        header.add_token_scores(scores_of(tokenizer, texts))
        header.add_add_space_prefix(adds_space(tokenizer))
    else:
        header.add_token_merges(
            [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
        )

    ids = {text: index for index, text in enumerate(texts)}
    roles = {role: ids.get(text) for role, text in vocabulary.roles.items()}
    _add_special_tokens(header, roles, _surrounding_tokens(tokenizer), _stop_tokens(files, vocab_size))
    _add_chat_templates(header, files, vocabulary.settings)


def _tokens(vocabulary: Vocabulary, count: int) -> list[tuple[str, gguf.TokenType]]:
    ordinary, has_scores = vocabulary.tokenizer["model"]["vocab"], is_sentencepiece(vocabulary.tokenizer)
    known = {
        index: (text, gguf.TokenType.BYTE if has_scores and _BYTE_PIECE.fullmatch(text) else gguf.TokenType.NORMAL)
        for text, index in ordinary.items()
    }
    for index, token in vocabulary.added.items():
        text = token["content"]
        if token.get("special"):
            known[index] = text, gguf.TokenType.CONTROL
        elif not (has_scores and SPACE in text and text in ordinary):  # llama.cpp would print Gemma's ▁▁ as it is
            known[index] = text, gguf.TokenType.USER_DEFINED
    # Gemma 3's tokenizer has a picture's placeholder, for which its text models have no embedding.
    if beyond := [text for index, (text, _) in known.items() if index >= count and text != "<image_soft_token>"]:
        raise InputError(
            f"The model has {count} embeddings, and none for the tokenizer's {first_few(beyond)}. llama.cpp needs one "
            "for each token. Use the tokenizer that the model was trained with."
        )
    return [known.get(index) or (f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(count)]


def tokenizer_differences(vocabulary: Vocabulary) -> list[str]:
    """Returns a sentence for each way in which llama.cpp tokenizes differently, whatever the file says."""
    tokenizer, has_scores = vocabulary.tokenizer, is_sentencepiece(vocabulary.tokenizer)
    strips = any(token.get("lstrip") or token.get("rstrip") for token in vocabulary.added.values())
    sentences = {
        "The original tokenizer joins a letter and a separate accent into one character (Unicode NFC). llama.cpp does "
        "not, so give it text in that form.": "NFC" in normalizers(tokenizer),
        "llama.cpp puts a space before the text that follows a special token, and before a text that starts with one. "
        "transformers may not, so the ids can differ there.": has_scores and adds_space(tokenizer),
        "The original tokenizer drops the spaces beside some special tokens, and llama.cpp keeps them.": (
            strips and not vocabulary.strips_as_phi3
        ),
        "llama.cpp splits words at a change of case only between ASCII letters, so a few others get other ids.": (
            not has_scores and pre_tokenizer_name(tokenizer) in ("tekken", "gpt-4o")
        ),
    }
    return [sentence for sentence, applies in sentences.items() if applies]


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


def generation_in(files: Files) -> dict[str, Any]:
    return settings_in(files, "generation_config.json" if "generation_config.json" in files else "config.json")


def _stop_tokens(files: Files, vocab_size: int) -> list[int]:
    stated = generation_in(files).get("eos_token_id")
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
    generation = generation_in(files)
    for key, add in (
        ("temperature", header.add_sampling_temp),
        ("top_k", header.add_sampling_top_k),
        ("top_p", header.add_sampling_top_p),
        ("min_p", header.add_sampling_min_p),
        ("repetition_penalty", header.add_sampling_penalty_repeat),
    ):
        if generation.get(key) is not None:
            add(generation[key])
