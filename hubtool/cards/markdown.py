"""Splits authors' Markdown into sections, and escapes values for the Markdown that hubtool writes."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING
from urllib.parse import unquote

if TYPE_CHECKING:
    from markdown_it.token import Token


@dataclass(frozen=True)
class Section:
    level: int
    """0 for the text before the first heading."""
    name: str
    heading: str
    body: str

    def __str__(self) -> str:
        return self.heading + self.body


def _blocks(text: str) -> list["Token"]:
    from markdown_it import MarkdownIt

    return MarkdownIt().disable("inline").parse(text)


def lines_of(text: str) -> list[str]:
    """Returns the lines with their ends. `splitlines` would also split at characters that Markdown does not."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def sections_of(text: str) -> list[Section]:
    """Splits the text at each heading. Joining the sections gives the text again."""
    lines = lines_of(text)
    headings = [(0, "", 0, 0)] + [
        (int(token.tag[1]), inside.content, token.map[0], token.map[1])
        for token, inside in pairwise(_blocks(text))
        if token.type == "heading_open" and token.level == 0 and token.map
    ]
    ends = [start for _, _, start, _ in headings[1:]] + [len(lines)]
    return [
        Section(level, name, "".join(lines[start:body]), "".join(lines[body:end]))
        for (level, name, start, body), end in zip(headings, ends, strict=True)
    ]


def chapters_of(text: str) -> list[Section]:
    """Returns the opening, and then each second-level section with its subsections."""
    chapters: list[Section] = []
    for section in sections_of(text):
        if section.level == 2 or not chapters:
            chapters.append(section)
        else:
            last = chapters.pop()
            chapters.append(Section(last.level, last.name, last.heading, last.body + str(section)))
    return chapters


def code_and_prose(text: str) -> Iterator[tuple[bool, str]]:
    """Yields the text in pieces, each with whether it is a fenced block."""
    lines, done = lines_of(text), 0
    for token in _blocks(text):
        if token.type == "fence" and token.map:
            start, stop = token.map
            yield False, "".join(lines[done:start])
            yield True, "".join(lines[start:stop])
            done = stop
    yield False, "".join(lines[done:])


def split_title(text: str) -> tuple[str, str]:
    """Returns the text's opening first-level heading, or "" if it has none, and the rest."""
    before, *sections = sections_of(text)
    if before.body.strip() or not sections or sections[0].level != 1:
        return "", text
    return sections[0].heading.strip(), sections[0].body + "".join(map(str, sections[1:]))


def linked_files(text: str) -> list[str]:
    """Returns the relative file names in the text's links and pictures."""
    prose = re.sub(r"`[^`\n]*`", "", "".join(piece for is_code, piece in code_and_prose(text) if not is_code))
    links = re.findall(r"""(?:\]\(|\bsrc=["'])(?:\./)?([\w%][\w%./-]*\.\w+)(?=[)"'\s#])""", prose)
    return sorted({unquote(link) for link in links})


def closed(text: str) -> str:
    """Closes any open fence, comment or raw block, which would otherwise include whatever follows the text."""
    text = text.strip("\n").rstrip()
    last = _blocks(f"{text}\n\n# after")[-1]
    if last.type == "fence":
        return f"{text}\n{last.markup}"
    if last.type == "html_block":
        tag = re.match(r"\s*<(\w+)", last.content)
        return f"{text}\n</{tag[1]}>" if tag else f"{text}\n-->"
    return text


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text.strip("\n") for text in texts if text.strip())


def one_line(value: object) -> str:
    return " ".join(str(value).split())


def as_text(value: object) -> str:
    """Returns the value on one line with its markup escaped, for a heading, a sentence or a cell."""
    return re.sub(r"[\\`*\[\]|#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(value)).replace("<", "&lt;")


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def fenced(value: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", value))])
    return f"{fence}{language}\n{value.strip()}\n{fence}"


def python_string(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)
