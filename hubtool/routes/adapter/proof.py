"""The gate for adapters: the merged model against the unmerged one, measured by the adapter's own effect."""

import math
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from hubtool.gate.judge import Measure, Mismatch, Outcome, Run, comparable, first_layer_off
from hubtool.gate.skeleton import check_keys
from hubtool.gate.stock import StockClass, load
from hubtool.gate.torch_run import run_transformers_model
from hubtool.routes.adapter.inputs import inputs_for, undrivable
from hubtool.routes.adapter.probes import Probe, is_tuner, probe_layers, run_layer
from hubtool.routes.adapter.tokenizer_check import compare_tokenizers
from hubtool.routes.adapter.unmerged import Trained, load_base, load_unmerged
from hubtool.routes.base import Proof
from hubtool.runtime.errors import CheckFailed, InputError, first_few, summary_of
from hubtool.runtime.workers import TORCH, FrameworkError
from hubtool.tensors.lazy import Array, Tensors

TOLERANCE = 1e-3
# A smaller effect than this share of the output counts as this share, or float32's own noise would fail the check.
_MODEL_FLOOR, _LAYER_FLOOR = 1e-2, 5e-4
# Once each adapted layer has been judged alone, the whole model's run can leave more room for that noise.
_MODEL_FLOOR_WITH_PROBES = 1e-1
_NO_EFFECT = 1e-7


@dataclass(frozen=True)
class _Reference:
    inputs: dict[str, Array]
    run: Run
    effects: dict[str, float]
    probes: dict[str, Probe]
    model_floor: float


@dataclass(frozen=True)
class AdapterProof(Proof):
    trained: Trained
    reach: tuple[int, ...]
    """Tokens that the adapter added or trained."""
    changes_base: bool
    carried: Mapping[str, bytes]
    """The tokenizer's, processor's and generation's files."""
    has_tokenizer: bool
    """Whether one was saved with the adapter."""

    @cached_property
    def _reference(self) -> Future[_Reference]:
        return TORCH.submit(_run_reference, self.trained, self.reach, self.changes_base)

    def prepare(self) -> None:
        self._reference  # noqa: B018

    def check_load(self, folder: Path, stored: Tensors) -> None:
        TORCH.call(check_keys, folder, self.trained.stock, {name: tensor.shape for name, tensor in stored.items()})

    def check_forward(self, folder: Path, *, is_ours: bool) -> Outcome:
        try:
            reference = self._reference.result()
        except FrameworkError as error:
            raise InputError(f"The unmerged model does not load: {error}. Check --base, or upgrade peft.") from None
        layer_inputs = {name: probe.input for name, probe in reference.probes.items()}
        run, layers = TORCH.call(_run_release, folder, self.trained.stock, reference.inputs, layer_inputs)

        by_layer = {
            name: _error(probe.output, layers.get(name), probe.effect, _LAYER_FLOOR)
            for name, probe in reference.probes.items()
        }
        off = sorted((name for name, error in by_layer.items() if error > TOLERANCE), key=lambda name: -by_layer[name])
        measures = [
            Measure(
                f"transformers {name}",
                _error(values, run.outputs.get(name), reference.effects[name], reference.model_floor),
                TOLERANCE,
            )
            for name, values in reference.run.outputs.items()
        ]
        checks = [
            "The merged model in stock transformers against the unmerged model in peft, "
            "as a share of the adapter's own effect."
        ]
        if by_layer:
            measures.append(Measure("adapted layers, one by one", max(by_layer.values()), TOLERANCE))
            checks.append("Each adapted layer alone, in the same way.")
        if (worst := max(measures, key=lambda measure: measure.error)).error > TOLERANCE:
            raise Mismatch(
                worst, f"These layers differ: {first_few(off)}." if off else first_layer_off(reference.run, run)
            )
        if is_ours and (changed := [n for n, content in self.carried.items() if not _holds(folder / n, content)]):
            raise CheckFailed(f"{first_few(changed)} is not the source's file.")
        own_folder = self.trained.config_file.parent
        if is_ours and self.has_tokenizer and TORCH.call(compare_tokenizers, own_folder, folder, self.trained.stock):
            checks.append("The tokenizer has the vocabulary, special tokens and chat template of the adapter's own.")
        return Outcome(TOLERANCE, checks, ["transformers"], measures)


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _error(expected: Array, actual: Array | None, effect: float, floor: float) -> float:
    if actual is None or not comparable(expected, actual):
        return math.inf
    return _norm(actual - expected) / (max(effect, floor * _norm(expected)) or 1.0)


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values.astype(np.float64)))


def _run_reference(trained: Trained, reach: tuple[int, ...], changes_base: bool) -> _Reference:
    model = load_unmerged(trained).get_base_model()
    inputs = inputs_for(model, reach)
    try:
        run = run_transformers_model(model, inputs)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        raise undrivable(model, summary_of(error, 200)) from None
    probes = probe_layers(model, reach)
    if getattr(model.config, "scale_decoder_outputs", False):
        probes.pop("lm_head", None)  # untying moves T5's scale into its head, which the logits judge
    adapted = {name for name, module in model.named_modules() if is_tuner(module)}
    floor = _MODEL_FLOOR_WITH_PROBES if adapted and adapted <= probes.keys() else _MODEL_FLOOR

    def effects_over(without: Run) -> dict[str, float]:
        pairs = {name: (values, without.outputs[name]) for name, values in run.outputs.items()}
        effects = {name: _norm(a - b) for name, (a, b) in pairs.items()}
        return effects if any(not effects[name] <= _NO_EFFECT * _norm(a) for name, (a, _) in pairs.items()) else {}

    # Only the adapted layers are switched off. A new head would make the effect huge, and hide a wrong merge.
    effects = {}
    if not changes_base:
        for module in filter(is_tuner, model.modules()):
            module.enable_adapters(False)
        effects = effects_over(run_transformers_model(model, inputs))
    del model
    effects = effects or effects_over(run_transformers_model(load_base(trained)[0], inputs))
    if not effects and not any(
        probe.effect > _NO_EFFECT * _norm(probe.output) for probe in probes.values() if not changes_base
    ):
        raise InputError("The adapter has no effect on the model's outputs. Use a checkpoint from later in training.")
    return _Reference(inputs, run, effects or dict.fromkeys(run.outputs, 0.0), probes, floor)


def _run_release(
    folder: Path, stock: StockClass, inputs: dict[str, Array], layer_inputs: dict[str, Array]
) -> tuple[Run, dict[str, Array]]:
    model = load(folder, stock)
    modules = dict(model.named_modules())
    layers = {name: run_layer(modules[name], values) for name, values in layer_inputs.items() if name in modules}
    return run_transformers_model(model, inputs), layers
