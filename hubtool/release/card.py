"""Renders the model card. Users' text is only ever a value, never part of a template."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import model_cards
from hubtool.recipes.lockfile import Pins
from hubtool.recipes.schema import Recipe
from hubtool.release.verification import Verification
from hubtool.runtime.version import __version__


@dataclass(frozen=True)
class CardFacts:
    """What a family knows about the model."""

    template: str
    title: str
    metadata: dict[str, Any]
    """Hub metadata that the recipe's own keys override."""
    values: dict[str, Any] = field(default_factory=dict)


def card_metadata(facts: CardFacts, recipe: Recipe) -> dict[str, Any]:
    metadata = dict(facts.metadata)
    if recipe.license:
        metadata |= {"license": recipe.license, "license_name": recipe.license_name}
        metadata |= {"license_link": recipe.license_link}
    metadata["language"] = recipe.language or metadata.get("language")
    metadata["tags"] = list(dict.fromkeys([*metadata.get("tags", []), *recipe.tags, "hubtool"]))
    return {key: value for key, value in sorted(metadata.items()) if value}


def render_card(facts: CardFacts, recipe: Recipe, sources: Pins, verification: Verification, reproducible: bool) -> str:
    import jinja2
    from huggingface_hub import ModelCardData

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(model_cards.FOLDER),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"text": _as_text, "prose": _as_prose, "fenced": _fenced, "python": _python_string}
    metadata = card_metadata(facts, recipe)
    body = environment.get_template(facts.template).render(
        title=recipe.card.title or recipe.name or facts.title,
        repo=recipe.repo,
        card=recipe.card,
        sources=dict(sorted(sources.items(), reverse=True)),
        verification=verification,
        has_license="license" in metadata,
        reproducible=reproducible,
        version=__version__,
        **facts.values,
    )
    on_one_line = {key: _one_line(value) for key, value in metadata.items()}  # a line of dashes would end the YAML
    front_matter = ModelCardData(**on_one_line).to_yaml(line_break="\n")
    return f"---\n{front_matter}\n---\n\n{body.strip()}\n"


def _one_line(value: Any) -> Any:
    return [_one_line(item) for item in value] if isinstance(value, list) else " ".join(str(value).split())


def _as_text(value: str) -> str:
    """For a heading or a sentence: one line, with no markup."""
    return re.sub(r"[\\`*\[\]|#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(value)).replace("<", "&lt;")


def _as_prose(value: str) -> str:
    """For paragraphs: Markdown's links, emphasis and lists work, but not HTML or a fence that swallows the rest."""
    return re.sub(r"`{3,}|~{3,}", lambda run: "\\" + "\\".join(run[0]), value.strip()).replace("<", "&lt;")


def _fenced(value: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", value))])
    return f"{fence}{language}\n{value.strip()}\n{fence}"


def _python_string(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)
