"""The files that make Ollama prompt the model as transformers does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from hubtool.common.files import json_bytes
from hubtool.formats.gguf.go_template import DATE, Chat, GoTemplate, chat_of, go_template_like, role_orders
from hubtool.formats.gguf.llama_tokenizer import has_thinking, has_tools
from hubtool.formats.gguf.vocabulary import Prompting
from hubtool.models.chat_template import renderer

_OLLAMAS_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}
_LONGEST_CHAT_RUN = 3
_SEVERAL_TURNS = ("system", "user", "assistant", "user")


@dataclass(frozen=True)
class OllamaSetup:
    template: GoTemplate | None
    """None for a model that only continues text."""
    jinja: str
    stops: list[str]
    sampling: dict[str, float]
    differences: list[str]
    """Sentences for the card."""

    def files(self, model_files: Sequence[str]) -> dict[str, bytes]:
        """Returns what Ollama reads from a Hub repo, and the same as a Modelfile for a folder.

        A default system message is part of the template. In a `system` file, it would pass through the Jinja template
        as if the user had given it.
        """
        template = self.template.text() if self.template else "{{ .Prompt }}"
        lines = [*(f"FROM ./{name}" for name in model_files), f'TEMPLATE """{template}"""']
        lines += [f'PARAMETER stop "{stop}"' for stop in self.stops]
        lines += [f"PARAMETER {name} {value}" for name, value in self.sampling.items()]
        return {
            "template": template.encode(),
            "Modelfile": ("\n".join(lines) + "\n").encode(),
            "params": json_bytes({"stop": self.stops, **self.sampling}),
        }

    @property
    def features(self) -> list[str]:
        """What the chat template offers that a Go template does not."""
        return [name for name, has in (("tools", has_tools), ("thinking", has_thinking)) if has(self.jinja)]

    @property
    def is_jinja_preferred(self) -> bool:
        """Whether Ollama 0.30 has llama-server render the file's Jinja template, in place of the Go template."""
        return has_tools(self.jinja) or ("<think>" in self.jinja and "</think>" in self.jinja)

    def chats(self) -> dict[str, Chat]:
        """Returns the chats to try in Ollama: each short order of roles that the Go template takes."""
        orders = [*(roles for roles in role_orders() if len(roles) <= _LONGEST_CHAT_RUN), _SEVERAL_TURNS]
        chats = {", ".join(roles): chat_of(roles) for roles in orders if self.template or roles == ("user",)}
        return {name: chat for name, chat in chats.items() if not self.template or self.template.render(chat)}


def ollama_setup(prompting: Prompting) -> OllamaSetup | None:
    """Returns None if no Go template prompts as the model's own does, or a Modelfile cannot quote a stop token."""
    stops, generation, jinja = prompting.texts_of(prompting.stops), prompting.generation, prompting.template
    # Unless it is told otherwise, Ollama penalizes repeats and transformers does not.
    sampling = {"repeat_penalty": 1.0} | {
        ours: generation[key] for key, ours in _OLLAMAS_NAMES.items() if generation.get(key) is not None
    }
    if any(re.search(r'["\n]', stop) for stop in stops):
        return None
    if not jinja:
        return OllamaSetup(None, jinja, stops, sampling, [])
    start = "".join(prompting.texts_of([prompting.first])) if prompting.first is not None else ""
    variables = {f"{role}_token": text for role, text in prompting.roles.items() if text}
    with_values = renderer(jinja)

    def render(chat: Chat) -> str | None:
        text = with_values(messages=chat, add_generation_prompt=True, strftime_now=lambda _: DATE, **variables)
        return text and text.removeprefix(start)  # Ollama adds the start token by itself

    template = go_template_like(render)
    if template is None:
        return None
    padded = [{"role": "user", "content": " Hello? "}]
    refused = [roles for roles in role_orders() if render(chat_of(roles)) and not template.render(chat_of(roles))]
    differences = {
        "Ollama joins two messages in a row that have the same role.": True,
        "The original chat template trims the spaces around a message, and Ollama's Go template cannot.": (
            render(padded) != template.render(padded)
        ),
        "The chat template states today's date, which Ollama's Go template writes as YYYY-MM-DD.": (
            "currentDate" in template.text()
        ),
        "Ollama's Go template gives an error for a few unusual orders of roles, which it cannot render as the original "
        "does.": bool(refused),
    }
    return OllamaSetup(template, jinja, stops, sampling, [text for text, applies in differences.items() if applies])
