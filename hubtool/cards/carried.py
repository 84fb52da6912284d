"""Collects card content from a checkpoint's README and training log, and from its base's card."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from hubtool.cards.boilerplate import is_generated, prose_of, without_samples
from hubtool.cards.document import MAX_CARD_BYTES, OUR_KEYS, Card, parse_card, read_card_loosely, split_card
from hubtool.cards.facts import Prose
from hubtool.cards.markdown import chapters_of, closed, paragraphs
from hubtool.cards.metadata import words
from hubtool.cards.render import LICENSE_KEYS
from hubtool.cards.results import entries_of, training_section
from hubtool.common.errors import InputError
from hubtool.common.files import read_json, read_text
from hubtool.common.privacy import without_home_paths, without_local_paths
from hubtool.common.progress import log, without_notes
from hubtool.hub.names import is_repo_id
from hubtool.recipes.schema import Recipe
from hubtool.release.file_kinds import STATE_NAME
from hubtool.release.manifest import CARD_NAME

# A base that lists more is multilingual, and its fine-tune is most likely for only one of them.
_MOST_LANGUAGES_INHERITED = 3
_TRL_LEFTOVERS = ("model_name", "licence")

_STOCK_COMMENT = re.compile(r"^# (For reference on model card metadata|Doc / guide:).*\n", re.M)


@dataclass(frozen=True)
class InheritedCard:
    metadata: dict[str, Any]
    prose: Prose
    base: str | None
    """The Hub id of the model that this one was trained from."""
    task_of_base: str | None
    front_matter: str
    """The README's metadata as it was typed."""


def inherited_card(
    own: Mapping[str, Path], of_base: Mapping[str, Path], base_id: str | None, recipe: Recipe
) -> InheritedCard:
    """Returns what the card inherits from the files of the checkpoint, `own`, and of its base, `of_base`."""
    readme, inherited = _readme(own), _card_of_base(of_base)
    base = base_id if base_id and is_repo_id(base_id) else _hub_id_of_release(inherited) or _named_base(readme)
    readme = _without_private_parts(readme, keeps_samples=recipe.card.samples)
    left_out = (*OUR_KEYS, *LICENSE_KEYS, *_TRL_LEFTOVERS)
    metadata = {key: value for key, value in readme.metadata.items() if key not in left_out}
    metadata["tags"] = [tag for tag in words(metadata.get("tags")) if not re.match(r"peft$|base_model:", tag)]
    try:
        entries_of(metadata.get("model-index"))
    except InputError as error:
        log.warning(f"{own[CARD_NAME]}: {error} For now, it is left out of the card.")
        del metadata["model-index"]
    languages = words(inherited.metadata.get("language"))
    if not metadata.get("language") and len(languages) <= _MOST_LANGUAGES_INHERITED:
        metadata["language"] = languages
    metadata |= _license(inherited, readme, has_file="LICENSE" in own or "LICENSE" in of_base)
    if base:
        metadata |= {"base_model": base, "base_model_relation": "finetune"}
    task = next(iter(words(inherited.metadata.get("pipeline_tag"))), None)
    prose = prose_of(readme, base)
    if is_generated(readme):
        prose = Prose(*map(without_local_paths, astuple(prose)))
    return InheritedCard(metadata, _with_training(readme, prose, own), base, task, readme.front_matter)


def base_to_ask_for_license(own: Mapping[str, Path], of_bases: Iterable[Mapping[str, Path]]) -> str | None:
    """Returns the Hub id of the base that the checkpoint's README names, unless some README states a licence."""
    with without_notes():  # planning reports what is wrong with a README
        readme, *others = map(_card_of_base, (own, *of_bases))
    return None if any(card.metadata.get("license") for card in (readme, *others)) else _named_base(readme)


def license_of_base(base: str, readme: str) -> dict[str, str]:
    license = _license(_card_of_base({CARD_NAME: Path(readme)}), Card({}, ""), has_file=False)
    if "license_link" in license:  # it may name a file in the base's repo
        license["license_link"] = urljoin(f"https://huggingface.co/{base}/blob/main/", license["license_link"])
    return license


def license_and_citations(files: Mapping[str, Path]) -> tuple[dict[str, str], Prose]:
    """Returns what goes with a timm model's weights. The rest of its README is about the source's own repo."""
    readme = _card_of_base(files)
    citations = [str(chapter) for chapter in chapters_of(readme.text) if chapter.name.lower().startswith("citation")]
    return _license(readme, Card({}, ""), has_file=False), Prose(details=without_home_paths("".join(citations)))


def _without_private_parts(readme: Card, *, keeps_samples: bool) -> Card:
    """Returns the README without the samples and the paths in metadata that a library put there."""
    if not is_generated(readme):
        content = str(readme) if readme.front_matter else readme.text
        cleaned = without_home_paths(content)
        if cleaned == content:
            return readme
        log.info("Removing home folder paths from the checkpoint's README")
        return parse_card(cleaned, "the checkpoint's README")
    metadata, text = _without_paths(readme.metadata), readme.text
    if not keeps_samples:
        text = without_samples(text)
        if metadata.pop("widget", None) or text != readme.text:
            log.info("Leaving out the training samples in the checkpoint's README. card.samples = true keeps them.")
    return Card(metadata, text, _STOCK_COMMENT.sub("", readme.front_matter))


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [cleaned for item in value if (cleaned := _without_paths(item)) == item or not isinstance(item, str)]
    return without_local_paths(value) if isinstance(value, str) else value


def _readme(files: Mapping[str, Path]) -> Card:
    if CARD_NAME not in files:
        return Card({}, "")
    content = read_text(files[CARD_NAME], MAX_CARD_BYTES)
    try:
        return parse_card(content, str(files[CARD_NAME]))
    except InputError as error:
        log.warning(f"{error} For now, it is left out of the card.")
        return Card({}, split_card(content)[1])


def _card_of_base(files: Mapping[str, Path]) -> Card:
    """Only its metadata is used, and the publisher cannot mend it, so no fault in it stops a build."""
    if CARD_NAME not in files or files[CARD_NAME].stat().st_size > MAX_CARD_BYTES:
        return Card({}, "")
    try:
        return parse_card(read_card_loosely(files[CARD_NAME]), "the base's README")
    except InputError as error:
        log.warning(f"{error} For now, no licence is taken from it.")
        return Card({}, "")


def _hub_id_of_release(base: Card) -> str | None:
    """Returns the Hub id for a base that is a local hubtool release: its repo or, if it has none, its own base."""
    if "hubtool" not in words(base.metadata.get("tags")):
        return None
    names = [*re.findall(r'^repo = "(.*)"$', base.text, re.M), *words(base.metadata.get("base_model"))]
    return next(filter(is_repo_id, names), None)


def _named_base(readme: Card) -> str | None:
    """Returns the Hub id of the base that the README names, if it can be trusted."""
    named = next(filter(is_repo_id, words(readme.metadata.get("base_model"))), None)
    # peft writes whatever the base was loaded from, and `output/base` looks like an id. Other libraries check first.
    if readme.metadata.get("library_name") == "peft" and f"huggingface.co/{named})" not in readme.text:
        return None
    return named


def _license(inherited: Card, own: Card, *, has_file: bool) -> dict[str, str]:
    """Returns the licence's metadata, or nothing if the cards disagree, since the publisher must then choose."""
    of_base, of_own = (words(card.metadata.get("license")) for card in (inherited, own))
    if of_base and of_own and of_base != of_own:
        log.info(f"The base's card says {', '.join(of_base)}, and the checkpoint's says {', '.join(of_own)}.")
        return {}
    if len(of_base or of_own) != 1:
        return {}
    stated = inherited.metadata | own.metadata
    license = {key: found[0] for key in LICENSE_KEYS if (found := words(stated.get(key)))}
    is_complete = "license_name" in license and ("license_link" in license or has_file)
    return license if license.get("license") != "other" or is_complete else {}


def _with_training(readme: Card, prose: Prose, own: Mapping[str, Path]) -> Prose:
    """Adds a training section from the log if the README lacks the run's figures, as peft's and trl's do."""
    text = prose.opening + prose.details
    tells_enough = bool(text.strip()) and (not is_generated(readme) or "hyperparameters" in text.lower())
    if STATE_NAME not in own or tells_enough:
        return prose
    try:
        section = training_section(read_json(own[STATE_NAME]))
    except InputError as error:
        log.warning(f"{error} For now, the card has no training details.")
        return prose
    return replace(prose, details=paragraphs(section, closed(prose.details)))
