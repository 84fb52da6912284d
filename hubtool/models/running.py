"""In a worker: loads a transformers model through its stock loader, with weights read as they are used, and runs it."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from unittest import mock

from hubtool.common.errors import HubtoolError, InputError, summary_of
from hubtool.common.frameworks import torch
from hubtool.common.progress import log
from hubtool.common.resources import require_memory
from hubtool.common.workers import is_debugging
from hubtool.models.inputs import is_whisper
from hubtool.models.meta_model import MetaModel
from hubtool.models.stock import StockClass, config_for
from hubtool.tensors.lazy import Array, Tensors
from hubtool.verification.base import Run
from hubtool.verification.torch_run import sampling_blocks
from hubtool.verification.verifier import BYTES_PER_PARAMETER_HELD, VERIFY_LOAD_ADVICE

T = TypeVar("T")


class NoInput(Exception):
    """The model ran on no input that hubtool could make. Its arguments are the class's name and the first cause."""

    def __str__(self) -> str:
        return str(self.args[1])


def lazily_or_whole(tensors: Tensors, action: Callable[[bool], T]) -> T:
    """Calls `action(whole=False)`, with lazy weights. If that fails, calls it again with all weights in memory."""
    try:
        return action(False)
    except (HubtoolError, OSError):
        raise
    except Exception as error:
        cause = summary_of(error, 150)
        if is_debugging():
            log.info(traceback.format_exc())
    need = BYTES_PER_PARAMETER_HELD * sum(tensor.size for tensor in tensors.values())
    purpose = f"This model does not support lazy loading ({cause}), and loading all of it"
    require_memory(need, purpose, VERIFY_LOAD_ADVICE)
    try:
        result = action(True)
    except NoInput as error:
        raise InputError(
            f"hubtool cannot generate sample inputs for {error.args[0]} ({error}). Record outputs in training with "
            "hubtool-record, and hubtool will use those inputs. Or pass --verify load, which checks names and shapes "
            "only, and marks the release as unverified."
        ) from None
    log.info(f"The model was loaded whole, as it does not support lazy loading ({cause})")
    return result


def as_state(tensors: Tensors, *, whole: bool) -> dict[str, Any]:
    from hubtool.verification.lazy_weights import as_weight

    return {name: as_weight(tensor, whole=whole) for name, tensor in tensors.items()}


def load(stock: StockClass, config: Any, state: dict[str, Any], **options: Any) -> tuple[Any, list[str]]:
    """Returns the model in float32, and the names of the weights that `state` did not supply."""
    from hubtool.verification.lazy_weights import make_parameters_writable

    # An auto class takes no state, so it only chooses the class.
    model_class = type(MetaModel(config, stock).model) if stock.is_auto else stock.resolve()
    torch.manual_seed(0)
    model, report = model_class.from_pretrained(
        None,
        config=config_for(model_class, config),
        state_dict=state,
        dtype=torch.float32,
        output_loading_info=True,
        use_kernels=False,
        experts_implementation="eager",  # takes one expert at a time
        **options,
    )
    make_parameters_writable(model)
    absent = sorted({*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])})
    return model.eval(), [name for name in absent if not name.startswith(stock.may_lack)]


def run_model(model: Any, inputs: Mapping[str, Array]) -> Run:
    torch.manual_seed(0)  # a few models draw masks even when evaluating
    with sampling_blocks(model.base_model) as blocks, _allowing_short_clip(model, inputs):
        result = model(**{name: torch.from_numpy(values.copy()) for name, values in inputs.items()}, return_dict=True)
    floats = {name: value for name, value in result.items() if torch.is_tensor(value) and value.is_floating_point()}
    return Run(outputs={name: value.float().numpy() for name, value in floats.items() if value.numel()}, blocks=blocks)


@contextmanager
def _allowing_short_clip(model: Any, inputs: Mapping[str, Array]) -> Iterator[None]:
    """Lets Whisper run on a short clip. Its class insists on a full window, though its layers take any length."""
    with ExitStack() as undo:
        if is_whisper(model.config) and "input_features" in inputs:
            positions = inputs["input_features"].shape[-1] // 2
            encoder = next(module for module in model.modules() if type(module).__name__ == "WhisperEncoder")
            table = getattr(encoder.embed_positions, "base_layer", encoder.embed_positions)
            undo.enter_context(mock.patch.object(encoder.config, "max_source_positions", positions))
            undo.enter_context(mock.patch.object(getattr(table, "original_module", table), "num_embeddings", positions))
        yield
