"""Finds llama.cpp's name for a pre-tokenizer. llama.cpp has each one built in, and a file only names it."""

from collections.abc import Mapping
from typing import Any

from hubtool.formats.gguf.refusal import UnknownToHubtool, Unsupported

_CONTRACTIONS_AND_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_MARKS_AND_SPACES = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN2 = _CONTRACTIONS_AND_WORDS + r"\p{N}" + _MARKS_AND_SPACES
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_LLAMA3 = _CONTRACTIONS_AND_WORDS + r"\p{N}{1,3}" + _MARKS_AND_SPACES
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+", rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*")
_MARKS_WITH_SLASHES = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = "|".join((*_CASED_WORDS, r"\p{N}")) + _MARKS_WITH_SLASHES
_GPT_4O = (
    "".join(f"{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|" for word in _CASED_WORDS) + r"\p{N}{1,3}" + _MARKS_WITH_SLASHES
)
_DIGITS, _GPT2, _BYTES = "each digit", "GPT-2's pattern, then bytes", "bytes"

# By the pre-tokenizer's steps, and whether a word that is in the vocabulary skips the merges.
_NAMES = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGITS, _GPT2), False): "smollm",
    ((_QWEN2, _BYTES), False): "qwen2",
    ((_QWEN35, _BYTES), False): "qwen35",
    ((_LLAMA3, _BYTES), True): "llama-bpe",
    ((_LLAMA3, _BYTES), False): "smaug-bpe",  # also Phi-4
    ((_TEKKEN, _BYTES), True): "tekken",
    ((_GPT_4O, _BYTES), False): "gpt-4o",  # Phi-4-mini
}
_BPE_EXTRAS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")


def pre_tokenizer_name(tokenizer: Mapping[str, Any]) -> str:
    """Returns llama.cpp's name for the pre-tokenizer in a parsed tokenizer.json. Raises if none is known."""
    model, steps = tokenizer.get("model", {}), flattened(tokenizer.get("pre_tokenizer"), "pretokenizers")
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    if model.get("type", "BPE") != "BPE" or any(map(model.get, _BPE_EXTRAS)) or not is_byte_level:
        raise Unsupported("its tokenizer is neither byte-level BPE nor SentencePiece's BPE")
    if changes := sorted(normalizers(tokenizer) - {"NFC"}):
        raise Unsupported(f"its tokenizer changes text with {', '.join(changes)}, which llama.cpp would skip")
    if name := _NAMES.get((tuple(map(_step_key, steps)), bool(model.get("ignore_merges")))):
        return name
    raise UnknownToHubtool(f"its pre-tokenizer is not one of {', '.join(_NAMES.values())}")


def normalizers(tokenizer: Mapping[str, Any]) -> set[str]:
    return {step["type"] for step in flattened(tokenizer.get("normalizer"), "normalizers")}


def flattened(step: Mapping[str, Any] | None, key: str) -> list[Mapping[str, Any]]:
    if step is None:
        return []
    return [leaf for part in step[key] for leaf in flattened(part, key)] if step["type"] == "Sequence" else [step]


def _step_key(step: Mapping[str, Any]) -> str:
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return _DIGITS
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return _GPT2 if step.get("use_regex", True) else _BYTES
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return pattern  # the same, for patterns that match every character
    return "unknown"
