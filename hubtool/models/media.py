"""In a worker: a seeded picture or sound for a language model that also takes one, and the tokens that it fills."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from hubtool.runtime.frameworks import torch
from hubtool.tensors.lazy import Array, Shape

Media = dict[str, Array]


def noise(shape: Shape) -> Array:
    return np.random.default_rng(3).standard_normal(shape, dtype=np.float32)


def image_shape(config: Any) -> Shape:
    size = getattr(config, "image_size", None) or 224
    return (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))


def with_media(model: Any, text: dict[str, Array]) -> dict[str, Array]:
    """The text after as many placeholders as the media fill, or the text alone where no usual form is taken."""
    from hubtool.gate.lazy_weights import NotLazy

    for kind, forms in (("image", _pictures), ("audio", _sounds)):
        token = getattr(model.config, f"{kind}_token_id", None)
        encode = getattr(model, f"get_{kind}_features", None) or getattr(model.base_model, f"get_{kind}_features", None)
        for media in forms(model) if token is not None and encode else ():
            try:
                with torch.no_grad():
                    features = encode(**{name: torch.from_numpy(values) for name, values in media.items()})  # type: ignore[misc]
                return _placed(model, text, media, token, _count(features, model.config.get_text_config().hidden_size))
            except NotLazy:
                raise
            except (RuntimeError, ValueError, TypeError, IndexError, AttributeError):
                continue
    return text


def _pictures(model: Any) -> Iterator[Media]:
    config = getattr(model.config, "vision_config", None)
    takes = inspect.signature(model.forward).parameters
    if "image_grid_thw" in takes and hasattr(
        config, "spatial_merge_size"
    ):  # as Qwen-VL takes them: a row for each patch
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


def _count(features: Any, width: int) -> int:
    features = getattr(features, "pooler_output", features)
    parts = features if isinstance(features, list | tuple) else [features]
    if any(part.shape[-1] != width for part in parts):
        raise ValueError("these features cannot stand in for tokens")
    return sum(part.numel() // width for part in parts)


def _placed(model: Any, text: dict[str, Array], media: Media, token: Any, count: int) -> dict[str, Array]:
    """In the first row alone."""
    start = getattr(model.config, "vision_start_token_id", None) if "pixel_values" in media else None
    row = text["input_ids"][0]
    ids = np.array([[*row[:2], *([] if start is None else [start]), *[token] * count, *row[2:]]], np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), **media}
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["mm_token_type_ids"] = (ids == token).astype(np.int64)
    return inputs
