"""The checks that were run on a release, and the summary that is derived from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

Level = Literal["forward", "load", "none"]
Verdict = Literal["recorded", "checkpoint", "original", "unverified"]
CheckKind = Literal[
    "before export",  # the converted model in float32, before it is written in another runtime's format
    "outputs",  # float32 outputs, which show faults that rounding would hide
    "tensors",
    "settings",  # the config, the tokenizer, the chat template and stop tokens
    "prompts",  # how a runtime with templates of its own prompts the model
    "recording",
    "published",  # the outputs of weights that are rounded or quantized, as they are stored
    "scope",  # what the other checks did and did not cover
]

RELATIVE_ERROR = "relative error"
EFFECT_LOST = "share of the fine-tune's effect lost"
NOISE = "rounding noise, over the fine-tune's effect"
KL_DIVERGENCE = "KL divergence"
COSINE_DISTANCE = "cosine distance"
LABELS_CHANGED = "share of top labels changed"
PICTURE_ERROR = "error, over the picture's effect"


@dataclass(frozen=True)
class Drift:
    """How far a rounded or quantized file's next-token predictions are from the exact ones."""

    kl_divergence: float
    """The mean over positions, in nats."""
    top_token_agreement: float
    positions: int
    effect_kept: float | None = None
    """The share of an adapter's effect on the predictions that the file keeps, unless its type's noise hides that."""


@dataclass(frozen=True, kw_only=True)
class Check:
    """One result. A check that fails raises CheckFailed, so no record holds one."""

    kind: CheckKind
    text: str
    """A sentence for the card. It holds no measured figure, as those depend on the machine."""
    name: str | None = None
    """What was compared, such as `transformers logits`."""
    subject: str | None = None
    """What was run, such as a file's name."""
    runtime: str | None = None
    runtime_version: str | None = None
    against: str | None = None
    metric: str | None = None
    value: float | None = None
    limit: float | None = None
    """The largest value that passes."""
    outcome: Literal["passed", "inconclusive"] = "passed"
    drift: Drift | None = None
    is_optional: bool = False
    """Whether it runs only on some machines. A release does not record it, or its bytes would depend on that."""


@dataclass(frozen=True)
class Measure:
    """One comparison of float32 outputs. `error` and `tolerance` are relative."""

    name: str
    error: float
    tolerance: float


@dataclass(frozen=True)
class Assumption:
    """Something that the source's files do not say, and that verification took to be so."""

    text: str
    remedy: str
    """What the publisher can do about it. Cards leave this out."""


@dataclass(frozen=True)
class Distance:
    """How far a merge into the original weights is from the model that was trained."""

    error: float
    """The norm of the outputs' difference, over the norm of the trained model's outputs."""
    drift: Drift | None
    """Only for a model that predicts tokens."""
    measured_against: str


@dataclass(frozen=True)
class Verification:
    """The checks, with a summary of them that `summarize` derives. Manifests before 0.4.0 hold only the summary."""

    level: Level
    results: list[Check] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    is_merged_into_original: bool = False
    """Whether an adapter that was trained on quantized weights is merged into the original ones."""
    distance: Distance | None = None

    verdict: Verdict = "unverified"
    """What the release matches: outputs recorded in training, the checkpoint, or a merge into the original weights."""
    checks: list[str] = field(default_factory=list)
    """The sentence of each check, for the card."""
    loaders: list[str] = field(default_factory=list)
    tolerance: float | None = None
    measures: list[Measure] = field(default_factory=list)
    """Empty when nothing was verified in this call."""
    delta_kept: float | None = None
    """The share of an adapter's effect on the outputs that 16-bit weights keep."""
    drifts: dict[str, Drift] = field(default_factory=dict)
    """By quantized file, with the one to run by default last."""

    def __post_init__(self) -> None:
        if self.level == "forward" and self.verdict == "unverified":  # manifests before 0.3.0 have no verdict
            object.__setattr__(self, "verdict", "checkpoint")
        if self.verdict == "original":  # the only sign of it in manifests before 0.4.0
            object.__setattr__(self, "is_merged_into_original", True)

    def unmeasured(self) -> "Verification":
        """Returns the record as a release stores it: without anything that depends on the machine."""
        if not self.results:
            return self
        results = [
            replace(check, runtime_version=None, value=None, limit=None, drift=None)
            for check in self.results
            if not check.is_optional
        ]
        summary = summarize(self.level, results, self.assumptions, is_merged_into_original=self.is_merged_into_original)
        return replace(summary, tolerance=self.tolerance)


def summarize(
    level: Level, results: Sequence[Check], assumptions: Sequence[Assumption], *, is_merged_into_original: bool
) -> Verification:
    passed = [check for check in results if check.outcome == "passed"]
    measures = [
        Measure(check.name, check.value, check.limit)
        for check in passed
        if check.kind in ("outputs", "recording") and check.name and check.value is not None and check.limit
    ]
    runtimes = [check.runtime for check in passed if check.runtime and check.kind in ("outputs", "prompts")]
    effect_lost = next((check.value for check in passed if check.metric == EFFECT_LOST), None)
    drifts = {check.subject: check.drift for check in passed if check.subject and check.drift}
    main_drift = next(reversed(drifts.values()), None)
    effect_kept = main_drift.effect_kept if main_drift else None
    return Verification(
        level,
        results=list(results),
        assumptions=list(assumptions),
        is_merged_into_original=is_merged_into_original,
        verdict=_verdict(passed, is_merged_into_original),
        checks=list(dict.fromkeys(check.text for check in results if not check.is_optional)),
        loaders=list(dict.fromkeys(runtimes)),
        tolerance=next((check.limit for check in passed if check.kind == "outputs"), None),
        measures=measures,
        delta_kept=effect_kept if effect_lost is None else 1 - effect_lost,
        drifts=drifts,
    )


def _verdict(passed: Sequence[Check], is_merged_into_original: bool) -> Verdict:
    kinds = {check.kind for check in passed}
    if "outputs" not in kinds:
        return "unverified"
    if is_merged_into_original:
        return "original"
    return "recorded" if "recording" in kinds else "checkpoint"
