"""The tokenizer, the chat template, the stop tokens and the sampling defaults, as GGUF metadata."""

import json
import re
from collections.abc import Mapping, Sequence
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

    add_prompting(header, prompting_in(files, vocabulary, vocab_size))


@dataclass(frozen=True)
class Prompting:
    """The tokens and templates that decide how a runtime prompts the model, and where it stops."""

    roles: Mapping[str, str]
    ids: Mapping[str, int]
    """Of each token's text."""
    first: int | None
    """The token that the tokenizer puts before a text, which need not be its `bos_token`."""
    last: int | None
    stops: list[int]
    templates: Mapping[str, str]
    generation: Mapping[str, Any]

    @property
    def template(self) -> str:
        return self.templates.get("default", "")

    def texts_of(self, tokens: Sequence[int]) -> list[str]:
        texts = {index: text for text, index in self.ids.items()}
        return [texts[token] for token in tokens if token in texts]


def prompting_in(files: Files, vocabulary: Vocabulary, vocab_size: int) -> Prompting:
    ids = {**vocabulary.tokenizer["model"]["vocab"], **{t["content"]: index for index, t in vocabulary.added.items()}}
    first, last = _surrounding_tokens(vocabulary.tokenizer)
    stated = (last, ids.get(vocabulary.roles["eos"]), *_stop_tokens(files, vocab_size))
    stops = list(dict.fromkeys(token for token in stated if token is not None))
    if not stops:  # llama.cpp would stop at token 11
        raise InputError("The source names no end token. Give eos_token_id under [generation] in the recipe.")
    if len(stops) > len(STOP_KEYS):
        raise InputError(
            f"The model stops at the tokens {stops}, and a GGUF file can name {len(STOP_KEYS)}. "
            "Give the ones to keep as eos_token_id under [generation] in the recipe."
        )
    templates = chat_templates(files, vocabulary.settings)
    return Prompting(vocabulary.roles, ids, first, last, stops, templates, generation_in(files))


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
        # llama.cpp would print Gemma's ▁▁ as it is, and Ollama would cut its "\\n\\n" in two.
        elif not (has_scores and text in ordinary and (SPACE in text or text.isspace())):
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
            r"\\p{Lu}" in json.dumps(tokenizer.get("pre_tokenizer"))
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


def add_prompting(header: gguf.GGUFWriter, prompting: Prompting) -> None:
    ids = {role: prompting.ids.get(text) for role, text in prompting.roles.items()}
    for key, token in zip(STOP_KEYS, prompting.stops, strict=False):
        header.add_uint32(key, token)
    # Without one, llama.cpp takes token 11, which is ordinary text.
    bos = next(token for token in (prompting.first, ids["bos"], prompting.stops[0]) if token is not None)
    header.add_bos_token_id(bos)
    for add, role in ((header.add_pad_token_id, "pad"), (header.add_unk_token_id, "unk")):
        if ids[role] is not None:
            add(ids[role])
    header.add_add_bos_token(prompting.first is not None)
    header.add_add_eos_token(prompting.last is not None)
    # llama.cpp gives a template the header's tokens as `bos_token` and `eos_token`.
    misnamed = [role for role, token in (("bos", bos), ("eos", prompting.stops[0])) if ids[role] != token]
    templates = {name: _with_own_tokens(text, misnamed, prompting.roles) for name, text in prompting.templates.items()}
    # One by one, because the library's call for several lists their names in another order on each run.
    header.add_chat_template(templates.pop("default", ""))
    for name in sorted(templates):
        header.add_string(gguf.Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name), templates[name])
    header.add_array(gguf.Keys.Tokenizer.CHAT_TEMPLATES, sorted(templates))


def _with_own_tokens(template: str, roles: list[str], texts: Mapping[str, str]) -> str:
    used = [role for role in roles if f"{role}_token" in template]
    settings = [f"{{% set {role}_token = {json.dumps(texts[role], ensure_ascii=False)} %}}" for role in used]
    return "\n".join([*settings, template])  # Jinja drops the line end after a tag


def chat_templates(files: Files, settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the chat templates by name. As in transformers, template files override tokenizer_config.json."""
    paths = {PurePosixPath(name).stem: name for name in files if name.startswith("additional_chat_templates/")}
    if "chat_template.jinja" in files:
        paths["default"] = "chat_template.jinja"
    if paths:
        return {name: files[path].decode("utf-8-sig").replace("\r\n", "\n") for name, path in paths.items()}
    stated = settings.get("chat_template") or []
    return {"default": stated} if isinstance(stated, str) else {each["name"]: each["template"] for each in stated}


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
