"""The gate for classifiers: each loader that the config speaks to, with its preprocessing, against torchvision."""

from dataclasses import dataclass
from pathlib import Path

from hubtool.checkpoints.weights import weight_paths
from hubtool.gate.judge import TOLERANCE, Measure, Mismatch, Outcome, Run, judge, largest_error
from hubtool.routes.base import Proof
from hubtool.routes.image import runs
from hubtool.routes.image.config import preprocessing_in
from hubtool.runtime.errors import CheckFailed, first_few
from hubtool.runtime.files import read_json
from hubtool.runtime.progress import log
from hubtool.runtime.workers import TORCH
from hubtool.tensors.lazy import Shape, Tensors


@dataclass(frozen=True)
class ClassifierProof(Proof):
    original: runs.Original
    shapes: dict[str, Shape]
    """Of torchvision's class."""
    labels: list[str] | None

    def check_load(self, folder: Path, stored: Tensors) -> None:
        names = [name for name in sorted({*self.shapes, *stored}) if not name.endswith("num_batches_tracked")]
        if wrong := [name for name in names if name not in stored or stored[name].shape != self.shapes.get(name)]:
            raise CheckFailed(
                f"For torchvision's {self.original.arch}, {first_few(wrong)} is missing, extra or misshapen."
            )

    def check_forward(self, folder: Path, *, is_ours: bool) -> Outcome:
        config_file, files = folder / "config.json", weight_paths(folder)
        config = read_json(config_file) if is_ours or config_file.exists() else {}
        described = is_ours or "pretrained_cfg" in config or "preprocessing" in config
        if not described:
            log.warning(f"{folder} does not describe its preprocessing, so only its weights were checked.")
        steps = preprocessing_in(config, config_file) if described else None
        expected = TORCH.call(runs.run_original, self.original)
        shards = [path for path in files if path.suffix != ".json"]
        actual = {"torchvision": TORCH.call(runs.run_torchvision, self.original, shards, steps)}
        if "pretrained_cfg" in config:
            if len(files) == 1:  # timm cannot load shards
                actual["timm"] = TORCH.call(runs.run_timm, folder)
            actual["transformers"] = TORCH.call(runs.run_transformers, folder)
        measures = [measure for loader, run in actual.items() for measure in _judge(loader, expected, run)]
        if is_ours and self.labels and config.get("label_names") != self.labels:
            raise CheckFailed("The label names in config.json are not the source's.")
        checks = [
            f"{loader}, with the published preprocessing, against the source's weights and own preprocessing."
            for loader in actual
        ]
        return Outcome(TOLERANCE, checks, list(actual), measures)


def _judge(loader: str, expected: Run, actual: Run) -> list[Measure]:
    if (error := largest_error(expected.outputs["pixels"], actual.outputs["pixels"])) > TOLERANCE:
        hint = "The preprocessing differs: look at the mean, std, sizes and interpolation."
        raise Mismatch(Measure(f"{loader} pixels", error, TOLERANCE), hint)
    return judge(loader, expected, actual)
