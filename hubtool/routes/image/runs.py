"""In a worker: a classifier's outputs for seeded pictures, from the source and through each loader."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.checkpoints.torch_pickle import load_any
from hubtool.gate.pieces import Run
from hubtool.gate.torch_run import sampling_blocks
from hubtool.routes.image.catalog import Preprocessing, weight_set
from hubtool.runtime.errors import CheckFailed, first_few
from hubtool.runtime.files import read_json
from hubtool.runtime.frameworks import timm, torch, torchvision, transformers


@dataclass(frozen=True)
class Original:
    weights_file: Path
    arch: str
    arguments: dict[str, Any]
    weight_set: str | None
    timm_config: Path | None
    overrides: dict[str, Any]


def run_original(original: Original) -> Run:
    state = {}
    for name, tensor in load_any(original.weights_file).items():
        parts = [part for part in name.split(".") if part not in ("module", "_orig_mod")]
        plain = ".".join(parts)
        state[re.sub(r"\.(norm|conv)\.(\d)\.", r".\1\2.", plain) if "denselayer" in name else plain] = tensor
    wrapper = re.sub(r"[^.]*$", "", os.path.commonprefix(list(state)))  # noqa: RUF071
    state = {name.removeprefix(wrapper): tensor for name, tensor in state.items()}
    return _run(_torchvision_model(original, state), _own_preprocessing(original))


def _own_preprocessing(original: Original) -> Any:
    """The weight set's own transforms, or timm's from the source's config, with what the user overrode."""
    given = original.overrides
    if original.timm_config:
        stated = timm.data.resolve_data_config(pretrained_cfg=read_json(original.timm_config)["pretrained_cfg"])
        own = timm.data.create_transform(**stated)
        if not given:
            return own
        resize, crop, _, normalize = own.transforms
        usual = (resize.size, crop.size[0], resize.interpolation.value, normalize.mean.tolist(), normalize.std.tolist())
    else:
        own = weight_set(original.arch, original.weight_set).transforms()
        if not given:
            return own
        usual = (own.resize_size[0], own.crop_size[0], own.interpolation.value, own.mean, own.std)
    keys = ("resize", "crop", "interpolation", "mean", "std")
    return _transforms(Preprocessing(**dict(zip(keys, usual, strict=True)) | given))


def run_torchvision(original: Original, state: dict[str, Any], steps: Preprocessing | None) -> Run:
    """As the card's snippet does it."""
    return _run(_torchvision_model(original, state), _transforms(steps) if steps else _own_preprocessing(original))


def run_timm(folder: Path, state: dict[str, Any]) -> Run:
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    model.load_state_dict(state, strict=False)  # the values from before rounding
    return _run(model, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))


def run_transformers(folder: Path, state: dict[str, Any]) -> Run:
    model, report = transformers.AutoModelForImageClassification.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    if report["missing_keys"]:
        raise CheckFailed(f"transformers finds no weights for {first_few(sorted(report['missing_keys']))}.")
    model.timm_model.load_state_dict(state, strict=False)  # the values from before rounding
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    return _run(model, lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0])


def _torchvision_model(original: Original, state: dict[str, Any]) -> Any:
    model = torchvision.models.get_model(original.arch, **original.arguments)
    whole = model.state_dict()  # keeps the layers' versions, which MNASNet asks for
    for name in [name for name in whole if not name.endswith("num_batches_tracked")]:
        del whole[name]
    whole.update(state)
    model.load_state_dict(whole)
    return model.eval()


def _transforms(steps: Preprocessing) -> Any:
    transforms = torchvision.transforms
    return transforms.Compose(
        [
            transforms.Resize(steps.resize, transforms.InterpolationMode(steps.interpolation)),
            transforms.CenterCrop(steps.crop),
            transforms.ToTensor(),
            transforms.Normalize(steps.mean, steps.std),
        ]
    )


def _pictures() -> list[Any]:
    """One wide and one tall: patches of colour under fine grain, so that any change of resizing shows."""
    from PIL import Image

    generator = np.random.default_rng(4)
    pictures = []
    for rows, columns in ((15, 21), (23, 17)):
        patches = generator.integers(0, 192, (rows, columns, 3)).repeat(25, axis=0).repeat(25, axis=1)
        pictures.append(Image.fromarray((patches + generator.integers(0, 64, patches.shape)).astype(np.uint8)))
    return pictures


def _run(model: Any, prepare: Callable[[Any], Any]) -> Run:
    pixels = torch.stack([prepare(picture) for picture in _pictures()])
    outputs = {"pixels": pixels.numpy()}

    def keep_features(module: Any, inputs: Any) -> None:
        outputs["features"] = inputs[0].flatten(1).numpy().copy()

    # The last of these to run is the classifier. Its input is compared too, since a new one may be all zeros.
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    for layer in layers[-1:]:
        layer.register_forward_pre_hook(keep_features)
    with sampling_blocks(getattr(model, "timm_model", model)) as blocks:
        result = model(pixels)
    return Run(outputs=outputs | {"logits": getattr(result, "logits", result).numpy()}, blocks=blocks)
