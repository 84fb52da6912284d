"""Verification never passes, nor claims, what it did not compare. No framework runs here."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from hubtool.common.errors import CheckFailed
from hubtool.release.checks import summarize
from hubtool.tensors.dtypes import named
from hubtool.tensors.lazy import from_array
from hubtool.verification.base import Artifact, Expected, Reference, Run, Runtime, Samples
from hubtool.verification.compare import error_of, norm
from hubtool.verification.verifier import start_verifier, verify_artifact

VALUES = np.linspace(0.1, 1, 12, dtype=np.float32).reshape(3, 4)
TENSORS = {"embedding.weight": from_array(VALUES)}
PLAIN = Run(outputs={"logits": VALUES})
FULL = replace(PLAIN, layers={"query": VALUES}, weights={"norm.weight": VALUES}, facts={"stop tokens": [2]})


@dataclass(frozen=True)
class Stated(Reference):
    title = "the stated run"
    stated: Run

    def run(self):
        return Expected(Samples({}), self.stated, layer_scales=dict.fromkeys(self.stated.layers, 1.0))


@dataclass(frozen=True)
class Giving(Runtime):
    library, worker = "a loader", None
    given: Run

    def check_names(self, artifact):
        pass

    def run(self, artifact, samples):
        return self.given


def judged(source, given, stored=TENSORS, *, is_slow_to_read=False, allow_gaps=False):
    verifier = start_verifier("forward", Stated(source), TENSORS, {})
    artifact = Artifact(Path(), stored, is_slow_to_read=is_slow_to_read)
    checks = verify_artifact(verifier, artifact, [Giving(given)], allow_gaps=allow_gaps)
    return summarize("forward", checks, [], is_merged_into_original=False)


def test_a_run_with_all_that_the_reference_has_passes():
    checks = " ".join(judged(FULL, FULL).checks)
    assert all(claim in checks for claim in ("`logits`", "run alone", "Every tensor", "stop tokens"))


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("outputs", "none of the source's outputs"),
        ("layers", "query"),
        ("weights", "weights"),
        ("facts", "stop tokens"),
    ],
)
def test_a_part_that_no_loader_gives_fails(part, message):
    with pytest.raises(CheckFailed, match=message):
        judged(FULL, replace(FULL, **{part: {}}))


def test_layers_alone_are_not_enough_even_for_another_tools_folder():
    with pytest.raises(CheckFailed, match="none of the source's outputs"):
        judged(FULL, replace(FULL, outputs={}), allow_gaps=True)


@pytest.mark.parametrize("stored", [{}, {"other": from_array(VALUES)}, {"embedding.weight": from_array(VALUES[:2])}])
def test_a_tensor_with_no_counterpart_is_a_gap_and_is_not_claimed(stored):
    with pytest.raises(CheckFailed, match=r"embedding\.weight"):
        judged(PLAIN, PLAIN, stored)
    assert "Every tensor" not in " ".join(judged(PLAIN, PLAIN, stored, allow_gaps=True).checks)


def test_fingerprints_reach_tensors_of_other_names():
    assert "Every tensor" in " ".join(judged(FULL, FULL, {"other": from_array(VALUES)}).checks)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8"])
def test_streamed_weights_in_8_bits_fail_though_the_loader_runs_the_planned_ones(dtype):
    stored = {"embedding.weight": from_array(VALUES.astype(named(dtype)))}
    with pytest.raises(CheckFailed, match="differ from the checkpoint's"):
        judged(PLAIN, PLAIN, stored, is_slow_to_read=True, allow_gaps=True)


@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min])
def test_a_ruled_out_token_hides_no_error_in_the_others(lowest):
    expected = np.array([lowest, 3, 4], np.float32)
    for scale, error in ((None, 1 / 4), (norm(expected), 1 / 5)):
        assert error_of(expected, expected, scale) == 0
        assert error_of(expected, np.array([lowest, 2, 4], np.float32), scale) == error
        assert error_of(expected, np.array([0, 3, 4], np.float32), scale) == np.inf
