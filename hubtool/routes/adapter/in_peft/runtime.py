"""A published adapter as its card's snippet loads it: the base by transformers, and the adapter by stock peft."""

import shutil
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from hubtool.checkpoints.weights import ADAPTER_FILES
from hubtool.common.frameworks import peft
from hubtool.models.running import lazily_or_whole, run_model
from hubtool.routes.adapter.in_peft.reference import fingerprints_as_merged
from hubtool.routes.adapter.in_peft.unmerged import TrainedAdapter, load_base
from hubtool.routes.adapter.saved.config import CONFIG_NAME
from hubtool.runtimes.transformers import TransformersRuntime
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Artifact, Run, Samples
from hubtool.verification.torch_run import rounding_results, run_layers, watch_weights


@dataclass(frozen=True, kw_only=True)
class PeftRuntime(TransformersRuntime):
    base: TrainedAdapter
    """Only its base is used: the weights, with the config that the snippet gives them."""

    @property
    def library(self) -> str:
        return "peft"

    @property
    def title(self) -> str:
        return "The published adapter in stock peft"

    def check_names(self, artifact: Artifact) -> None:
        lazily_or_whole(self.base.model.tensors, lambda whole: self.load(artifact, whole=whole))

    def run(self, artifact: Artifact, samples: Samples) -> Run:
        def run(whole: bool) -> Run:
            model = self.load(artifact, whole=whole)
            watch_weights(model)
            result, layers = run_model(model, samples.inputs), run_layers(model, samples.layer_inputs)
            facts = self.facts(model, self.base.model.read_config(), artifact, samples)
            return replace(result, layers=layers, weights=fingerprints_as_merged(model)[0], facts=facts)

        return lazily_or_whole(self.base.model.tensors, run)

    def replay(self, artifact: Artifact, inputs: Mapping[str, Array], dtype: str = "float32") -> dict[str, Array]:
        def run(whole: bool) -> dict[str, Array]:
            return run_model(rounding_results(self.load(artifact, whole=whole), dtype), inputs).outputs

        return lazily_or_whole(self.base.model.tensors, run)

    def load(self, artifact: Artifact, *, whole: bool) -> Any:
        from hubtool.verification.lazy_weights import unwrapping_not_lazy

        base, _ = load_base(self.base, whole=whole)
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), unwrapping_not_lazy():
            warnings.filterwarnings("error", "Found missing adapter keys")
            shutil.copyfile(artifact.folder / CONFIG_NAME, Path(folder, CONFIG_NAME))
            # The artifact's tensors need not be in a file, as when recorded inputs are run.
            save_file(
                {name: tensor.whole() for name, tensor in artifact.tensors.items()}, Path(folder, ADAPTER_FILES[0])
            )
            return peft.PeftModel.from_pretrained(base, folder).get_base_model().eval()
