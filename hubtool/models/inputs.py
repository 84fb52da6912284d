"""In a worker: seeded inputs for a transformers model, by the kind of input that it takes."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hubtool.models.media import image_shape, noise, with_media
from hubtool.models.tokens import token_batch
from hubtool.runtime.errors import InputError
from hubtool.runtime.progress import log
from hubtool.tensors.lazy import Array, Shape

_TEXT_LENGTH, _LONGEST_TEXT = 32, 256
_WHISPER_POSITIONS = 150  # three seconds of its thirty, which would take most of the gate's time
_POSITION_LIMITS = ("max_position_embeddings", "n_positions", "max_target_positions")


def inputs_for(model: Any, reach: Sequence[int]) -> dict[str, Array]:
    """`reach` are tokens that the adapter added or trained."""
    config, kind = model.config, model.main_input_name
    inputs: dict[str, Array] = {}
    if kind == "input_ids":
        inputs["input_ids"], inputs["attention_mask"] = _text(model, 1, reach)
        if hasattr(config, "vision_config") and not hasattr(config, "image_token_id"):  # such as CLIP, which needs both
            inputs["pixel_values"] = noise((2, *image_shape(config.vision_config)))
        elif _other_senses(model) and not config.is_encoder_decoder:
            return with_media(model, inputs)
    elif kind == "pixel_values":
        inputs[kind] = noise((2, *image_shape(getattr(config, "vision_config", getattr(config, "encoder", config)))))
        if "input_ids" in inspect.signature(model.forward).parameters and not config.is_encoder_decoder:
            inputs["input_ids"], inputs["attention_mask"] = _text(model, 1, reach)
    elif shape := _audio_shape(kind, config):
        inputs[kind] = noise(shape)
    else:
        raise undrivable(model, f"its input, {kind}, is not text, audio or an image of a shape that hubtool knows")

    decoder_config = config.get_text_config(decoder=True)
    if type(model).__name__.endswith("ForSequenceClassification") and kind == "input_ids":
        if config.is_encoder_decoder:  # these classify at the end token, and want as many in each row
            ids, end = inputs["input_ids"], config.eos_token_id
            ids[ids == end] = end + 1
            ids[np.arange(len(ids)), inputs["attention_mask"].sum(axis=1) - 1] = end
        elif decoder_config.pad_token_id is None:  # then a decoder classifies one row at a time
            inputs = {name: values[:1] for name, values in inputs.items()}
    elif (
        config.is_encoder_decoder
        and hasattr(decoder_config, "vocab_size")
        and "Classification" not in type(model).__name__
    ):
        inputs["decoder_input_ids"] = _text(model, 2, reach)[0][: len(inputs[kind])]
    return inputs


def is_whisper(config: Any) -> bool:
    return bool(config.model_type == "whisper")


def _other_senses(model: Any) -> list[str]:
    return [name for name in ("vision_config", "audio_config") if getattr(model.config, name, None) is not None]


def what_inputs_cover(model: Any, inputs: Mapping[str, Array]) -> list[str]:
    """For the card of a model that takes more than text."""
    if not _other_senses(model):
        return []
    if "pixel_values" in inputs or "input_features" in inputs:
        return [f"The inputs held {'a picture' if 'pixel_values' in inputs else 'a sound'} as well as text."]
    log.warning("hubtool cannot make a picture or a sound for this model, so it ran on text. Every tensor is compared.")
    return ["The inputs were text alone. The parts for pictures or sound were compared tensor by tensor, and not run."]


def undrivable(model: Any, cause: str) -> InputError:
    return InputError(
        f"hubtool cannot run {type(model).__name__} to compare outputs: {cause}. "
        "--verify load checks names and shapes only, and marks the release as unverified."
    )


def _text(model: Any, seed: int, reach: Sequence[int]) -> tuple[Array, Array]:
    config = model.config.get_text_config(decoder=seed == 2 or None)
    past_every_bucket = getattr(config, "relative_attention_max_distance", 0) + 12
    limits = [limit - 2 for key in _POSITION_LIMITS if (limit := getattr(config, key, None) or 0) > 2]
    length = min(max(_TEXT_LENGTH, past_every_bucket, len(reach) + 4), _LONGEST_TEXT, *limits)
    pad_id = getattr(config, "pad_token_id", None) or 0
    ids, mask = token_batch(seed, config.vocab_size, length, pad_id if 0 <= pad_id < config.vocab_size else 0, reach)
    for kind in ("image", "video", "audio"):  # a placeholder token would ask for features that are not there
        ids[ids == getattr(model.config, f"{kind}_token_id", None)] = 0
    return ids, mask


def _audio_shape(kind: str, config: Any) -> Shape | None:
    if kind == "input_values":  # a spectrogram where the config sizes one, else a second of sound
        return (1, config.max_length, config.num_mel_bins) if hasattr(config, "num_mel_bins") else (1, 16_000)
    if kind != "input_features":
        return None
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        positions = config.max_source_positions
        return (1, config.num_mel_bins, 2 * (min(positions, _WHISPER_POSITIONS) if is_whisper(config) else positions))
    width = getattr(config, "input_feat_per_channel", None) or getattr(config, "feature_projection_input_dim", None)
    width = width or getattr(getattr(config, "encoder_config", None), "num_mel_bins", None)
    return (1, 200, width) if width else None
