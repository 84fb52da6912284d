"""Adapted layers that today's transformers never calls, because it reads their `weight` itself, as Mamba's does.

Such a layer's factors can only have been trained by a version that did call it, so the truth has to include them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from hubtool.runtime.frameworks import peft


@contextmanager
def noting_bypassed_layers(model: Any) -> Iterator[list[Any]]:
    """The list is filled once the model has run."""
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


def with_changes_in_weights(model: Any, layers: list[Any]) -> Any:
    """Makes `weight` give the adapted matrix, for these layers alone."""

    class Adapted(peft.tuners.lora.Linear):  # type: ignore[misc]
        @property
        def weight(self) -> Any:
            return self.get_base_layer().weight + self.get_delta_weight("default")

    for layer in layers:
        layer.__class__ = Adapted
    return model
