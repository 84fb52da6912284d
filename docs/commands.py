"""Writes commands.md from the command line's own definitions. Run it with `make docs`."""

import re
from collections.abc import Iterable
from enum import EnumType
from pathlib import Path
from typing import Any

import typer

from hubtool.cli.main import app

PAGE = Path(__file__).parent / "reference" / "commands.md"
_MARK = "<!-- `make docs` writes the rest. -->\n"


def _is_shared(parameter: Any) -> bool:
    return bool(parameter.rich_help_panel)


def _table(parameters: Iterable[Any]) -> str:
    rows = []
    for parameter in parameters:
        kind = parameter.type_descriptor.annotation
        value = "|".join(kind) if isinstance(kind, EnumType) else parameter.metavar or ""
        name = f"{parameter.opts[0]} {value}".strip() if parameter.opts[0].startswith("-") else value
        default = f" The default is `{parameter.default}`." if isinstance(parameter.default, str) else ""
        rows.append("| `{}` | {}{} |\n".format(name.replace("|", r"\|"), parameter.help, default))
    return "| Argument | Meaning |\n|---|---|\n" + "".join(rows) if rows else ""


def page() -> str:
    commands = typer.main.get_command(app).commands
    shared = list(filter(_is_shared, commands["publish"].params))
    parts = [PAGE.read_text("utf-8").partition(_MARK)[0] + _MARK, "## Shared options\n", _table(shared)]
    for name, command in commands.items():
        taken = [f"`{parameter.opts[0]}`" for parameter in command.params if _is_shared(parameter)]
        sharing = f" Shared options: {'all' if len(taken) == len(shared) else ', '.join(taken)}." if taken else ""
        examples = "\n".join(re.findall(r"hubtool .+", command.epilog))
        own = (parameter for parameter in command.params if not _is_shared(parameter) and parameter.name != "as_json")
        parts += [f"## {name}\n", f"{command.help}{sharing}\n", f"```sh\n{examples}\n```\n", _table(own)]
    return "\n".join(filter(None, parts))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
