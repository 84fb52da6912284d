"""The files that make Ollama prompt the model as transformers does. It does not run the file's Jinja template.

The fixed texts around each message are read off the Jinja template, and put into a Go template. That is used only if it
then renders whole chats as the original does.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from hubtool.common.files import json_bytes
from hubtool.formats.gguf.file import Contents
from hubtool.formats.gguf.llama_tokenizer import TRIMMED_CHATS
from hubtool.formats.gguf.vocabulary import STOP_KEYS
from hubtool.models.chat_template import rendered

_SYSTEM, _FIRST, _ANSWER, _SECOND, DATE = (
    f"hubtool{word}marker" for word in ("system", "first", "answer", "second", "date")
)
_OLLAMAS_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}
_IS_LAST = "eq (len (slice $.Messages $i)) 1"
Chat = Sequence[Mapping[str, str]]
Render = Callable[[Chat], str | None]


@dataclass(frozen=True)
class ChatFormat:
    """The text that a chat template puts around messages."""

    opening: str
    """Before the first question, if there is no system message."""
    before_system: str
    after_system: str
    before_answer: str
    between_turns: str
    asking: str
    """After the last question."""
    is_system_last: bool = False
    """Whether the system message goes into the last question, as Mistral's later templates put it."""

    def render(self, chat: Chat) -> str:
        system = next((message["content"] for message in chat if message["role"] == "system"), "")
        turns = [message for message in chat if message["role"] != "system"]
        has_system_first = system and not self.is_system_last
        text = self.before_system + system + self.after_system if has_system_first else self.opening
        for message in turns[:-1]:
            text += message["content"] + (self.before_answer if message["role"] == "user" else self.between_turns)
        return (
            text
            + (system + self.after_system if system and self.is_system_last else "")
            + turns[-1]["content"]
            + self.asking
        )

    def in_go(self) -> str:
        system = "{{ .System }}" + _literal(self.after_system)
        if self.is_system_last:
            start, in_last = (
                _literal(self.opening),
                "{{ if $.System }}" + system.replace(".System", "$.System", 1) + "{{ end }}",
            )
        else:
            start = (
                "{{ if .System }}"
                + _literal(self.before_system)
                + system
                + "{{ else }}"
                + _literal(self.opening)
                + "{{ end }}"
            )
            in_last = ""
        return (
            start
            + "{{ range $i, $_ := .Messages }}{{ $last := "
            + _IS_LAST
            + ' }}{{ if eq .Role "user" }}'
            + "{{ if $last }}"
            + in_last
            + "{{ .Content }}"
            + _literal(self.asking)
            + "{{ else }}{{ .Content }}"
            + _literal(self.before_answer)
            + "{{ end }}"
            + '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}'
            + _literal(self.between_turns)
            + "{{ end }}{{ end }}{{ end }}"
        )

    @property
    def default_system(self) -> str:
        """The system message that the template supplies, if any."""
        found = re.fullmatch(f"{re.escape(self.before_system)}(.+){re.escape(self.after_system)}", self.opening, re.S)
        return found[1] if found and self.after_system and not self.is_system_last and DATE not in found[1] else ""


@dataclass(frozen=True)
class OllamaSetup:
    chat: ChatFormat | None
    """None for a model that only continues text."""
    stops: list[str]
    sampling: dict[str, float]
    differences: list[str]
    """Sentences for the card."""

    def files(self, model_file: str) -> dict[str, bytes]:
        """Returns what Ollama reads from a Hub repo, and the same as a Modelfile for a folder."""
        texts = {"template": self.chat.in_go() if self.chat else "{{ .Prompt }}"}
        if self.chat and self.chat.default_system:
            texts["system"] = self.chat.default_system
        lines = [f"FROM ./{model_file}", *(f'{name.upper()} """{text}"""' for name, text in texts.items())]
        lines += [f'PARAMETER stop "{stop}"' for stop in self.stops]
        lines += [f"PARAMETER {name} {value}" for name, value in self.sampling.items()]
        files = {name: text.encode() for name, text in (texts | {"Modelfile": "\n".join(lines) + "\n"}).items()}
        return files | {"params": json_bytes({"stop": self.stops, **self.sampling})}


def ollama_setup(contents: Contents, roles: Mapping[str, str], generation: Mapping[str, Any]) -> OllamaSetup | None:
    """Returns None if no Go template prompts as the file's own does, or a Modelfile cannot quote its texts."""
    tokens = cast(list[str], contents.setting("tokenizer.ggml.tokens"))
    stops = [tokens[index] for key in STOP_KEYS if isinstance(index := contents.setting(key), int)]
    # Unless it is told otherwise, Ollama penalizes repeats and transformers does not.
    sampling = {"repeat_penalty": 1.0} | {
        ours: generation[key] for key, ours in _OLLAMAS_NAMES.items() if generation.get(key) is not None
    }
    if any(re.search(r'["\n]', stop) for stop in stops):
        return None
    if not (template := contents.setting("tokenizer.chat_template")):
        return OllamaSetup(None, stops, sampling, [])
    start = roles["bos"] if contents.setting("tokenizer.ggml.add_bos_token") else ""  # Ollama adds it by itself
    render = _renderer(str(template), roles, start)
    for chat in _formats_like(render):
        is_the_same = all(render(each) in (None, chat.render(each)) for each in TRIMMED_CHATS.values())
        if (
            is_the_same
            and '"' not in chat.default_system[:1] + chat.default_system[-1:]
            and '"""' not in chat.default_system
        ):
            padded = [{"role": "user", "content": " Hello? "}]
            differences = {
                "The original chat template trims the spaces around a message, and Ollama's cannot.": render(padded)
                != chat.render(padded),
                "The chat template states today's date, which Ollama writes as YYYY-MM-DD.": DATE in chat.opening,
                "Ollama's template covers system, user and assistant messages, and not tools.": "tools"
                in str(template),
            }
            return OllamaSetup(
                chat, stops, sampling, [sentence for sentence, applies in differences.items() if applies]
            )
    return None


def _formats_like(render: Render) -> Iterator[ChatFormat]:
    """Yields the formats that agree with the template on chats of markers."""

    def around(*messages: tuple[str, str]) -> list[str]:
        text = render([{"role": role, "content": marker} for role, marker in messages]) or ""
        found = re.fullmatch("(.*)" + "".join(f"{marker}(.*)" for _, marker in messages), text, re.S)
        return list(found.groups()) if found else []

    if not (turns := around(("user", _FIRST), ("assistant", _ANSWER), ("user", _SECOND))):
        return
    opening, before_answer, between_turns, asking = turns
    # A template that refuses a system message gets it at the start of the first question.
    before_system, after_system, _ = around(("system", _SYSTEM), ("user", _FIRST)) or (opening, "\n\n", "")
    for is_system_last in (False, True):
        yield ChatFormat(opening, before_system, after_system, before_answer, between_turns, asking, is_system_last)


def _renderer(template: str, roles: Mapping[str, str], start: str) -> Render:
    """Returns a function that renders a chat as transformers does, or gives None if the template refuses it."""
    variables = {f"{role}_token": text for role, text in roles.items() if text}

    def render(chat: Chat) -> str | None:
        text = rendered(template, messages=chat, add_generation_prompt=True, strftime_now=lambda _: DATE, **variables)
        return text and text.removeprefix(start)

    return render


def _literal(text: str) -> str:
    """Returns Go template code that prints the text, and that a Modelfile can quote."""
    escaped = re.sub(
        r'\{+|"{2,}|\r', lambda found: '{{ "' + "".join(f"\\x{ord(c):02x}" for c in found[0]) + '" }}', text
    )
    return escaped.replace(DATE, "{{ currentDate }}")
