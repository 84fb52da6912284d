"""Seeded inputs for a transformers model: token ids, pictures and sounds. Functions of a model run in a worker."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hubtool.common.frameworks import torch
from hubtool.common.progress import log
from hubtool.tensors.lazy import Array, Shape

_TEXT_LENGTH, _LONGEST_TEXT = 32, 256
_DECODER_SEED = 2
_SPECTROGRAM_FRAMES = 16
_WHISPER_POSITIONS = 150  # three seconds of its thirty, which would take most of the verifier's time
_POSITION_LIMITS = ("max_position_embeddings", "n_positions", "max_target_positions")
Media = dict[str, Array]
# T5's last relative-position bucket starts below 128, so this length reaches every one.
PAST_EVERY_BUCKET = 130


def inputs_for(model: Any, trained_tokens: Sequence[int], *, media: bool = True) -> dict[str, Array]:
    """Returns inputs for one forward pass. `trained_tokens`, which the adapter added or trained, are among them."""
    config, kind = model.config, model.main_input_name
    takes = inspect.signature(model.forward).parameters
    inputs: dict[str, Array] = {}
    if "past_values" in takes:
        return _time_series(config, takes)
    if kind not in takes and "pixel_values" in takes:  # a class that does not name its main input
        kind = "pixel_values"
    if kind == "inputs":  # a speech encoder and a decoder, which takes what its encoder does
        kind = model.encoder.main_input_name
    if kind == "input_ids":
        inputs["input_ids"], inputs["attention_mask"] = _text(model, 1, trained_tokens)
        if hasattr(config, "vision_config") and not hasattr(config, "image_token_id"):  # such as CLIP, which needs both
            inputs["pixel_values"] = noise((2, *image_shape(config.vision_config)))
        elif media and _media_configs(model) and not config.is_encoder_decoder:
            return with_media(model, inputs)
    elif kind == "pixel_values":
        inputs[kind] = _pictures_or_video(config)
        # A detector's decoder takes no tokens, so its text is a query.
        if "input_ids" in takes and "decoder_input_ids" not in takes:
            inputs["input_ids"], inputs["attention_mask"] = _text(model, 1, trained_tokens)
    elif kind == "pixel_values_videos":
        inputs[kind] = _pictures_or_video(config)
    elif shape := _audio_shape(kind, getattr(config, "encoder", config)):
        inputs[kind] = noise(shape)
    else:
        raise ValueError(f"its input, {kind}, is not text, sound, a picture, a video or a time series of a known shape")

    decoder_config = config.get_text_config(decoder=True)
    if type(model).__name__.endswith("ForSequenceClassification") and kind == "input_ids":
        if config.is_encoder_decoder:  # these classify at the end token, and want as many in each row
            ids, end = inputs["input_ids"], config.eos_token_id
            ids[ids == end] = end + 1
            ids[np.arange(len(ids)), inputs["attention_mask"].sum(axis=1) - 1] = end
        elif decoder_config.pad_token_id is None:  # then a decoder classifies one row at a time
            inputs = {name: values[:1] for name, values in inputs.items()}
    elif "decoder_input_values" in takes and "speaker_embeddings" in takes:  # it decodes a spectrogram
        rows = len(inputs[kind])
        inputs["decoder_input_values"] = noise((rows, _SPECTROGRAM_FRAMES, config.num_mel_bins))
        inputs["speaker_embeddings"] = noise((rows, config.speaker_embedding_dim))
    elif (
        config.is_encoder_decoder
        and hasattr(decoder_config, "vocab_size")
        and "Classification" not in type(model).__name__
        and "Detection" not in type(model).__name__
    ):
        inputs["decoder_input_ids"] = _text(model, _DECODER_SEED, trained_tokens)[0][: len(inputs[kind])]
    return inputs


def is_whisper(config: Any) -> bool:
    return bool(config.model_type == "whisper")


def _media_configs(model: Any) -> list[str]:
    return [name for name in ("vision_config", "audio_config") if getattr(model.config, name, None) is not None]


def what_inputs_cover(model: Any, inputs: Mapping[str, Array]) -> list[str]:
    """Returns the card's sentence on what the inputs held, if the model takes more than text."""
    if not _media_configs(model):
        return []
    if "pixel_values" in inputs or "input_features" in inputs:
        return [f"The inputs held {'a picture' if 'pixel_values' in inputs else 'a sound'} as well as text."]
    log.warning("hubtool cannot make a picture or a sound for this model, so it ran on text. Every tensor is compared.")
    return ["The inputs were text alone. The parts for pictures or sound were compared tensor by tensor, and not run."]


def _pictures_or_video(config: Any) -> Array:
    part = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    if not hasattr(part, "image_size") and hasattr(getattr(part, "backbone_config", None), "image_size"):
        part = part.backbone_config
    frames = getattr(part, "num_frames", None) or getattr(part, "frames_per_clip", None)
    return noise((1, frames, *image_shape(part)) if frames else (2, *image_shape(part)))


def _time_series(config: Any, takes: Collection[str]) -> dict[str, Array]:
    if "past_time_features" not in takes:
        channels = (config.num_input_channels,) if hasattr(config, "num_input_channels") else ()
        frequency = {"freq": np.zeros(2, np.int64)} if "freq" in takes else {}
        return {"past_values": noise((2, config.context_length, *channels)), **frequency}
    past, future = config.context_length + max(config.lags_sequence), config.prediction_length
    channels = (config.input_size,) if config.input_size > 1 else ()
    features = config.num_time_features + config.num_dynamic_real_features
    inputs = {
        "past_values": noise((2, past, *channels)),
        "past_time_features": noise((2, past, features)),
        "past_observed_mask": np.ones((2, past, *channels), np.float32),
        "future_values": noise((2, future, *channels)),
        "future_time_features": noise((2, future, features)),
        "static_categorical_features": np.zeros((2, config.num_static_categorical_features), np.int64),
        "static_real_features": noise((2, config.num_static_real_features)),
    }
    return {name: values for name, values in inputs.items() if values.size or not name.startswith("static")}


def _text(model: Any, seed: int, trained_tokens: Sequence[int]) -> tuple[Array, Array]:
    whole = getattr(model.config, "model_config", model.config)  # of a speech model that comes with its vocoder
    config = whole.get_text_config(decoder=True if seed == _DECODER_SEED else None)
    past_every_bucket = getattr(config, "relative_attention_max_distance", 0) + 12
    limits = [limit - 2 for key in _POSITION_LIMITS if (limit := getattr(config, key, None) or 0) > 2]
    length = min(max(_TEXT_LENGTH, past_every_bucket, len(trained_tokens) + 4), _LONGEST_TEXT, *limits)
    pad_id = getattr(config, "pad_token_id", None) or 0
    if not 0 <= pad_id < config.vocab_size:
        pad_id = 0
    ids, mask = token_batch(seed, config.vocab_size, length, pad_id, trained_tokens)
    for kind in ("image", "video", "audio"):  # a placeholder token would ask for features that are not there
        ids[ids == getattr(model.config, f"{kind}_token_id", None)] = 0
    return ids, mask


def token_batch(
    seed: int, vocab_size: int, length: int, pad_id: int, trained_tokens: Sequence[int] = ()
) -> tuple[Array, Array]:
    """Returns two rows of ids and their mask. The first row is full, and the second is padded on the right."""
    generator = np.random.default_rng(seed)
    ids = generator.integers(0, vocab_size, (2, length), dtype=np.int64)
    mask = np.ones_like(ids)
    mask[1, max(1, length * 2 // 3) :] = 0
    wanted = list(dict.fromkeys([vocab_size - 1, *trained_tokens]))[: int(mask.sum()) - 2]
    places = generator.permutation(np.flatnonzero(mask))[: len(wanted)]
    ids.flat[places] = wanted[: len(places)]
    ids[mask == 0] = pad_id
    return ids, mask


def padded_row(seed: int, vocab_size: int, length: int, pad_id: int) -> tuple[Array, Array]:
    """Returns one row with a little padding, for inputs so long that a second row would cost too much."""
    ids, mask = token_batch(seed, vocab_size, length, pad_id)
    padding = ((0, 0), (0, 4))
    return np.pad(ids[:1], padding, constant_values=pad_id), np.pad(mask[:1], padding)


def _audio_shape(kind: str, config: Any) -> Shape | None:
    if kind == "input_values":  # a spectrogram where the config sizes one, else a second of sound
        return (1, config.max_length, config.num_mel_bins) if hasattr(config, "frequency_stride") else (1, 16_000)
    if kind != "input_features":
        return None
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        positions = config.max_source_positions
        return (1, config.num_mel_bins, 2 * (min(positions, _WHISPER_POSITIONS) if is_whisper(config) else positions))
    width = getattr(config, "input_feat_per_channel", None) or getattr(config, "feature_projection_input_dim", None)
    width = width or getattr(getattr(config, "encoder_config", None), "num_mel_bins", None)
    return (1, 200, width) if width else None


def noise(shape: Shape) -> Array:
    return np.random.default_rng(3).standard_normal(shape, dtype=np.float32)


def image_shape(config: Any) -> Shape:
    size = getattr(config, "image_size", None) or getattr(config, "crop_size", None) or 224
    return (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))


def with_media(model: Any, text: dict[str, Array]) -> dict[str, Array]:
    """Returns the text with a picture or sound and its placeholders, or alone if the model takes no usual form."""
    from hubtool.verification.lazy_weights import NotLazy

    for kind, forms in (("image", _pictures), ("audio", _sounds)):
        token = getattr(model.config, f"{kind}_token_id", None)
        encode = getattr(model, f"get_{kind}_features", None) or getattr(model.base_model, f"get_{kind}_features", None)
        if token is None or not encode:
            continue
        for media in forms(model):
            try:
                with torch.no_grad():
                    features = encode(**{name: torch.from_numpy(values) for name, values in media.items()})
                count = _placeholder_count(features, model.config.get_text_config().hidden_size)
                return _with_placeholders(model, text, media, token, count)
            except NotLazy:
                raise
            except (RuntimeError, ValueError, TypeError, LookupError, AttributeError):
                continue
    return text


def _pictures(model: Any) -> Iterator[Media]:
    config = getattr(model.config, "vision_config", None)
    takes = inspect.signature(model.forward).parameters
    if "image_grid_thw" in takes and hasattr(config, "spatial_merge_size"):  # Qwen-VL takes a row for each patch
        side, frames = 2 * config.spatial_merge_size, getattr(config, "temporal_patch_size", 1)  # type: ignore[union-attr]
        width = getattr(config, "in_channels", 3) * frames * config.patch_size**2  # type: ignore[union-attr]
        yield {"pixel_values": noise((side * side, width)), "image_grid_thw": np.array([[1, side, side]])}
    shape = image_shape(config)
    if "image_sizes" in takes:
        yield {"pixel_values": noise((1, *shape)), "image_sizes": np.array([shape[1:]])}
    yield {"pixel_values": noise((1, *shape))}
    yield {"pixel_values": noise((1, 1, *shape))}


def _sounds(model: Any) -> Iterator[Media]:
    config = getattr(model.config, "audio_config", None)
    frames = 2 * getattr(config, "max_source_positions", 100)
    features = {"input_features": noise((1, getattr(config, "num_mel_bins", 80), frames))}
    for mask in ("input_features_mask", "feature_attention_mask"):
        if mask in inspect.signature(model.forward).parameters:
            yield features | {mask: np.ones((1, frames), np.int64)}
    yield features


def _placeholder_count(features: Any, width: int) -> int:
    features = getattr(features, "pooler_output", features)
    parts = features if isinstance(features, list | tuple) else [features]
    if any(part.shape[-1] != width for part in parts):
        raise ValueError("these features cannot stand in for tokens")
    return sum(part.numel() // width for part in parts)


def _with_placeholders(model: Any, text: dict[str, Array], media: Media, token: Any, count: int) -> dict[str, Array]:
    """Returns the first row of the text with `count` placeholder tokens inserted, together with the media."""
    start = getattr(model.config, "vision_start_token_id", None) if "pixel_values" in media else None
    row = text["input_ids"][0]
    ids = np.array([[*row[:2], *([] if start is None else [start]), *[token] * count, *row[2:]]], np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), **media}
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["mm_token_type_ids"] = (ids == token).astype(np.int64)
    return inputs
