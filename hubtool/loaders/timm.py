"""A release as timm loads it, and as transformers does through timm."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hubtool.gate.base import Candidate, Loader, Run, Trial
from hubtool.loaders.image_models import (
    BATCH_COUNTER,
    config_of,
    pixels_through,
    replay_on,
    require_shapes,
    run_on,
    shapes_of,
)
from hubtool.models.behaviour import LABELS, PREPROCESSING
from hubtool.models.running import as_state
from hubtool.runtime.errors import CheckFailed, first_few
from hubtool.runtime.frameworks import timm, torch, transformers
from hubtool.tensors.lazy import Array


@dataclass(frozen=True)
class TimmLoader(Loader):
    is_optional: bool = False
    """Whether the release has another loader, so that timm runs only if the config says that timm can load it."""

    @property
    def library(self) -> str:
        return "timm"

    def applies_to(self, candidate: Candidate) -> bool:
        return not self.is_optional or ("pretrained_cfg" in config_of(candidate) and not candidate.is_sharded)

    def check_names(self, candidate: Candidate) -> None:
        model = timm.create_model(f"local-dir:{candidate.folder}")
        require_shapes(candidate, shapes_of(model), f"timm's {model.pretrained_cfg['architecture']}")

    def run(self, candidate: Candidate, trial: Trial) -> Run:
        model = self._load(candidate)
        steps = timm.data.resolve_model_data_config(model)
        run = run_on(model, pixels_through(timm.data.create_transform(**steps), steps["input_size"][0]))
        return replace(run, facts={PREPROCESSING: True, LABELS: config_of(candidate).get("label_names")})

    def replay(self, candidate: Candidate, inputs: Mapping[str, Array], dtype: str = "float32") -> dict[str, Array]:
        return replay_on(self._load(candidate), inputs, dtype)

    def _load(self, candidate: Candidate) -> Any:
        # The weights go through timm's own loading, which may rename or resample them, but not through a file.
        weights = {"source": "", "state_dict": as_state(candidate.tensors, whole=True)}
        return timm.create_model(f"local-dir:{candidate.folder}", pretrained=True, pretrained_cfg_overlay=weights)


@dataclass(frozen=True)
class TimmInTransformers(Loader):
    @property
    def library(self) -> str:
        return "transformers"

    def applies_to(self, candidate: Candidate) -> bool:
        return "pretrained_cfg" in config_of(candidate)

    def check_names(self, candidate: Candidate) -> None:
        """Does nothing, as the release's other loader checks the same names."""

    def run(self, candidate: Candidate, trial: Trial) -> Run:
        model, report = transformers.TimmWrapperForImageClassification.from_pretrained(
            None,
            config=transformers.AutoConfig.from_pretrained(candidate.folder, trust_remote_code=False),
            state_dict=as_state(candidate.tensors, whole=True),
            dtype=torch.float32,
            output_loading_info=True,
        )
        if missing := sorted(name for name in report["missing_keys"] if not name.endswith(BATCH_COUNTER)):
            raise CheckFailed(f"transformers finds no weights for {first_few(missing)}.")
        processor = transformers.AutoImageProcessor.from_pretrained(candidate.folder, trust_remote_code=False)
        return run_on(model, pixels_through(lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0]))
