"""The reference model of an adapter: the unmerged model. Errors are measured against the adapter's own effect."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar
from unittest import mock

from hubtool.common.errors import InputError
from hubtool.common.frameworks import peft
from hubtool.models.input_search import run_on_some_input
from hubtool.models.running import lazily_or_whole, run_model
from hubtool.routes.adapter.in_peft.unmerged import TrainedAdapter, load_base, load_unmerged
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Expected, LoadModel, Reference
from hubtool.verification.compare import norm, without_masked
from hubtool.verification.torch_run import fingerprint, fingerprints, input_for, run_layer
from hubtool.verification.weight_values import probe_for, sketch

# A smaller effect than this share of the output counts as this share, or float32's own noise would fail the check.
_MODEL_FLOOR, _LAYER_FLOOR = 1e-2, 5e-4
# Once each adapted layer has been judged alone, the whole model's run can leave more room for that noise.
_MODEL_FLOOR_WITH_LAYERS = 1e-1
_NO_EFFECT = 1e-7


@dataclass(frozen=True)
class UnmergedReference(Reference):
    tolerance: ClassVar[float] = 1e-3

    trained: TrainedAdapter
    trained_tokens: tuple[int, ...]
    """Tokens that the adapter added or trained."""
    changes_base: bool
    held_bytes: int
    rescaled_head: str | None = None
    """The head, if untying multiplied it by the class's scale. Only the logits can then check it."""

    @property
    def title(self) -> str:
        return "the unmerged model in peft"

    def loader(self) -> tuple[str, LoadModel]:
        return "peft", self._load_with_every_change

    def _load_with_every_change(self, *, whole: bool) -> Any:
        """One pass finds the layers whose weight the model reads without calling them, as Mamba does."""
        model, files = self._load(whole=whole), self.trained.model.base_files | self.trained.model.own_files
        with _recording_bypassed_layers(model) as bypassed:
            run_on_some_input(model, files, self.trained_tokens)
        return _with_changes_in_weights(model, bypassed)

    def _load(self, *, whole: bool) -> Any:
        return load_unmerged(self.trained, whole=whole).get_base_model()

    def memory(self) -> int:
        return self.held_bytes

    def run(self) -> Expected:
        expected, has_effect = lazily_or_whole(self.trained.model.tensors, self._run)
        if not has_effect:
            effects = self._effects(expected)
            if all(effects[name] <= _NO_EFFECT * norm(values) for name, values in expected.run.outputs.items()):
                raise InputError("The adapter has no effect on the model. Use a checkpoint from later in training.")
        return expected

    def refined(self, expected: Expected) -> Expected:
        effects = self._effects(expected)
        return replace(expected, output_scales={n: max(s, effects[n]) for n, s in expected.output_scales.items()})

    def _run(self, whole: bool) -> tuple[Expected, bool]:
        """Returns the expected results, and whether a layer run alone already shows that the adapter has an effect."""
        model = self._load(whole=whole)
        with _recording_bypassed_layers(model) as bypassed:
            observed = self.trained.model.observe(model, self.trained_tokens)
        if bypassed:
            observed = self.trained.model.observe(_with_changes_in_weights(model, bypassed), self.trained_tokens)
        run = observed.run

        layer_inputs, layers, effects = {}, {}, {}
        for name, (module, plain) in _wrapped_layers(model).items():
            values = None if f"{name}.weight" == self.rescaled_head else input_for(plain, name, self.trained_tokens)
            if values is not None:
                layer_inputs[name], layers[name] = values, run_layer(module, values)
                effects[name] = norm(layers[name] - run_layer(plain, values)) if _is_tuner(module) else 0.0
        weights, adapted_parameters = fingerprints_as_merged(model)
        weights.pop(self.rescaled_head or "", None)
        tuners = {name for name, module in model.named_modules() if _is_tuner(module) and not _adapts_parameter(module)}
        floor = _MODEL_FLOOR_WITH_LAYERS if (tuners or adapted_parameters) and tuners <= layers.keys() else _MODEL_FLOOR
        expected = replace(
            observed,
            samples=replace(observed.samples, layer_inputs=layer_inputs),
            run=replace(run, layers=layers, weights=weights),
            output_scales={name: floor * norm(values) for name, values in run.outputs.items()},
            layer_scales={name: max(effects[name], _LAYER_FLOOR * norm(values)) for name, values in layers.items()},
        )
        moved = any(effects[name] > _NO_EFFECT * norm(values) for name, values in layers.items())
        return expected, (moved or adapted_parameters) and not self.changes_base

    def _effects(self, expected: Expected) -> dict[str, float]:
        """Returns the norm of the adapter's change to each output."""

        def effects_over(model: Any) -> dict[str, float]:
            without = run_model(model, expected.samples.inputs).outputs
            return {
                name: norm(without_masked(values) - without_masked(without[name])) if name in without else 0.0
                for name, values in expected.run.outputs.items()
            }

        def measure(whole: bool) -> dict[str, float]:
            # Only the adapted layers are switched off. A new head would make the effect huge, and hide a wrong merge.
            if not self.changes_base:
                model = self._load(whole=whole)
                for module in filter(_is_tuner, model.modules()):
                    module.enable_adapters(False)
                effects = effects_over(model)
                if any(effects[name] > _NO_EFFECT * norm(values) for name, values in expected.run.outputs.items()):
                    return effects
                del model
            return effects_over(load_base(self.trained, whole=whole)[0])

        return lazily_or_whole(self.trained.model.tensors, measure)


def _is_tuner(module: Any) -> bool:
    return isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer)


def _adapts_parameter(module: Any) -> bool:
    return isinstance(module, peft.tuners.lora.ParamWrapper)


def _wrapped_layers(model: Any) -> dict[str, tuple[Any, Any]]:
    """Returns, by name, each layer that peft has wrapped and the base's own layer inside it."""
    layers = {}
    for name, module in model.named_modules():
        if name.endswith(("base_layer", "token_adapter")) or _adapts_parameter(module):
            continue
        if isinstance(module, peft.utils.other.AuxiliaryTrainingWrapper):
            layers[name] = module, module.original_module
        elif _is_tuner(module):
            layers[name] = module, module.get_base_layer()
    return layers


def fingerprints_as_merged(model: Any) -> tuple[dict[str, Array], bool]:
    """Returns the fingerprints that a merged model must have, by its names, and whether peft adapts a parameter."""
    state = {name.replace(".modules_to_save.default", ""): weight for name, weight in model.state_dict().items()}
    weights = fingerprints({name: w for name, w in state.items() if not name.endswith(".default.weight")})
    wrappers = {name: module for name, module in model.named_modules() if _adapts_parameter(module)}
    for name, wrapper in wrappers.items():
        parameter, probe = wrapper.get_param(), probe_for(wrapper.get_param().shape[-1]).T
        if parameter.ndim == 3:
            left, right, scale = wrapper.get_delta_factors("default")
            change = scale * (left.detach().double().numpy() @ (right.detach().double().numpy() @ probe))
        else:
            change = wrapper.get_delta_weight("default").detach().double().numpy() @ probe
        weights[f"{name.replace('.base_layer', '')}.{wrapper.parameter_name}"] = sketch(fingerprint(parameter) + change)
    return weights, bool(wrappers)


@contextmanager
def _recording_bypassed_layers(model: Any) -> Iterator[list[Any]]:
    """Yields a list that is filled on exit with the LoRA layers whose weight was read but that were never called."""
    layers = [module for module in model.modules() if type(module) is peft.tuners.lora.Linear]
    called, read, bypassed = set(), set(), list[Any]()

    def weight(layer: Any) -> Any:
        read.add(layer)
        return layer.get_base_layer().weight

    with ExitStack() as undo:
        undo.enter_context(mock.patch.object(peft.tuners.lora.Linear, "weight", property(weight)))
        for layer in layers:
            undo.enter_context(layer.register_forward_hook(lambda module, *_: called.add(module)))
        yield bypassed
    bypassed += [layer for layer in layers if layer in read - called and not layer.use_dora["default"]]


def _with_changes_in_weights(model: Any, layers: list[Any]) -> Any:
    """Makes `weight` give the adapted matrix, for these layers alone."""

    class Adapted(peft.tuners.lora.Linear):  # type: ignore[misc]
        @property
        def weight(self) -> Any:
            return self.get_base_layer().weight + self.get_delta_weight("default")

    for layer in layers:
        layer.__class__ = Adapted
    return model
