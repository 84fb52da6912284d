"""The model card: hubtool's marked section, and everything around it, which is the author's."""

from hubtool.release.card.facts import CardFacts
from hubtool.release.card.metadata import card_metadata
from hubtool.release.card.render import render_card

__all__ = ["CardFacts", "card_metadata", "render_card"]
