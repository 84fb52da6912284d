"""Renders the card of a new release. Authors' text is only ever a value, never part of a template."""

from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import model_cards
from hubtool.cards.document import END, OUR_KEYS, SECTION, START, Card, parse_card, without_section
from hubtool.cards.facts import CardFacts, Prose
from hubtool.cards.markdown import (
    as_text,
    chapters_of,
    closed,
    fenced,
    one_line,
    paragraphs,
    python_string,
    split_title,
)
from hubtool.cards.metadata import rewritten, words
from hubtool.cards.results import model_index, results_section, scores_section
from hubtool.common.errors import InputError
from hubtool.common.version import __version__
from hubtool.recipes.lockfile import Pins
from hubtool.recipes.schema import Recipe, Source
from hubtool.release.checks import Verification
from hubtool.release.formats import FORMATS

if TYPE_CHECKING:
    import jinja2

LICENSE_KEYS = ("license", "license_name", "license_link")

_MATCHED = {
    "recorded": "those recorded in training",
    "checkpoint": "those of its source",
    "original": "those of the adapter on the original weights",
}


def render_card(facts: CardFacts, recipe: Recipe, sources: Pins, verification: Verification, reproducible: bool) -> str:
    verification = verification.unmeasured()
    metadata, body, stated = card_metadata(facts, recipe), body_of(recipe).text, recipe.card
    prose = _with_body_first(facts.prose, without_section(body))
    name = f"# {as_text(stated.title or release_name(facts, recipe))}"
    citation = paragraphs("## Citation", fenced(stated.citation, "bibtex")) if stated.citation else ""
    page = {
        "title": name if stated.title else prose.title or name,
        "introduced": bool(stated.summary) or _introduces_model(prose.opening),
        "opening": _author_text(stated.summary or "", prose.opening),
        "results": results_section(recipe.results),
        "limits": _author_text(stated.limits or ""),
        "details": _author_text(prose.details, citation),
        "table": facts.table,
        "scores": scores_section(facts.evaluation),
        "start": START,
        "end": END,
    }
    values = {
        "page": page,
        "repo": recipe.repo,
        "related": {spec.title: recipe.related[name] for name, spec in FORMATS.items() if name in recipe.related},
        "card": stated,
        "sources": _by_title(sources),
        "verification": verification,
        "matched": _MATCHED.get(verification.verdict),
        "is_rounded": any(check.kind == "published" for check in verification.results),
        "has_license": "license" in metadata,
        "includes_adapter": recipe.include_adapter,
        "reproducible": reproducible,
        "version": __version__,
    }
    text = _templates().get_template(facts.template).render(facts.values | values)
    if (place := SECTION.search(body)) and (section := SECTION.search(text)):  # the body is a whole card
        text = paragraphs(_author_text(body[: place.start()]), section[0], _author_text(body[place.end() :]))
    typed = [each for each in (body_of(recipe).front_matter, facts.front_matter) if each]
    return str(Card(metadata, text, rewritten(typed[0], metadata, typed[1:]) if typed else ""))


def _by_title(sources: Pins) -> dict[str, Source]:
    """Returns the sources from the latest to the earliest, by what the card calls them."""
    titled = {"source": sources["source"]} if "source" in sources else {}
    *adapters, base = sources["base"].with_its_bases() if "base" in sources else [None]
    titles = [f"earlier adapter {number}" for number in range(len(adapters), 0, -1)]
    titled |= {title: adapter for title, adapter in zip(titles, adapters, strict=True) if adapter}
    return titled | {"base": base} if base else titled


def _with_body_first(readme: Prose, body: str) -> Prose:
    """Returns the recipe's whole body, followed by the README's sections that have other headings."""
    if not body.strip():
        return readme
    title, text = split_title(body)
    taken = {chapter.name.casefold() for chapter in chapters_of(text)}
    opening, *chapters = chapters_of(paragraphs(readme.opening, readme.details))
    rest = "".join(str(chapter) for chapter in chapters if chapter.name.casefold() not in taken)
    about = paragraphs("## About the checkpoint", opening.body) if opening.body.strip() else ""
    return replace(readme, title=title or readme.title, opening=text, details=paragraphs(about, rest))


def _introduces_model(opening: str) -> bool:
    """Returns whether the opening says what the model is. A trainer's does not if the base was unknown to it."""
    return bool(opening.strip()) and not opening.lstrip().startswith(("#", "It achieves", "It was", "It has been"))


def _author_text(*texts: str) -> str:
    return paragraphs(*(closed(without_section(text)) for text in texts))


@cache
def _templates() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(model_cards.FOLDER),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"text": as_text, "python": python_string}
    return environment


def body_of(recipe: Recipe) -> Card:
    return parse_card(recipe.card.text or "", "card.body")


def release_name(facts: CardFacts, recipe: Recipe) -> str:
    return recipe.repo.partition("/")[2] if recipe.repo else recipe.name or facts.title


def card_metadata(facts: CardFacts, recipe: Recipe) -> dict[str, Any]:
    in_body = body_of(recipe).metadata
    ours = {key: facts.metadata[key] for key in OUR_KEYS if facts.metadata.get(key)}
    inherited = facts.metadata if facts.metadata.get("license") else facts.metadata | recipe.base_license
    metadata = inherited | (dict.fromkeys(LICENSE_KEYS) if "license" in in_body else {}) | in_body | ours
    if recipe.license:
        metadata |= {key: getattr(recipe, key) for key in LICENSE_KEYS}
    if len(licenses := words(metadata.get("license"))) > 1:
        raise InputError(f"card.body states {len(licenses)} licences. State one, and name the others in its text.")
    metadata["license"] = next(iter(licenses), None)
    if metadata.get("license") == "other" and not metadata.get("license_link"):
        metadata["license_link"] = "LICENSE"
    for key, stated in (("language", recipe.language), ("datasets", recipe.datasets)):
        metadata[key] = [one_line(word) for word in stated or words(metadata.get(key))]
    tags = [*words(facts.metadata.get("tags")), *words(in_body.get("tags")), *recipe.tags, "hubtool"]
    metadata["tags"] = list(dict.fromkeys(map(one_line, tags)))
    metadata["pipeline_tag"] = task = recipe.pipeline_tag or metadata.get("pipeline_tag")
    name = one_line(recipe.card.title or release_name(facts, recipe))
    metadata["model-index"] = model_index(name, metadata.get("model-index"), recipe.results, task, facts.evaluation)
    return {key: value for key, value in sorted(metadata.items()) if value not in (None, "", [])}
