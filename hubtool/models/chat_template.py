"""Runs a chat template with no framework, in the sandbox and with the helpers that transformers gives it."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from hubtool.common.files import read_json
from hubtool.models.side_files import tokenizer_template
from hubtool.models.vocabulary import read_vocabulary, spelling

ANSWER = "Yes."
ANSWERED_TURN = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": ANSWER}]
_MARK_FOR_TRAINING = re.compile(r"(?<=\{%)([-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def renderer(template: str) -> Callable[..., str | None]:
    """Returns a function that gives the template's text for some values, or None if it refuses them or is broken."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> None:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    plain = _MARK_FOR_TRAINING.sub(lambda mark: mark[1] + ("endif" if mark[2] else "if true"), template)
    compiled = cache(lambda: environment.from_string(plain))

    def render(**values: Any) -> str | None:
        try:
            return compiled().render({"raise_exception": raise_exception, "strftime_now": lambda format: ""} | values)
        except Exception:  # a template raises what it likes
            return None

    return render


def tokens_after_an_answer(files: Mapping[str, Path]) -> dict[str, int]:
    """Returns the added tokens that the tokenizer's chat template puts after an answer, in order, with their ids."""
    template = tokenizer_template(files)
    if isinstance(template, list):  # several, each with a name
        template = next((each.get("template") for each in template if each.get("name") == "default"), None)
    if not isinstance(template, str):
        return {}
    saved = [read_json(files[name]) for name in ("tokenizer_config.json", "special_tokens_map.json") if name in files]
    special = {
        key: spelling(token) for each in saved for key, token in each.items() if key.endswith("_token") and token
    }
    text = renderer(template)(messages=ANSWERED_TURN, add_generation_prompt=False, tools=None, **special) or ""
    if ANSWER not in text:
        return {}
    vocabulary, ending = read_vocabulary(files), text.rpartition(ANSWER)[2]
    found = sorted((token for token in vocabulary.added if token.strip() and token in ending), key=len, reverse=True)
    in_order = re.findall("|".join(map(re.escape, found)), ending) if found else []
    return {token: vocabulary.ids[token] for token in in_order}
