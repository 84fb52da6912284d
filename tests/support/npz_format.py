"""A small format of the tests' own: one class, and one row for the table."""

from dataclasses import replace

import numpy as np

from hubtool.formats.base import Exporter
from hubtool.release.formats import FormatSpec
from hubtool.runtimes.transformers import TransformersRuntime
from hubtool.tensors.lazy import from_array
from hubtool.verification.base import Run, Runtime

ROW = FormatSpec(exporter=f"{__name__}:Npz", title="NumPy", runtime="numpy", suffix="-npz", weights="*.npz")


class Npz(Exporter, Runtime):
    library, worker = "numpy", None

    def export(self, folder):
        np.savez(folder / "model.npz", **{name: tensor.whole() for name, tensor in self.model.tensors.items()})
        (folder / "config.json").write_bytes(self.model.files["config.json"])
        return {"numpy": np.__version__}

    def runtimes(self):
        return [self]

    def check_names(self, artifact):
        assert np.load(artifact.folder / "model.npz").files

    def run(self, artifact, samples):
        tensors = {name: from_array(values) for name, values in np.load(artifact.folder / "model.npz").items()}
        stock = self.model.runtimes[0].stock
        return Run(outputs=TransformersRuntime(stock).replay(replace(artifact, tensors=tensors), samples.inputs))
