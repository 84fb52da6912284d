"""A tiny model of every class for the tasks beyond text, with inputs that are written here by task."""

import inspect

import torch
import transformers as T
from transformers.models.auto import modeling_auto

from tests.support.shrunken import shrunk


def _classes(*mappings):
    tables = (getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES") for mapping in mappings)
    return sorted({name for table in tables for name in table.values() if isinstance(name, str)})


_FORECASTERS = ("Autoformer", "Informer", "PatchTSMixer", "PatchTST", "TimeSeriesTransformer")
CLASSES = {
    "video": _classes("VIDEO_CLASSIFICATION"),
    "speech synthesis": _classes("TEXT_TO_SPECTROGRAM", "TEXT_TO_WAVEFORM"),
    "speech recognition": _classes("SPEECH_SEQ_2_SEQ"),
    "audio classification": _classes("AUDIO_CLASSIFICATION"),
    "detection": _classes("OBJECT_DETECTION", "ZERO_SHOT_OBJECT_DETECTION"),
    "segmentation": _classes("SEMANTIC_SEGMENTATION", "UNIVERSAL_SEGMENTATION"),
    "depth": _classes("DEPTH_ESTIMATION"),
    "image and text pairs": _classes("ZERO_SHOT_IMAGE_CLASSIFICATION"),
    "image and text to text": _classes("IMAGE_TEXT_TO_TEXT"),
    "encoder-decoder pairs": ["bert+bert", "bert+gpt2", "vit+gpt2", "vit+trocr", "wav2vec2+bert"],
    "time series": [
        *_classes("TIME_SERIES_PREDICTION", "TIME_SERIES_CLASSIFICATION", "TIME_SERIES_REGRESSION"),
        *(f"{name}ForPrediction" for name in _FORECASTERS),
    ],
}
_PAIRS = {"bert": T.EncoderDecoderModel, "vit": T.VisionEncoderDecoderModel, "wav2vec2": T.SpeechEncoderDecoderModel}
_DEPTH, _PICTURE = ("num_hidden_layers", "num_layers"), ("patch_size", "image_size")
_WIDTH = ("embed_dim", "hidden_size", "d_model", "hidden_dim", "num_attention_heads", "num_heads", "head_dim")
# The sizes left as they are, in each attempt. A head on a backbone may need all of the backbone's stages.
_KEPT = ((), ("head_dim", *_PICTURE), (*_PICTURE, *_WIDTH), (*_DEPTH, *_PICTURE), (*_DEPTH, *_PICTURE, *_WIDTH))
_MOST_PARAMETERS = 40_000_000


def _config(name, keep):
    if "+" in name:
        parts = [T.CONFIG_MAPPING[part] for part in name.split("+")]
        parts = [part.from_dict(shrunk(part().to_dict(), keep)) for part in parts]
        model_class = _PAIRS[name.partition("+")[0]]
        return model_class, model_class.config_class.from_encoder_decoder_configs(*parts)
    model_class = getattr(T, name)
    is_probabilistic = name.startswith(("Autoformer", "Informer", "TimeSeries"))
    stated = {"prediction_length": 8, "num_time_features": 2} if is_probabilistic else {}
    values = shrunk(model_class.config_class(**stated).to_dict(), keep)
    values.pop("feature_size", None) if is_probabilistic else None
    return model_class, model_class.config_class.from_dict(values)


def _inputs(task, model):
    """Yields the forms of input that the task's models take."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    ids = torch.randint(4, 40, (1, 12))
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    decoder = {"decoder_input_ids": ids} if "decoder_input_ids" in takes else {}
    seeing = next((getattr(config, key) for key in ("vision_config", "encoder") if hasattr(config, key)), config)
    size = getattr(seeing, "image_size", None) or getattr(seeing, "crop_size", None) or 128
    picture = (3, *((size, size) if isinstance(size, int) else size))
    if task == "time series":
        length = config.context_length
        yield {"past_values": torch.randn(2, length, 1)}
        yield {"past_values": torch.randn(2, length), "freq": torch.zeros(2, dtype=torch.long)}
        past, future = torch.randn(2, length + 7), torch.randn(2, 8)
        yield {
            "past_values": past,
            "past_observed_mask": torch.ones_like(past),
            "past_time_features": torch.randn(*past.shape, 2),
            "future_values": future,
            "future_time_features": torch.randn(*future.shape, 2),
        }
    elif task == "video":
        frames = getattr(config, "num_frames", None) or config.frames_per_clip
        yield {next(iter(takes)): torch.randn(1, frames, *picture)}
    else:
        if "pixel_values" in takes:
            yield {"pixel_values": torch.randn(1, *picture)} | decoder
            yield {"pixel_values": torch.randn(1, *picture)} | text
        yield text | decoder
        yield text | {"decoder_input_values": torch.randn(1, 6, 80)}
        yield {"input_values": torch.randn(1, 8000)} | decoder
        for shape in ((1, 60, 80), (1, 60, 160), (1, 80, 3000), (1, 1024, 128)):
            yield {model.main_input_name: torch.randn(shape)} | decoder


@torch.no_grad()
def outputs_of(model, inputs):
    torch.manual_seed(0)
    found = model.eval()(**inputs)
    return {name: value for name, value in found.items() if torch.is_tensor(value) and value.is_floating_point()}


def shrunken_for(task, name):
    """A tiny model with random weights and inputs that it runs on, or None."""
    for keep in _KEPT:
        try:
            model_class, config = _config(name, keep)
            with torch.device("meta"):
                if model_class(_config(name, keep)[1]).num_parameters() > _MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = model_class(config).float()
            for weight in model.parameters():
                weight.data += 0.02 * torch.randn_like(weight)
            forms = list(_inputs(task, model))
        except Exception:  # each has its own rules for which sizes go together
            continue
        for inputs in forms:
            try:
                outputs = outputs_of(model, inputs)
            except Exception:
                continue
            if outputs and not any(value.isnan().any() for value in outputs.values()):
                return model, inputs
    return None
