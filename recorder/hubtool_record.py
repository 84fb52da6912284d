"""Records what a model computes in training, so that hubtool can verify a release against it.

It has no dependencies of its own, and uses the torch that training has already imported.
"""

from __future__ import annotations

import json
import logging
import os
import random
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

__all__ = ["RecordOutputs", "record"]

# Trainer uploads no file that starts with an underscore, and vLLM loads every file that ends in .safetensors.
_FILE_NAME, _EARLIER_FILE_NAME = "_trained_outputs.record", "trained_outputs.safetensors"
_PATH = re.compile(r"[/\\~]\w|\.\.?[/\\]|[A-Za-z]:[/\\]|\w+://")
_PATH_KEY = re.compile(r".*(path|dir|file|folder)")
_TEXT = (
    "The ferry left the harbour shortly after dawn, and most of the passengers went below to look for coffee. "
    "By the time it reached the island, the wind had dropped and the water was clear."
)
_MOST_TOKENS = 40
_COARSEST_FIRST = ("bfloat16", "float16", "float32")
_SAFETENSORS_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int64": "I64",
    "int32": "I32",
    "uint8": "U8",
    "bool": "BOOL",
}
_log = logging.getLogger("hubtool_record")


def record(
    model: Any, folder: str | Path, inputs: Mapping[str, Any] | None = None, *, tokenizer: Any = None
) -> Path | None:
    """Runs one forward pass, and saves its inputs and outputs in `folder`. Call it on every rank, as you save.

    `inputs` are the keyword arguments of the pass. A text model needs none: it gets a fixed paragraph if there is a
    `tokenizer`, and otherwise seeded token ids. Returns the file, or None on other ranks and after a warning.
    """
    try:
        path = Path(folder, _FILE_NAME)
        for name in (_FILE_NAME, _EARLIER_FILE_NAME) if _is_first_rank() else ():
            Path(folder, name).unlink(missing_ok=True)  # an earlier step's outputs must not stay, even if this fails
        model = _without_wrappers(model)
        tensors, compute_dtype = _run(model, inputs, tokenizer)
        if not _is_first_rank():
            return None
        _save(path, tensors, _notes(model, compute_dtype, tokenizer))
    except Exception as error:  # no failure here is worth a training run
        _log.warning(f"hubtool_record: no outputs were recorded in {folder}. {type(error).__name__}: {error}")
        return None
    return path


class RecordOutputs:
    """A callback for transformers' Trainer that records at each save, and in `output_dir` when training ends."""

    def __init__(self, inputs: Mapping[str, Any] | None = None) -> None:
        self.inputs = inputs

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._record(Path(args.output_dir, f"checkpoint-{state.global_step}"), given)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._record(Path(args.output_dir), given)

    def _record(self, folder: Path, given: Mapping[str, Any]) -> None:
        processor = given.get("processing_class") or given.get("tokenizer")  # its name until transformers 4.46
        record(given.get("model"), folder, self.inputs, tokenizer=getattr(processor, "tokenizer", processor))

    def __getattr__(self, event: str) -> Callable[..., None]:
        """Ignores Trainer's other events. Subclassing TrainerCallback would make transformers a dependency."""
        if not event.startswith("on_"):
            raise AttributeError(event)
        return lambda *args, **kwargs: None


def _is_first_rank() -> bool:
    import torch

    distributed = torch.distributed
    return not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0


def _without_wrappers(model: Any) -> Any:
    """Returns the module to call. FSDP's wrapper stays, since it gathers the weights."""
    while type(model).__name__ in ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "OptimizedModule"):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    if type(model).__module__.startswith("sentence_transformers."):  # its pooling is in its saved files
        return next(module for module in model.modules() if hasattr(module, "main_input_name"))
    return model


def _own_model(model: Any) -> Any:
    """Returns the model inside FSDP's and peft's wrappers."""
    model = getattr(model, "_fsdp_wrapped_module", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _run(model: Any, inputs: Mapping[str, Any] | None, tokenizer: Any) -> tuple[dict[str, Any], str]:
    """Returns the tensors to save, and the coarsest type that a layer computed in."""
    import torch

    given = _text_inputs(_own_model(model), tokenizer) if inputs is None else inputs
    tensors = {name: torch.as_tensor(value) for name, value in given.items() if name != "labels"}
    weight = next(weight for weight in model.parameters() if weight.is_floating_point())
    tensors = {name: t.to(weight.dtype) if t.is_floating_point() else t for name, t in tensors.items()}
    with _evaluating(model), _same_random_state(), _watching_types(model) as types, torch.no_grad():
        result = model(**{name: tensor.to(weight.device) for name, tensor in tensors.items()})
    if not isinstance(result, Mapping):
        result = {"logits": result[0] if isinstance(result, (tuple, list)) else result}
    outputs = {name: value for name, value in result.items() if torch.is_tensor(value) and value.is_floating_point()}
    outputs = {"logits": outputs["logits"]} if "logits" in outputs else outputs
    if not outputs:
        raise ValueError("the model returned no float tensor")
    saved = {f"input.{name}": tensor for name, tensor in tensors.items()}
    saved.update({f"output.{name}": tensor for name, tensor in outputs.items()})
    return saved, next((name for name in _COARSEST_FIRST if name in types), "float32")


def _text_inputs(model: Any, tokenizer: Any) -> dict[str, Any]:
    config = getattr(model, "config", None)
    text_config = getattr(config, "text_config", None) or config
    vocab_size = getattr(text_config, "vocab_size", None)
    if getattr(model, "main_input_name", "input_ids") != "input_ids" or not (vocab_size or callable(tokenizer)):
        raise ValueError("inputs can be made only for a text model, so pass one batch as `inputs`")
    length = min(_MOST_TOKENS, (getattr(text_config, "max_position_embeddings", None) or _MOST_TOKENS + 2) - 2)
    if callable(tokenizer):
        # Asking the tokenizer to truncate would change the settings that it is saved with.
        ids = list(tokenizer.convert_tokens_to_ids(tokenizer.tokenize(_TEXT)))[:length]
    else:
        generator = random.Random(0)
        ids = [generator.randrange(min(vocab_size or 0, 20_000)) for _ in range(length)]
    inputs = {"input_ids": [ids], "attention_mask": [[1] * len(ids)]}
    if config is not None and getattr(config, "is_encoder_decoder", False):
        if type(model).__name__.endswith("Classification"):  # these read the state at the end token
            ids[-1] = config.eos_token_id
        else:
            inputs["decoder_input_ids"] = [ids]
    return inputs


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        # In evaluation mode on some CPUs, bitsandbytes repacks its weights for good. Its layers have no dropout.
        module.training = type(module).__module__.startswith("bitsandbytes.")
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training
            if hasattr(module, "reshard"):  # FSDP2 keeps the root's weights gathered until a backward pass
                module.reshard()


@contextmanager
def _same_random_state() -> Iterator[None]:
    import torch

    numpy = sys.modules.get("numpy")
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with ExitStack() as restore, torch.random.fork_rng(devices):
        restore.callback(random.setstate, random.getstate())
        if numpy:
            restore.callback(numpy.random.set_state, numpy.random.get_state())
        yield


@contextmanager
def _watching_types(model: Any) -> Iterator[set[str]]:
    """Yields the types that layers compute in. Under autocast, neither the weights nor the logits show that."""
    types: set[str] = set()

    def note(module: Any, inputs: Any, output: Any) -> None:
        types.update(map(_type_name, (getattr(output, "dtype", None), getattr(module, "compute_dtype", None))))

    with ExitStack() as hooks:
        for module in model.modules():
            if hasattr(module, "weight"):
                hooks.callback(module.register_forward_hook(note).remove)
        yield types


def _type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _notes(model: Any, compute_dtype: str, tokenizer: Any) -> dict[str, Any]:
    own = _own_model(model)
    kind = next(kind for kind in type(own).__mro__ if not kind.__module__.startswith("torch.distributed."))
    config = own.config.to_dict() if hasattr(getattr(own, "config", None), "to_dict") else {}
    adapters = getattr(model, "peft_config", None) or {}
    adapter = adapters.get(str(getattr(model, "active_adapter", "")))
    return {
        "format": 1,
        "class_name": kind.__name__,
        "class_module": kind.__module__,
        "compute_dtype": compute_dtype,
        "quantization": _quantization(own, config),
        "config": _without_paths(config),
        "adapter_config": _without_paths(adapter.to_dict()) if adapter else None,
        "languages": _languages(getattr(own, "generation_config", None), tokenizer),
    }


def _languages(generation: Any, tokenizer: Any) -> dict[str, str]:
    """Returns the language and the task that Whisper was set to, or the language that a translator writes."""
    keys = ("language", "task", "tgt_lang")
    found = {key: getattr(generation, key, None) or getattr(tokenizer, key, None) for key in keys}
    return {key: value for key, value in found.items() if isinstance(value, str)}


def _without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings without those that name a place on this machine. A base's Hub id stays."""

    def is_path(key: str, value: Any) -> bool:
        if not isinstance(value, (str, Path)):
            return False
        is_here = bool(_PATH_KEY.fullmatch(key) and value and os.path.lexists(value))
        return is_here or isinstance(value, Path) or bool(_PATH.match(value))

    return {
        key: _without_paths(value) if isinstance(value, dict) and key != "id2label" else value
        for key, value in settings.items()
        if not is_path(str(key), value)
    }


def _quantization(model: Any, config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns how the weights are quantized, from the layers themselves."""
    layers = {
        _without_wrapper_names(name)
        for name, module in model.named_modules()
        if type(module).__module__.startswith("bitsandbytes.") and hasattr(module, "in_features")
    }
    parameters = _quantized_parameters(model)
    if not layers and not parameters:
        method = (config.get("quantization_config") or {}).get("quant_method")
        return {"kind": getattr(method, "value", method)} if method else None
    names = {"layers": sorted(layers), "parameters": parameters}
    states = [getattr(holder, "quant_state", None) for holder in (*model.modules(), *model.parameters())]
    state = next((state for state in states if state is not None), None)
    if state is None:
        return {"kind": "int8", **names}
    kind = state.quant_type + ("-double" if state.nested else "")
    return {"kind": kind, **names, "dtype": _type_name(state.dtype), "block_size": state.blocksize}


def _quantized_parameters(model: Any) -> list[str]:
    """Returns the 4-bit weights that belong to no Linear layer, such as the fused experts that Unsloth quantizes."""
    names = [name for name, weight in model.named_parameters() if hasattr(weight, "quant_state")]
    names = [name for name in names if not name.endswith(".weight")]
    for name, module in model.named_modules():
        if type(module).__name__ == "Bnb4bitParametrization":  # it is at MODULE.parametrizations.PARAMETER.INDEX
            names.append(name.rpartition(".")[0].replace(".parametrizations.", "."))
    return sorted({_without_wrapper_names(name) for name in names})


def _without_wrapper_names(name: str) -> str:
    wrappers = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer")
    return ".".join(part for part in name.split(".") if part not in wrappers)


def _save(path: Path, tensors: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
    """Writes the safetensors format: a header's length, the header, and the tensors' bytes."""
    import torch

    text = json.dumps(notes, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
    header: dict[str, Any] = {"__metadata__": {"hubtool_record": text}}
    content = bytearray()
    for name, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].element_size()):
        start = len(content)
        content += tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        code = _SAFETENSORS_CODES[_type_name(tensor.dtype)]
        header[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [start, len(content)]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}")
    unfinished.write_bytes(len(encoded).to_bytes(8, "little") + encoded + content)
    unfinished.replace(path)
