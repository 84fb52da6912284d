"""SentencePiece vocabularies, such as Llama 2's, Mistral's and Gemma's, which llama.cpp merges by score."""

from collections.abc import Mapping, Sequence
from typing import Any

from hubtool.common.errors import InputError
from hubtool.formats.gguf.pre_tokenizers import flattened
from hubtool.formats.gguf.refusal import Unsupported

SPACE = "▁"
_NEVER_MERGED = -1e9
_KNOWN_STEPS = {"Prepend", "Replace", "Metaspace", "Split"}


def is_sentencepiece(tokenizer: Mapping[str, Any]) -> bool:
    model = tokenizer.get("model", {})
    return model.get("type", "BPE") == "BPE" and bool(model.get("byte_fallback"))


def adds_space(tokenizer: Mapping[str, Any]) -> bool:
    """Whether the tokenizer puts a space before a text. Raises if it does anything to text but mark spaces."""
    steps = flattened(tokenizer.get("normalizer"), "normalizers") + flattened(
        tokenizer.get("pre_tokenizer"), "pretokenizers"
    )
    for step in steps:
        if step["type"] not in _KNOWN_STEPS or step.get("pattern", {"String": " "}) != {"String": " "}:
            raise Unsupported(f"its tokenizer changes text with {step['type']}, which llama.cpp would skip")
    schemes = [step.get("prepend_scheme", "always") for step in steps if step["type"] in ("Prepend", "Metaspace")]
    return any(scheme != "never" for scheme in schemes)


def scores_of(tokenizer: Mapping[str, Any], pieces: Sequence[str]) -> list[float]:
    """Returns each piece's score. tokenizer.json has none, but its merges are in their order."""
    known: dict[str, float] = dict(tokenizer["model"].get("scores", {}))
    for rank, pair in enumerate(tokenizer["model"]["merges"]):
        known.setdefault(pair.replace(" ", "", 1) if isinstance(pair, str) else "".join(pair), -float(rank))
    return [known.get(piece, _NEVER_MERGED) for piece in pieces]


def as_tokenizer_json(content: bytes, settings: Mapping[str, Any], added: Mapping[str, int]) -> dict[str, Any]:
    """Returns a tokenizer.model in the form of a tokenizer.json, with its scores in place of merges."""
    import sentencepiece

    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=content)
    except RuntimeError:
        raise InputError(
            "The source's tokenizer.model is not SentencePiece's. Save a tokenizer.json beside it."
        ) from None
    pieces = {model.id_to_piece(index): index for index in range(len(model))}
    special = {piece: index for piece, index in pieces.items() if model.is_control(index) or model.is_unknown(index)}
    start = {"SpecialToken": {"id": "start"}}
    has_space = settings.get("add_prefix_space") is not False and "".join(model.encode_as_pieces("A")).startswith(SPACE)
    return {
        "model": {
            "byte_fallback": True,
            "vocab": pieces,
            "merges": [],
            "scores": {piece: model.get_score(index) for piece, index in pieces.items()},
        },
        "added_tokens": [
            {"id": index, "content": text, "special": text in special} for text, index in {**special, **added}.items()
        ],
        "normalizer": {"type": "Prepend"} if has_space else None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start] if settings.get("add_bos_token") else [],
            "special_tokens": {"start": {"ids": [model.bos_id()]}},
        },
    }
