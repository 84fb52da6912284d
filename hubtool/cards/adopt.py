"""Merges a card whose original is not known: one made by hand, or an edited one from hubtool 0.1.0."""

from typing import Any

from hubtool.cards.boilerplate import without_old_claims
from hubtool.cards.document import OUR_KEYS, SECTION, START, Card, without_section
from hubtool.cards.markdown import as_text, chapters_of, closed, paragraphs, split_title
from hubtool.cards.merge import Conflict, MergedCard, merge_metadata, with_section
from hubtool.cards.metadata import rewritten
from hubtool.release.manifest import Manifest

_RECIPE_KEYS = {"model-index": "results", "license_name": "license", "license_link": "license"}


def adopt_card(theirs: Card, ours: Card, old: Manifest | None, recipe: dict[str, Any]) -> MergedCard:
    """Keeps all of their text, and adds our sections under other headings, except those that they deleted."""
    old_recipe = old.recipe if old else {}
    text, conflicts = _with_new_wording(_without_hubtool_section(theirs.text, old), old_recipe, recipe)
    present = {chapter.name.casefold() for chapter in chapters_of(text)}
    built_before = without_section(old.card or "") if old else ""
    opening, *chapters = chapters_of(without_section(ours.text))
    fresh = [chapter for chapter in chapters if str(chapter).strip() not in built_before]
    added = [str(chapter) for chapter in fresh if chapter.name.casefold() not in present]
    differing = [c.name for c in fresh if c.name.casefold() in present and str(c).strip() not in text]
    warnings = [f"The card keeps its own wording under '{name}'. Check that it still holds." for name in differing]
    if text.strip() and split_title(opening.body)[1].strip() not in text + built_before:
        warnings.append("The card keeps its own opening. Check that it still holds.")
    text = paragraphs(closed(text) or opening.body, *added)
    metadata, _ = merge_metadata(_assumed_ancestor(theirs, ours, old_recipe, recipe), theirs.metadata, ours.metadata)
    return MergedCard(
        Card(metadata, with_section(text, ours), rewritten(theirs.front_matter, metadata, [ours.front_matter])),
        conflicts,
        warnings,
    )


def _without_hubtool_section(text: str, old: Manifest | None) -> str:
    """Removes what hubtool wrote about the old release, leaving a start marker where its section was."""
    if section := SECTION.search(text):
        return without_section(text[: section.start()]) + START + without_section(text[section.end() :])
    text = without_section(text)
    if old is None:
        return text
    if section := SECTION.search(old.card or ""):  # some editors drop comments
        return text.replace(section[1].strip(), START)
    return without_old_claims(text, old.verification.checks)


def _with_new_wording(text: str, old: dict[str, Any], new: dict[str, Any]) -> tuple[str, list[Conflict]]:
    """Applies to the text what changed in [card] between two recipes, and returns it with the conflicts."""
    conflicts = []
    for key in ("summary", "title", "limits", "citation"):
        before, now = (_card_field(recipe, key) for recipe in (old, new))
        if now == before or now in text:
            continue
        if before and before in text:
            text = text.replace(before, now, 1)
        elif before:
            title, rest = split_title(text)
            under = {"title": title, "summary": chapters_of(rest)[0].body}
            under |= {chapter.name.lower(): chapter.body for chapter in chapters_of(rest)}
            if found := under.get(key, "").strip():
                conflicts.append(Conflict(found, now))
                text = text.replace(found, now, 1)
        elif key in ("title", "summary"):
            title, rest = split_title(text)
            text = paragraphs(now, rest) if key == "title" else paragraphs(title, now, rest)
    return text, conflicts


def _card_field(recipe: dict[str, Any], key: str) -> str:
    stated = recipe.get("card")
    value = str(stated.get(key, "")).strip() if isinstance(stated, dict) else ""
    return f"# {as_text(value)}" if value and key == "title" else value


def _assumed_ancestor(theirs: Card, ours: Card, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Returns a merge ancestor that lets their values win, except for hubtool's keys and newly stated ones."""
    ancestor = {}
    for key in (theirs.metadata.keys() & ours.metadata.keys()) - {"tags", "datasets"}:
        name = _RECIPE_KEYS.get(key, key)
        is_newly_stated = name in new and new[name] != old.get(name)
        ancestor[key] = (theirs if key in OUR_KEYS or is_newly_stated else ours).metadata[key]
    return ancestor
