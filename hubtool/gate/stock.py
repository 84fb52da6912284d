"""In a worker: opens a folder the way that transformers' users do."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hubtool.gate.judge import Run
from hubtool.gate.torch_run import run_transformers_model
from hubtool.runtime.errors import CheckFailed, InputError, first_few
from hubtool.runtime.frameworks import torch, transformers
from hubtool.tensors.lazy import Array


@dataclass(frozen=True)
class StockClass:
    name: str
    """A class that transformers exports."""
    trust_remote_code: bool = False
    may_lack: tuple[str, ...] = ()
    """Weights that the source does not have either, and whose outputs are not compared."""

    def resolve(self) -> Any:
        found = getattr(transformers, self.name, None)
        if found is None or not hasattr(found, "from_pretrained"):
            raise InputError(f"transformers {transformers.__version__} has no {self.name}. Upgrade transformers.")
        return found

    @property
    def trust(self) -> dict[str, bool]:
        return {"trust_remote_code": self.trust_remote_code} if self.name.startswith("Auto") else {}


def preload(*class_names: str) -> None:
    """Imports while the parent is still writing."""
    for name in class_names:
        getattr(transformers, name, None)


def load_reporting(folder: Path, stock: StockClass, **options: Any) -> tuple[Any, list[str]]:
    """The model in float32, and the weights that the folder did not supply."""
    torch.manual_seed(0)
    model, report = stock.resolve().from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, use_kernels=False, **stock.trust, **options
    )
    absent = sorted({*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])})
    return model.eval(), [name for name in absent if not name.startswith(stock.may_lack)]


def load(folder: Path, stock: StockClass) -> Any:
    model, absent = load_reporting(folder, stock)
    if absent:
        raise CheckFailed(f"{stock.name} finds no weights for {first_few(absent)}, and would make them up.")
    return model


def run_stock(folder: Path, stock: StockClass, inputs: Mapping[str, Array]) -> Run:
    return run_transformers_model(load(folder, stock), inputs)
