"""In a worker: CTranslate2's own converter, given the planned tensors in place of a folder's."""

from pathlib import Path
from typing import Any

from hubtool.runtime.frameworks import torch, transformers
from hubtool.tensors.dtypes import FLOAT32, named
from hubtool.tensors.lazy import Tensors, from_array
from hubtool.tensors.ops import cast


def convert(side_files: Path, tensors: Tensors, dtype: str, folder: Path) -> None:
    """Makes `folder`, with a tokenizer.json too if the source has its tokenizer in older files."""
    from ctranslate2.converters import TransformersConverter

    config = transformers.AutoConfig.from_pretrained(side_files)
    weights = {}
    for name, tensor in tensors.items():
        values = tensor.whole().astype(FLOAT32)
        cast(from_array(values), named(dtype), name).whole()  # the converter would let a value overflow
        weights[name] = torch.from_numpy(values)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32
    )
    if (side_files / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(side_files)

    class Converter(TransformersConverter):  # type: ignore[misc]
        def load_model(self, *args: Any, **kwargs: Any) -> Any:
            return model

    Converter(str(side_files)).convert(str(folder), quantization=dtype)
    if not (side_files / "tokenizer.json").exists():
        transformers.AutoTokenizer.from_pretrained(side_files).backend_tokenizer.save(str(folder / "tokenizer.json"))
