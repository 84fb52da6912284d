"""A card's metadata: what the route found, under what `card.body` and the recipe state."""

from typing import Any

from hubtool.recipes.schema import Recipe
from hubtool.release.card.document import OUR_KEYS, Card, parse_card, words
from hubtool.release.card.facts import CardFacts
from hubtool.release.card.markdown import one_line
from hubtool.release.card.results import model_index
from hubtool.runtime.errors import InputError

LICENSE_KEYS = ("license", "license_name", "license_link")


def body_of(recipe: Recipe) -> Card:
    return parse_card(recipe.card.text or "", "card.body")


def release_name(facts: CardFacts, recipe: Recipe) -> str:
    return recipe.repo.partition("/")[2] if recipe.repo else recipe.name or facts.title


def card_metadata(facts: CardFacts, recipe: Recipe) -> dict[str, Any]:
    in_body = body_of(recipe).metadata
    ours = {key: facts.metadata[key] for key in OUR_KEYS if facts.metadata.get(key)}
    metadata = facts.metadata | (dict.fromkeys(LICENSE_KEYS) if "license" in in_body else {}) | in_body | ours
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
    metadata["model-index"] = model_index(name, metadata.get("model-index"), recipe.results, task)
    return {key: value for key, value in sorted(metadata.items()) if value not in (None, "", [])}
