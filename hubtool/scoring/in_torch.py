"""In a worker: the predictions of a torch model, which is the base, the trained model or a safetensors release."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from hubtool.common.errors import InputError
from hubtool.common.frameworks import torch, transformers
from hubtool.common.resources import release_earlier_models, release_freed_memory, require_memory
from hubtool.models import behaviour, sentences
from hubtool.models.running import lazily_or_whole
from hubtool.runtimes.timm import TimmRuntime
from hubtool.runtimes.torchvision import TorchvisionRuntime
from hubtool.runtimes.transformers import TransformersRuntime
from hubtool.scoring.base import ANSWER_TOKENS, MOST_TOKENS, Predictor, SideFiles, Tokens
from hubtool.scoring.speech import RATE, read_wav
from hubtool.tensors.lazy import Array, Tensors
from hubtool.verification.base import Artifact, LoadModel, Runtime
from hubtool.verification.verifier import BYTES_PER_PARAMETER_HELD

T = TypeVar("T")
Batch = TypeVar("Batch")

_SMALL_MODEL_PARAMETERS = 200_000_000  # such a model is loaded whole, which is quicker than reading it for each batch
_POSITIONS_AT_ONCE = 32


@dataclass(frozen=True)
class InTorch(Predictor):
    load: LoadModel
    tensors: Tensors
    """The model's weights, of which only the size is used."""
    files: SideFiles

    texts_at_once: ClassVar[int] = 16

    def losses(self, texts: Sequence[Tokens]) -> Iterator[float]:
        return self._for_each(_batches(texts), _losses)

    def answers(self, prompts: Sequence[Tokens], stop_tokens: Sequence[int]) -> Iterator[list[int]]:
        longest = self.files.longest_input()
        return self._for_each([prompts], lambda model, batch: _answers(model, batch, stop_tokens, longest))

    def transcripts(self, wav_files: Sequence[Path]) -> Iterator[str]:
        require_memory(BYTES_PER_PARAMETER_HELD * self._parameters, "Transcribing", "Or leave out --samples.")
        model, folder, tokenizer = self.load(whole=True), self.files.folder, self.files.tokenizer()
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
        if model.can_generate():
            model.generation_config = behaviour.generation_config_in(folder / "generation_config.json", model)
        for path in wav_files:
            inputs = extractor(read_wav(path), sampling_rate=RATE, return_tensors="pt")
            with torch.no_grad():
                if model.can_generate():
                    ids = model.generate(**inputs, num_beams=1, do_sample=False)[0]
                    yield str(tokenizer.decode(ids, skip_special_tokens=True))
                else:  # CTC's blank is a special token, which must part doubled letters before it is dropped
                    yield str(tokenizer.decode(model(**inputs).logits[0].argmax(-1)))

    def logits(self, npz_files: Sequence[Path]) -> Iterator[Array]:
        return self._for_each(npz_files, _logits)

    def embeddings(self, texts: Sequence[str]) -> Iterator[Array]:
        folder, trust = self.files.folder, self.files.trust_remote_code
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}

        def load(*, whole: bool) -> Any:
            return sentences.around(self._encoder(whole), files, trust_remote_code=trust)

        def encode(model: Any, batch: Sequence[str]) -> list[Array]:
            with sentences.staying_in_place(model):
                return list(model.encode(list(batch), convert_to_tensor=True).to_dense().numpy())

        size = self.texts_at_once
        return self._for_each([texts[start : start + size] for start in range(0, len(texts), size)], encode, load)

    def _encoder(self, whole: bool) -> Any:
        return self.load(whole=whole)

    @property
    def _parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    def _for_each(
        self, batches: Sequence[Batch], predict: Callable[[Any, Batch], list[T]], load: LoadModel | None = None
    ) -> Iterator[T]:
        """Loads the model once. The first batch shows whether it runs with lazy weights."""
        predict = torch.no_grad()(predict)
        release_earlier_models()

        def start(whole: bool) -> tuple[Any, list[T]]:
            model = (load or self.load)(whole=whole or self._parameters <= _SMALL_MODEL_PARAMETERS)
            return model, predict(model, batches[0])

        model, first = lazily_or_whole(self.tensors, start)
        yield from first
        for batch in batches[1:]:
            yield from predict(model, batch)


def main_runtime(runtimes: Sequence[Runtime], artifact: Artifact) -> tuple[str, LoadModel]:
    """Returns the library and the loader that the card names first: a release's own class, or the config's."""
    config = SideFiles(artifact.folder, False).json("config.json")
    usable = [runtime for runtime in runtimes if runtime.applies_to(artifact)]
    if isinstance(usable[0], TimmRuntime | TorchvisionRuntime):
        return usable[0].library, partial(_load_image_model, usable[0], artifact)
    in_transformers = [runtime for runtime in usable if isinstance(runtime, TransformersRuntime)]
    if not in_transformers:
        raise InputError(f"hubtool cannot score a model that only {usable[0].library} runs. Leave out --samples.")
    runtime = max(
        in_transformers,
        key=lambda each: (each.stock.trust_remote_code, each.stock.name in (config.get("architectures") or ())),
    )
    return runtime.library, partial(runtime.load, artifact)


def _load_image_model(runtime: TimmRuntime | TorchvisionRuntime, artifact: Artifact, *, whole: bool) -> Any:
    return runtime.load(artifact).eval()


def _batches(texts: Sequence[Tokens]) -> list[list[Tokens]]:
    """Each pass reads every weight, so short texts share one. A batch is no larger than the longest text can be."""
    batches: list[list[Tokens]] = [[]]
    for text in texts:
        longest = max(max(len(each.ids), len(each.encoder_ids or ())) for each in (*batches[-1], text))
        if batches[-1] and longest * (len(batches[-1]) + 1) > MOST_TOKENS:
            batches.append([])
        batches[-1].append(text)
    return batches


def _padded(rows: Sequence[Sequence[int]], side: str = "right") -> dict[str, Any]:
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    ids = [torch.tensor(row) for row in rows]
    return {"input_ids": pad(ids), "attention_mask": pad([torch.ones_like(row) for row in ids])}


def _losses(model: Any, batch: Sequence[Tokens]) -> list[float]:
    inputs = _padded([text.ids for text in batch])
    ids = inputs["input_ids"]
    if batch[0].encoder_ids:
        inputs = _padded([text.encoder_ids or () for text in batch]) | {"decoder_input_ids": ids}
    # The logits are the largest tensor, so the memory that the layers have freed goes back before they are made.
    with (model.get_output_embeddings() or model).register_forward_pre_hook(lambda *_: release_freed_memory()):
        logits = model(**inputs, use_cache=False).logits
    loss = partial(torch.nn.functional.cross_entropy, reduction="sum")
    return [
        sum(
            loss(logits[row, some - 1], ids[row, some]).item()
            for some in torch.tensor(text.scored).split(_POSITIONS_AT_ONCE)
        )
        for row, text in enumerate(batch)
    ]


def _answers(model: Any, prompts: Sequence[Tokens], stop_tokens: Sequence[int], longest: int) -> list[list[int]]:
    if prompts[0].encoder_ids:
        inputs, start = _padded([prompt.encoder_ids or () for prompt in prompts]), 1
    else:
        inputs = _padded([prompt.ids for prompt in prompts], "left")
        start = inputs["input_ids"].shape[1]
    room = max(1, min(ANSWER_TOKENS, longest - start))
    stops = {"eos_token_id": list(stop_tokens), "pad_token_id": stop_tokens[0]} if stop_tokens else {}
    output = model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=room, use_cache=True, **stops)
    return [
        list(itertools.takewhile(lambda token: token not in stop_tokens, row)) for row in output[:, start:].tolist()
    ]


def _logits(model: Any, npz_file: Path) -> list[Array]:
    with np.load(npz_file) as arrays:
        inputs = {name: torch.from_numpy(values) for name, values in arrays.items()}
    result = model(inputs["pixel_values"]) if "pixel_values" in inputs else model(**inputs)
    return [getattr(result, "logits", result)[0].numpy()]
