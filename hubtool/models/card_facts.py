"""What the card says of a transformers model."""

import re
from pathlib import Path
from typing import Any

import yaml

from hubtool.hub.names import is_repo_id
from hubtool.models.layout import Layout
from hubtool.release.card import CardFacts
from hubtool.runtime.files import read_text
from hubtool.runtime.progress import log

# By the end of a class's name.
_PIPELINE_TAGS = {
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForConditionalGeneration": "text-generation",
    "ForMaskedLM": "fill-mask",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageClassification": "image-classification",
    "ForAudioClassification": "audio-classification",
    "ForObjectDetection": "object-detection",
    "ForCTC": "automatic-speech-recognition",
    "Model": "feature-extraction",
}
_PIPELINE_SAMPLES = {
    "automatic-speech-recognition": "np.zeros(16000, np.float32)",
    "text-generation": '"Once upon a time", max_new_tokens=20',
    "text-classification": '"What a fine day."',
}
_LICENSE_KEYS = ("license", "license_name", "license_link")


def card_facts(
    *,
    method: str,
    layout: Layout,
    config: dict[str, Any],
    files: dict[str, bytes],
    own_files: dict[str, Path],
    base_files: dict[str, Path],
    base_id: str | None,
    same_class: bool,
    untied: bool,
) -> CardFacts:
    """`files` are the release's small files. `own_files` are those taken from the checkpoint."""
    inherited, own = (_front_matter(taken.get("README.md")) for taken in (base_files, own_files))
    tag = next((tag for ending, tag in _PIPELINE_TAGS.items() if layout.class_name.endswith(ending)), None)
    is_seq2seq = layout.class_name.endswith("ForConditionalGeneration")
    if is_seq2seq and "num_mel_bins" in config:
        tag = "automatic-speech-recognition"
    can_run = "tokenizer_config.json" in files and not (is_seq2seq and tag == "text-generation")
    sample = _PIPELINE_SAMPLES.get(tag or "") if can_run else None
    if same_class and not sample and isinstance(inherited.get("pipeline_tag"), str):
        tag = inherited["pipeline_tag"]
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": tag,
        "language": _words(own.get("language") or inherited.get("language")),
        **_license(inherited, own),
        **({"base_model": base_id, "base_model_relation": "finetune"} if base_id and is_repo_id(base_id) else {}),
    }
    values = {
        "base": base_id,
        "model_type": str(config.get("model_type", "transformers")),
        "method": method,
        "auto_class": layout.stock.name,
        "remote_code": layout.stock.trust_remote_code,
        "pipeline_tag": tag,
        "pipeline_sample": sample,
        "untied": untied,
    }
    return CardFacts("adapter.md.jinja", f"Fine-tuned {values['model_type']} model", metadata, values)


def _front_matter(readme: Path | None) -> dict[str, Any]:
    block = re.match(r"\s*---\n(.*?)\n---", read_text(readme), re.S) if readme else None
    try:
        values = yaml.load(block[1], yaml.BaseLoader) if block else None  # all text, or Norwegian's `no` is false
    except yaml.YAMLError:
        values = None
    return values if isinstance(values, dict) else {}


def _words(value: object) -> list[str]:
    return [word for word in (value if isinstance(value, list) else [value]) if isinstance(word, str) and word]


def _license(inherited: dict[str, Any], own: dict[str, Any]) -> dict[str, str]:
    """The base's licence, unless the adapter's card states another: then which one holds is the publisher's call."""
    of_base, of_adapter = (_words(card.get("license")) for card in (inherited, own))
    if len(of_base) != 1 or of_adapter not in ([], of_base):
        if of_base and of_adapter:
            log.info(f"The base's card says {', '.join(of_base)}, and the adapter's says {', '.join(of_adapter)}.")
        return {}
    license = {key: words[0] for key in _LICENSE_KEYS if (words := _words(inherited.get(key)))}
    return license if license["license"] != "other" or len(license) == len(_LICENSE_KEYS) else {}
