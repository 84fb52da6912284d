"""A release as timm loads it, and as transformers does through timm."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hubtool.common.errors import CheckFailed, first_few
from hubtool.common.frameworks import timm, torch, transformers
from hubtool.models.behaviour import LABELS, PREPROCESSING
from hubtool.models.running import as_state
from hubtool.runtimes.image_models import (
    BATCH_COUNTER,
    config_of,
    pixels_through,
    replay_on,
    require_shapes,
    run_on,
    shapes_of,
)
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Artifact, Run, Runtime, Samples


@dataclass(frozen=True)
class TimmRuntime(Runtime):
    is_optional: bool = False
    """Whether the release has another runtime, so that timm runs only if the config says that timm can load it."""

    @property
    def library(self) -> str:
        return "timm"

    def applies_to(self, artifact: Artifact) -> bool:
        return not self.is_optional or ("pretrained_cfg" in config_of(artifact) and not artifact.is_sharded)

    def check_names(self, artifact: Artifact) -> None:
        model = timm.create_model(f"local-dir:{artifact.folder}")
        require_shapes(artifact, shapes_of(model), f"timm's {model.pretrained_cfg['architecture']}")

    def run(self, artifact: Artifact, samples: Samples) -> Run:
        model = self.load(artifact)
        steps = timm.data.resolve_model_data_config(model)
        run = run_on(model, pixels_through(timm.data.create_transform(**steps), steps["input_size"][0]))
        return replace(run, facts={PREPROCESSING: True, LABELS: config_of(artifact).get("label_names")})

    def replay(self, artifact: Artifact, inputs: Mapping[str, Array], dtype: str = "float32") -> dict[str, Array]:
        return replay_on(self.load(artifact), inputs, dtype)

    def load(self, artifact: Artifact) -> Any:
        # The weights go through timm's own loading, which may rename or resample them, but not through a file.
        weights = {"source": "", "state_dict": as_state(artifact.tensors, whole=True)}
        return timm.create_model(f"local-dir:{artifact.folder}", pretrained=True, pretrained_cfg_overlay=weights)


@dataclass(frozen=True)
class TimmInTransformers(Runtime):
    @property
    def library(self) -> str:
        return "transformers"

    def applies_to(self, artifact: Artifact) -> bool:
        return "pretrained_cfg" in config_of(artifact)

    def check_names(self, artifact: Artifact) -> None:
        """Does nothing, as the release's other runtime checks the same names."""

    def run(self, artifact: Artifact, samples: Samples) -> Run:
        model, report = transformers.TimmWrapperForImageClassification.from_pretrained(
            None,
            config=transformers.AutoConfig.from_pretrained(artifact.folder, trust_remote_code=False),
            state_dict=as_state(artifact.tensors, whole=True),
            dtype=torch.float32,
            output_loading_info=True,
        )
        if missing := sorted(name for name in report["missing_keys"] if not name.endswith(BATCH_COUNTER)):
            raise CheckFailed(f"transformers finds no weights for {first_few(missing)}.")
        processor = transformers.AutoImageProcessor.from_pretrained(artifact.folder, trust_remote_code=False)
        return run_on(model, pixels_through(lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0]))
