"""A Go template, for Ollama, that prompts as a Jinja chat template does.

The Jinja template renders short chats of markers, with the roles in every order. The text between two markers is what
it puts between those two roles, and the Go template is a table of these texts.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

Chat = Sequence[Mapping[str, str]]
Render = Callable[[Chat], str | None]
"""Gives None for a chat that the template refuses."""
Step = tuple[str, str]
"""The role of the last message that was written, and that of the next."""

DATE = "hubtooldatemarker"
_START, _END, _SYSTEM, _USER, _ASSISTANT, _TOOL = "start", "end", "system", "user", "assistant", "tool"
_LONGEST_ORDER = 5
# Ollama shortens a long chat from the front, so any chat may come to start with an answer.
_ESSENTIAL = ((_USER,), (_SYSTEM, _USER), (_USER, _ASSISTANT, _USER), (_ASSISTANT, _USER), (_SYSTEM, _ASSISTANT, _USER))
# Running a template that does not exist is the only way for a Go template to fail with a message.
_REFUSAL = '{{ template "Ollama cannot prompt this model with messages in this order of roles" . }}'


@dataclass(frozen=True)
class GoTemplate:
    steps: Mapping[Step, str | None]
    """The text to write before a message, or None to leave the message out. A step that is absent is an error."""
    after_late_system: str | None = None
    """For a template that moves the system message into the last question, as Mistral's later ones do."""

    def render(self, chat: Chat) -> str | None:
        """Returns what Ollama makes of `text()`."""
        contents = [message["content"] for message in chat]
        if self.after_late_system is not None and len(chat) > 1 and chat[0]["role"] == _SYSTEM:
            contents[-1] = (
                contents[0] + self.after_late_system + contents[-1] if chat[-1]["role"] == _USER else contents[-1]
            )
        text, last = "", _START
        for role, content in [*zip((message["role"] for message in chat), contents, strict=True), (_END, "")]:
            if (last, role) not in self.steps:
                return None
            if (before := self.steps[last, role]) is not None:
                text, last = text + before + content, role
        return text

    def text(self) -> str:
        content = "{{ .Content }}"
        if self.after_late_system is not None:
            is_last_question = f'and $i (eq (len (slice $.Messages $i)) 1) (eq .Role "{_USER}")'
            system = "{{ (index $.Messages 0).Content }}" + _literal(self.after_late_system)
            condition = f'{is_last_question} (eq (index $.Messages 0).Role "{_SYSTEM}")'
            content = _chosen([(condition, system)], "") + content
        messages, endings = [], [(f'eq $role "{_ASSISTANT}"', "")]  # Ollama continues an answer that comes last
        for (last, role), text in self.steps.items():
            if role == _END:
                endings.append((f'eq $last "{last}"', _literal(text or "")))
            else:
                written = "" if text is None else _literal(text) + content + "{{ $last = .Role }}"
                messages.append((f'and (eq $last "{last}") (eq .Role "{role}")', written))
        each = "{{ range $i, $_ := .Messages }}{{ $role = .Role }}" + _chosen(messages, _REFUSAL) + "{{ end }}"
        return f'{{{{ $last := "{_START}" }}}}{{{{ $role := "" }}}}' + each + _chosen(endings, _REFUSAL)


def role_orders() -> list[tuple[str, ...]]:
    """Returns the orders that Ollama can pass, shortest first. It joins two messages of one role, but for tools'."""
    return [
        roles
        for length in range(1, _LONGEST_ORDER + 1)
        for roles in itertools.product((_USER, _SYSTEM, _ASSISTANT, _TOOL), repeat=length)
        if roles[-1] != _ASSISTANT and all(one != other or one == _TOOL for one, other in itertools.pairwise(roles))
    ]


def chat_of(roles: Sequence[str]) -> Chat:
    """The quotes and the line end show whether a template writes a message as JSON."""
    return [{"role": role, "content": f'{_marker(place)} "a"\nb'} for place, role in enumerate(roles)]


def go_template_like(render: Render) -> GoTemplate | None:
    """Returns a template that, for each order of roles that `render` accepts, gives the same prompt or an error."""
    accepted = {roles: text for roles in role_orders() if (text := render(chat_of(roles))) is not None}
    late = _after_late_system(accepted.get((_SYSTEM, _USER, _ASSISTANT, _USER), ""))
    steps: dict[Step, str | None] = {(_START, _SYSTEM): None} if late is not None else {}
    for roles in (*_ESSENTIAL, *accepted):
        if roles in accepted and (late is None or roles[0] != _SYSTEM):
            steps = _steps_in(accepted[roles], roles) | steps
    if (_START, _USER) not in steps:
        return None
    if (_SYSTEM, _USER) not in accepted:  # Ollama's users expect one to work, so it goes before the first question
        steps |= {(_START, _SYSTEM): steps[_START, _USER], (_SYSTEM, _USER): "\n\n"}
    steps = {(_START, _ASSISTANT): None, (_SYSTEM, _ASSISTANT): None} | steps

    essential = {step for roles in _ESSENTIAL for step in itertools.pairwise((_START, *roles, _END))}
    for roles, text in accepted.items():
        found = GoTemplate(steps, late).render(chat_of(roles))
        if found != text and (found is not None or roles in _ESSENTIAL):
            rare = [step for step in _steps_taken(steps, roles) if step not in essential]
            if not rare or roles in _ESSENTIAL:
                return None
            del steps[rare[-1]]
    return GoTemplate(steps, late)


def _marker(place: int) -> str:
    return f"hubtool{place}marker"


def _after_late_system(prompt: str) -> str | None:
    system, _, answer, question = (re.escape(message["content"]) for message in chat_of([_USER] * 4))
    found = re.search(f"{answer}.*{system}(.*){question}", prompt, re.S)
    return found[1] if found else None


def _steps_in(prompt: str, roles: Sequence[str]) -> dict[Step, str | None]:
    """Reads the steps off a rendered chat. Returns none if the template has changed or moved a message."""
    steps: dict[Step, str | None] = {}
    last, rest = _START, prompt
    for place, message in enumerate(chat_of(roles)):
        if _marker(place) not in prompt:
            steps.setdefault((last, message["role"]), None)
            continue
        before, found, rest = rest.partition(message["content"])
        if not found:
            return {}
        steps.setdefault((last, message["role"]), before)
        last = message["role"]
    steps[last, _END] = rest
    return {} if any(re.search(r"hubtool\dmarker", text or "") for text in steps.values()) else steps


def _steps_taken(steps: Mapping[Step, str | None], roles: Sequence[str]) -> list[Step]:
    taken, last = [], _START
    for role in (*roles, _END):
        taken.append((last, role))
        last = last if steps.get((last, role)) is None else role
    return taken


def _chosen(branches: Sequence[tuple[str, str]], otherwise: str) -> str:
    tests = "{{ else ".join(f"if {condition} }}}}{code}" for condition, code in branches)
    return "{{ " + tests + "{{ else }}" + otherwise + "{{ end }}"


def _literal(text: str) -> str:
    """Returns Go template code that prints the text, and that a Modelfile can quote."""
    escaped = re.sub(
        r'\{+|"{2,}|\r', lambda found: '{{ "' + "".join(f"\\x{ord(c):02x}" for c in found[0]) + '" }}', text
    )
    return escaped.replace(DATE, "{{ currentDate }}")
