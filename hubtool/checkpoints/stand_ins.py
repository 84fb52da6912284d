"""What a pickle may name besides tensors, and the inert objects that take the place of those names.

Nothing that a pickle names is ever imported or called. A name that is not listed here gets the file refused.
"""

from collections import OrderedDict
from typing import Any

# Dictionaries and lists by another name. They become plain ones.
_MAPPINGS = (
    "collections.Counter",
    "collections.defaultdict",
    "easydict.EasyDict",
    "yacs.config.CfgNode",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)
_SEQUENCES = ("collections.deque",)
_BUILTINS = "bool bytearray bytes complex dict float frozenset int list object range set slice str tuple"
_RECORDS = (
    *(f"builtins.{name}" for name in _BUILTINS.split()),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    "_codecs.encode",
    "argparse.Namespace",
    "functools.partial",
    "numpy.dtype",
    "numpy.ndarray",
    "torch.Tensor",
    "torch.device",
    "torch.serialization._get_layout",
    "types.SimpleNamespace",
    "typing.Any",
)
# Training scripts save objects of these packages as settings or as training state.
_PACKAGES = (
    "accelerate.",
    "deepspeed.",
    "lightning.",
    "lightning_fabric.",
    "numpy.random.",
    "omegaconf.",
    "pathlib.",
    "peft.",
    "pytorch_lightning.",
    "timm.",
    "torch.distributed.",
    "torch.nn.",
    "torch.optim.",
    "torchmetrics.",
    "torchvision.",
    "transformers.",
    "trl.",
)


class StandIn:
    """An inert object that only records the arguments and state of the object that it replaces."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any) -> "StandIn":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state


def is_harmless(name: str) -> bool:
    return name in (*_MAPPINGS, *_SEQUENCES, *_RECORDS) or is_of_a_trainer(name)


def is_of_a_trainer(name: str) -> bool:
    return name.startswith(_PACKAGES)


def stand_in_for(name: str) -> Any:
    if name in _MAPPINGS:
        return _counted if name == "collections.Counter" else _Mapping
    if name in _SEQUENCES:
        return _sequence
    return type("StandIn", (StandIn,), {"name": name})


def fields_of(value: Any) -> dict[str, Any]:
    """Returns the entries of a dictionary, or the attributes of a stand-in such as argparse's Namespace."""
    fields = value.state if isinstance(value, StandIn) else value
    return dict(fields) if isinstance(fields, dict) else {}


class _Mapping:
    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()  # which, unlike a dict, takes the attributes that its original had


def _counted(counts: Any = ()) -> dict[Any, Any]:
    return dict(counts)


def _sequence(*arguments: Any) -> list[Any]:
    return []
