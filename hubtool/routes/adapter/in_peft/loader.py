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
from hubtool.gate.base import Candidate, Run, Trial
from hubtool.gate.torch_run import rounding_results, run_layers, watch_weights
from hubtool.loaders.transformers import TransformersLoader
from hubtool.models.running import lazily_or_whole, run_model
from hubtool.routes.adapter.in_peft.truth import fingerprints_as_merged
from hubtool.routes.adapter.in_peft.unmerged import TrainedAdapter, load_base
from hubtool.routes.adapter.saved.config import CONFIG_NAME
from hubtool.runtime.frameworks import peft
from hubtool.tensors.lazy import Array


@dataclass(frozen=True, kw_only=True)
class PeftLoader(TransformersLoader):
    base: TrainedAdapter
    """Only its base is used: the weights, with the config that the snippet gives them."""

    @property
    def library(self) -> str:
        return "peft"

    @property
    def title(self) -> str:
        return "The published adapter in stock peft"

    def check_names(self, candidate: Candidate) -> None:
        lazily_or_whole(self.base.model.tensors, lambda whole: self._load(candidate, whole=whole))

    def run(self, candidate: Candidate, trial: Trial) -> Run:
        def run(whole: bool) -> Run:
            model = self._load(candidate, whole=whole)
            watch_weights(model)
            result, layers = run_model(model, trial.inputs), run_layers(model, trial.layer_inputs)
            facts = self.facts(model, self.base.model.read_config(), candidate, trial)
            return replace(result, layers=layers, weights=fingerprints_as_merged(model)[0], facts=facts)

        return lazily_or_whole(self.base.model.tensors, run)

    def replay(self, candidate: Candidate, inputs: Mapping[str, Array], dtype: str = "float32") -> dict[str, Array]:
        def run(whole: bool) -> dict[str, Array]:
            return run_model(rounding_results(self._load(candidate, whole=whole), dtype), inputs).outputs

        return lazily_or_whole(self.base.model.tensors, run)

    def _load(self, candidate: Candidate, *, whole: bool) -> Any:
        from hubtool.gate.lazy_weights import unwrapping_not_lazy

        base, _ = load_base(self.base, whole=whole)
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), unwrapping_not_lazy():
            warnings.filterwarnings("error", "Found missing adapter keys")
            shutil.copyfile(candidate.folder / CONFIG_NAME, Path(folder, CONFIG_NAME))
            # The candidate's tensors need not be in a file, as when recorded inputs are run.
            save_file(
                {name: tensor.whole() for name, tensor in candidate.tensors.items()}, Path(folder, ADAPTER_FILES[0])
            )
            return peft.PeftModel.from_pretrained(base, folder).get_base_model().eval()
