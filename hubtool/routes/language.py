"""The language of a converted model, for the routes of transformers models."""

from dataclasses import replace

from hubtool.models.languages import Language
from hubtool.release.checks import Assumption
from hubtool.routes.base import ConvertedModel, Question

_OF_SPEECH = (
    "it was not trained for one language, so it detects the language of each clip",
    "State the language with --set language=CODE, or list several.",
)
_OF_TEXT = (
    "it was not trained for one target language, so its users must pass `forced_bos_token_id`",
    "State the target with --set language=CODE, as the tokenizer spells it, or keep the choice open with --set "
    "generation.forced_bos_token_id=null.",
)


def is_about_language(assumption: Assumption) -> bool:
    """Each build decides that anew, so it is not handed on from an earlier adapter or release."""
    return assumption.text in (_OF_SPEECH[0], _OF_TEXT[0])


def with_language(converted: ConvertedModel, language: Language, model_type: object) -> ConvertedModel:
    """Returns the model with the language in its card or, if that is unknown, with the assumption."""
    if language.is_unknown:
        text, remedy = _OF_SPEECH if model_type == "whisper" else _OF_TEXT
        facts = "The model knows many languages, and no file says which it was trained for."
        question = Question(facts, "Is it meant for several languages?", remedy)
        return replace(
            converted,
            caveats=(*converted.caveats, Assumption(text, remedy)),
            questions=(*converted.questions, question),
        )
    if language.code:
        return replace(
            converted, card=replace(converted.card, metadata=converted.card.metadata | {"language": [language.code]})
        )
    return converted
