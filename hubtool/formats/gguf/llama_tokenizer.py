"""The texts and chats that llama.cpp is tested on and, in a worker, what the source's tokenizer makes of them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from hubtool.common.errors import InputError
from hubtool.common.frameworks import transformers
from hubtool.models.behaviour import CONVERSATIONS, load_tokenizer

# Each is cut differently by some pair of pre-tokenizers. All are in Unicode's composed form, since llama.cpp does
# not compose accents.
AWKWARD_TEXTS = (
    "It's 1234567 o'clock; I'LL pay $3.50, WE'VE got  42 and   7x in 2024-01-05T09:30.",
    "def f(x):\n\tif x:\n        return {'a': [1, 22, 333]}  # ok?!\n\n\n    pass  \r\n\r\nend \n",
    "Naïve café, Straße, ÉCOLE: привет мир! 你好，世界。日本語のテキスト 한국어 مرحبا ٣٤٥ ½ ²",
    'Emoji 🙂👍🏽 and a family 👨\u200d👩\u200d👧, a no-break\u00a0space ... --> (quoted) "words" .dot /path/\n/to',
    "camelCaseWord HTTPServer snake_case https://example.org/a?b=1&c=%20 trailing   ",
)

# llama.cpp sets these for every template, so transformers is given the same.
TEMPLATE_VARIABLES = {"date_string": "01 Jan 2025", "enable_thinking": True}

_ASKED = {"role": "user", "content": "Is it raining in Oslo?"}
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Gets the weather", "parameters": _CITY}}]
_CALL = {"type": "function", "id": "call12345", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
_CALLED = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "weather", "tool_call_id": _CALL["id"], "content": "Light rain."}
_THOUGHT = {"role": "assistant", "content": "Probably.", "reasoning_content": "It often does."}
_WITH_TOOLS: dict[str, dict[str, Any]] = {
    "tools": {"messages": [_ASKED], "tools": _TOOLS},
    "a tool call and its result": {"messages": [_ASKED, _CALLED, _RESULT], "tools": _TOOLS},
}
_WITH_THINKING: dict[str, dict[str, Any]] = {
    "thinking switched off": {"messages": [_ASKED], "chat_template_kwargs": {"enable_thinking": False}},
    "earlier thinking": {"messages": [_ASKED, _THOUGHT, {"role": "user", "content": "Why?"}]},
}
_PLAIN: dict[str, dict[str, Any]] = {name: {"messages": chat} for name, chat in CONVERSATIONS.items()}
# As llama-server's chat API takes them.
REQUESTS = _PLAIN | _WITH_TOOLS | _WITH_THINKING

_KEEP_SPACES_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")

# Capitals and small letters, in the patterns of Mistral NeMo and Phi-4-mini. llama.cpp knows only ASCII's cases.
_CASES = {r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]": r"[\p{L}&&[^a-z]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]": r"[\p{L}&&[^A-Z]]"}


_SAMPLED_TOKENS, _TOKENS_IN_A_TEXT = 1000, 10


def has_tools(template: str) -> bool:
    return "tools" in template or "tool_call" in template


def has_thinking(template: str) -> bool:
    return any(word in template for word in ("</think>", "enable_thinking", "reasoning_content"))


class SourceTokenizer:
    def __init__(self, folder: Path, vocab_size: int, *, strips_as_phi3: bool) -> None:
        self._stock = load_tokenizer(folder, None, trust_remote_code=False)
        if self._stock is None:
            raise InputError("The source has no tokenizer to compare the file's with. Save it beside the weights.")
        added = sorted(self._stock.added_tokens_decoder.items())
        self.added: dict[int, str] = {index: token.content for index, token in added if index < vocab_size}
        self._encoder = self._stock
        if (folder / "tokenizer.json").is_file():  # some classes put their own pre-tokenizer in place of the file's
            self._encoder = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
            known = self._encoder.get_added_vocab()
            self._encoder.add_tokens([token for _, token in added if token.content not in known])
        if hasattr(self._encoder, "backend_tokenizer"):
            self._encoder = _within_llama_cpps_limits(self._encoder, strips_as_phi3=strips_as_phi3)

    def ids(self, text: str) -> list[int]:
        return list(self._encoder(text)["input_ids"])

    def texts(self) -> tuple[str, ...]:
        """Returns awkward texts, then the added tokens, then a sample of the vocabulary, which covers rare merges."""
        added = [text for _, text in sorted(self.added.items()) if "▁" not in text]
        drawn = np.random.default_rng(0).integers(0, len(self._encoder), _SAMPLED_TOKENS).tolist()
        special = set(self._encoder.get_added_vocab().values())
        words = [self._encoder.decode([index]) for index in drawn if index not in special]
        # llama.cpp makes special tokens of some that only look it, such as </s>.
        words = [word for word in words if word.isascii() and word.isprintable() and not {"<", "["} & set(word)]
        texts = [*AWKWARD_TEXTS]
        for pieces in (added, words):
            starts = range(0, len(pieces), _TOKENS_IN_A_TEXT)
            texts += ["A" + "".join(pieces[start : start + _TOKENS_IN_A_TEXT]) for start in starts]
        return (*texts, *(f"A {token}\n b {token} c" for token in added[:_SAMPLED_TOKENS]))

    @property
    def has_template(self) -> bool:
        template = self._stock.chat_template
        return bool(template) and not (isinstance(template, dict) and "default" not in template)

    def requests(self) -> dict[str, dict[str, Any]]:
        """Returns plain chats, and chats with tools and with thinking if the template has those."""
        template = self._stock.get_chat_template(tools=_TOOLS) if self.has_template else ""
        return (
            _PLAIN | (_WITH_TOOLS if has_tools(template) else {}) | (_WITH_THINKING if has_thinking(template) else {})
        )

    def chats(
        self, requests: Mapping[str, Any], variables: Mapping[str, object], today: str | None = None
    ) -> dict[str, str]:
        """Returns each chat that the template accepts, rendered, without the start token if tokenizing adds that."""
        if not self.has_template:
            return {}
        with_start, alone = self.ids("A"), self._encoder("A", add_special_tokens=False)["input_ids"]
        start = self.text_of(with_start[0]) if with_start[0] != alone[0] else ""
        if today:  # in place of the template's own way of writing the date
            source = self._stock.get_chat_template()
            variables = {**variables, "chat_template": re.sub(r"strftime_now\([^)]*\)", repr(today), source)}
        rendered = {}
        for name, request in requests.items():
            own = {**variables, **request.get("chat_template_kwargs", {}), "tools": request.get("tools")}
            with suppress(jinja2.TemplateError, TypeError):
                text = self._stock.apply_chat_template(
                    request["messages"], tokenize=False, add_generation_prompt=True, **own
                )
                rendered[name] = text.removeprefix(start)
        return rendered

    def text_of(self, token: int) -> str:
        return str(self._encoder.convert_ids_to_tokens(token))


def _within_llama_cpps_limits(encoder: Any, *, strips_as_phi3: bool) -> Any:
    """Returns the tokenizer, changed only where no file can make llama.cpp agree. The card states each such case."""
    import tokenizers

    text = encoder.backend_tokenizer.to_str()
    for letters, in_llama_cpp in _CASES.items():
        text = text.replace(json.dumps(letters)[1:-1], json.dumps(in_llama_cpp)[1:-1])
    values = json.loads(text)
    has_pieces = bool(values["model"].get("byte_fallback"))
    for token in values["added_tokens"]:
        token |= {"lstrip": False, "rstrip": strips_as_phi3 and token["content"] not in _KEEP_SPACES_IN_PHI3}
        token["normalized"] = token["normalized"] and not has_pieces
    if has_pieces:
        steps: list[object] = [{"type": "Prepend", "prepend": "▁"}] if encoder.tokenize("A")[0].startswith("▁") else []
        steps.append({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})
        values |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(values)))
