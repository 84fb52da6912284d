"""A classifier's truth, and each loader that its config speaks to, with its preprocessing."""

from dataclasses import dataclass, replace
from typing import Any

from hubtool.gate.pieces import Candidate, Expected, Loader, Run, Trial, Truth
from hubtool.models.running import as_state
from hubtool.routes.image import runs
from hubtool.routes.image.config import preprocessing_in
from hubtool.runtime.errors import CheckFailed, first_few
from hubtool.runtime.files import read_json
from hubtool.tensors.lazy import Shape


@dataclass(frozen=True)
class ClassifierTruth(Truth):
    original: runs.Original
    labels: list[str] | None

    @property
    def title(self) -> str:
        return "the source's weights and own preprocessing"

    def run(self) -> Expected:
        facts = {"preprocessing": True} | ({"labels": self.labels} if self.labels else {})
        return Expected(Trial({}), replace(runs.run_original(self.original), facts=facts))


def _config(candidate: Candidate) -> dict[str, Any]:
    path = candidate.folder / "config.json"
    return read_json(path) if path.exists() else {}


@dataclass(frozen=True)
class TorchvisionLoader(Loader):
    original: runs.Original
    shapes: dict[str, Shape]
    """Of torchvision's class."""

    @property
    def library(self) -> str:
        return "torchvision"

    def check_names(self, candidate: Candidate) -> None:
        stored = candidate.tensors
        names = [name for name in sorted({*self.shapes, *stored}) if not name.endswith("num_batches_tracked")]
        if wrong := [name for name in names if name not in stored or stored[name].shape != self.shapes.get(name)]:
            raise CheckFailed(
                f"For torchvision's {self.original.arch}, {first_few(wrong)} is missing, extra or misshapen."
            )

    def run(self, candidate: Candidate, trial: Trial) -> Run:
        config = _config(candidate)
        is_described = "pretrained_cfg" in config or "preprocessing" in config
        steps = preprocessing_in(config, candidate.folder / "config.json") if is_described else None
        run = runs.run_torchvision(self.original, as_state(candidate.tensors, whole=True), steps)
        return replace(run, facts={"preprocessing": is_described or None, "labels": config.get("label_names")})


@dataclass(frozen=True)
class TimmLoader(Loader):
    through_transformers: bool = False

    @property
    def library(self) -> str:
        return "transformers" if self.through_transformers else "timm"

    def applies_to(self, candidate: Candidate) -> bool:
        return "pretrained_cfg" in _config(candidate) and (self.through_transformers or not candidate.is_sharded)

    def check_names(self, candidate: Candidate) -> None:
        """They are torchvision's."""

    def run(self, candidate: Candidate, trial: Trial) -> Run:
        run = runs.run_transformers if self.through_transformers else runs.run_timm
        return run(candidate.folder, as_state(candidate.tensors, whole=True))
