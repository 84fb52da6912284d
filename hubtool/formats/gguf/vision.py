"""The projector, `mmproj-*.gguf`, with which llama.cpp sees pictures, and its check."""

import base64
import io
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.frameworks import transformers
from hubtool.common.progress import step
from hubtool.common.workers import TORCH, FrameworkError
from hubtool.formats.derived import settings_in
from hubtool.formats.gguf.converter import ConversionFailed, Converter
from hubtool.formats.gguf.file import Contents
from hubtool.formats.gguf.float_model import convert
from hubtool.formats.gguf.llama_programs import LIBRARY, version_of_server
from hubtool.formats.gguf.llama_server import serving
from hubtool.formats.gguf.llama_tokenizer import TEMPLATE_VARIABLES
from hubtool.formats.gguf.model import in_type
from hubtool.formats.gguf.tensor_types import TensorType
from hubtool.release.checks import PICTURE_ERROR, Check
from hubtool.release.file_kinds import PROCESSOR_CONFIGS
from hubtool.routes.base import ConvertedModel
from hubtool.tensors.lazy import Array, Tensors
from hubtool.verification.base import Artifact
from hubtool.verification.recorded import Replay

TEXT_ONLY = "To publish the text model alone, which takes no pictures, pass --set vision=false."
_OF_A_TEXT_LAYER = re.compile(
    r"(.*language_model\.(model\.)?|model\.)(layers\.|embed_tokens_per_layer).*|.*lm_head\..*"
)
_QUESTION, _TOP_TOKENS = "What is in this picture?", 256
# Whole patches for every known model, and a size that neither side's preprocessing changes much.
_SIDE = 448
# Relative to what a change of picture does to the logits. docs/reference/tolerances.md has the measurements.
_LIMIT = 0.35


def has_vision(model: ConvertedModel) -> bool:
    return bool(settings_in(model.files, "config.json").get("vision_config"))


@dataclass(frozen=True)
class Projector:
    model: ConvertedModel
    converter: Converter
    scratch: Path

    @cached_property
    def tensors(self) -> Tensors:
        """The source's tensors that it is made from. Some projectors take a row of the text model's embedding."""
        if not self.model.files.keys() & set(PROCESSOR_CONFIGS):
            raise InputError(
                "The model takes pictures, and the checkpoint has no processor to say how. Save it beside the weights, "
                f"with AutoProcessor.from_pretrained(...).save_pretrained(...). {TEXT_ONLY}"
            )
        return {name: tensor for name, tensor in self.model.tensors.items() if not _OF_A_TEXT_LAYER.fullmatch(name)}

    @property
    def scratch_size(self) -> int:
        return sum(tensor.nbytes + 4 * tensor.size for tensor in self.tensors.values())

    @property
    def size(self) -> int:
        """At least the file's size."""
        return (
            sum(4 * tensor.size + 200 for name, tensor in self.tensors.items() if "embed_tokens" not in name) + 10_000
        )

    @cached_property
    def contents(self) -> Contents:
        try:
            floats = convert(self.converter, self.model, self.tensors, self.scratch / "mmproj.gguf", flags=["--mmproj"])
        except ConversionFailed as error:
            raise InputError(
                f"llama.cpp's converter cannot write this model's vision tower ({error}). {TEXT_ONLY}"
            ) from None
        return in_type(floats, TensorType.F16)


def verify_projector(model: ConvertedModel, side_files: Path, in_float32: Path, projector: Path) -> Check:
    """Asks the same question about two pictures. The change in the logits must be that in transformers."""
    pictures = _pictures()
    try:
        inputs = TORCH.call(_inputs_for, side_files, pictures)
    except FrameworkError as cause:
        raise InputError(f"The model's processor does not take a chat with a picture ({cause}). {TEXT_ONLY}") from None
    replay = Replay(model.runtimes[0], Artifact(side_files, model.tensors))
    wanted = [replay.outputs(each, "Running the model on a picture")["logits"][0, -1] for each in inputs]
    try:
        with (
            step("Running a picture in llama.cpp"),
            serving(in_float32, "--mmproj", projector.absolute(), "--no-mmproj-offload") as server,
        ):
            found = []
            for picture in pictures:
                prompt = server.render({"messages": _chat(picture), "chat_template_kwargs": TEMPLATE_VARIABLES})
                found.append(server.likeliest_after_picture(prompt, picture, _TOP_TOKENS))
    except CheckFailed as failure:
        raise CheckFailed(f"{failure} {TEXT_ONLY}") from None
    error = _error_over_effect(found, wanted)
    if not error <= _LIMIT:
        raise CheckFailed(
            f"Verification failed. llama.cpp does not see a picture as transformers does: the error in the logits is "
            f"{error:.2g} times the picture's own effect, over the limit of {_LIMIT:g}. "
            f"A newer llama.cpp may do better. {TEXT_ONLY}"
        )
    return Check(
        kind="published",
        text=f"With `{projector.name}`, a picture changes the logits in {LIBRARY} as it does in transformers.",
        name="logits after a picture",
        subject=projector.name,
        runtime=LIBRARY,
        runtime_version=version_of_server(),
        against="the converted model in transformers",
        metric=PICTURE_ERROR,
        value=error,
        limit=_LIMIT,
    )


def _error_over_effect(found: list[dict[int, float]], wanted: list[Array]) -> float:
    """Both are norms over each picture's likeliest tokens, without the offset that all logits share."""
    error = effect = 0.0
    for top, own, other in zip(found, wanted, reversed(wanted), strict=True):
        tokens = [token for token in top if token < len(own)]
        error += np.var(np.array([top[token] for token in tokens]) - own[tokens])
        effect += np.var(other[tokens] - own[tokens])
    return float(np.sqrt(error / effect)) if effect else np.inf


def _pictures() -> list[str]:
    """Returns two PNG files in base64. They are smooth, as the two libraries resample differently."""
    from PIL import Image

    pictures = []
    for seed in range(2):
        coarse = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8))
        file = io.BytesIO()
        coarse.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC).save(file, "PNG")
        pictures.append(base64.b64encode(file.getvalue()).decode())
    return pictures


def _chat(picture: str) -> list[dict[str, Any]]:
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}}
    return [{"role": "user", "content": [image, {"type": "text", "text": _QUESTION}]}]


def _inputs_for(side_files: Path, pictures: list[str]) -> list[dict[str, Array]]:
    """In a worker."""
    processor = transformers.AutoProcessor.from_pretrained(side_files, trust_remote_code=False)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    batches = [processor.apply_chat_template(_chat(picture), **options, **TEMPLATE_VARIABLES) for picture in pictures]
    return [{name: values.numpy() for name, values in batch.items()} for batch in batches]
