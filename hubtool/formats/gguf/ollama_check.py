"""Compares Ollama's template with the chat template, and runs the release in Ollama if that is installed."""

from datetime import date
from functools import partial
from pathlib import Path

from hubtool.common.errors import CheckFailed
from hubtool.common.progress import log
from hubtool.common.workers import TORCH
from hubtool.formats.gguf import ollama
from hubtool.formats.gguf.case import Case
from hubtool.formats.gguf.go_template import DATE
from hubtool.formats.gguf.ollama_files import OllamaSetup
from hubtool.release.checks import Check


def require_same_template(case: Case, setup: OllamaSetup) -> None:
    if not setup.template:
        return
    wanted = _expected(case, setup, runs_jinja=False)
    for name, prompt in wanted.prompts.items():
        ours = str(setup.template.render(wanted.chats[name])).replace(DATE, date.today().isoformat())
        if ours != prompt:
            raise CheckFailed(
                f"Verification failed. Ollama's template gives {ours!r}, not {prompt!r}. {ollama.LEAVE_OUT_OLLAMA}"
            )


def run_in_ollama(case: Case, setup: OllamaSetup, folder: Path, *, needs_llama_server: bool) -> list[Check]:
    """With `needs_llama_server`, the card asks for a new Ollama, so an older one need not load the model."""
    version = ollama.installed_version()
    if version is None:
        log.info("Ollama is missing or too old, so its files were compared with the chat template, and not run")
        return []
    is_new = ollama.uses_llama_server(version)
    wanted = _expected(case, setup, runs_jinja=is_new and setup.is_jinja_preferred)
    try:
        ollama.require_prompting(wanted, folder, case.main.name, case.scratch)
    except CheckFailed:
        if is_new or not needs_llama_server:
            raise
        log.warning(f"This model is not right in the installed Ollama {version}. It needs {ollama.WITH_LLAMA_SERVER}.")
        return []
    text = f"Ollama gives {case.main.name} the same prompts, token counts and stop tokens as transformers."
    if setup.features:
        text += f" For {' and '.join(setup.features)}, it needs Ollama {ollama.WITH_LLAMA_SERVER} or later."
    return [
        Check(
            kind="prompts",
            text=text,
            subject=case.main.name,
            runtime=ollama.OLLAMA,
            runtime_version=str(version),
            against="transformers",
            is_optional=True,
        )
    ]


def _expected(case: Case, setup: OllamaSetup, *, runs_jinja: bool) -> ollama.ExpectedPrompts:
    return TORCH.call(partial(case.next_tokens({}).for_ollama, setup.chats(), runs_jinja=runs_jinja))
