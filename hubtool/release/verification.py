"""The record of what the gate did."""

from dataclasses import dataclass, field, replace
from typing import Literal

Level = Literal["forward", "load", "none"]
Verdict = Literal["recorded", "checkpoint", "original", "unverified"]


@dataclass(frozen=True)
class Measure:
    """One comparison. `error` and `tolerance` are relative."""

    name: str
    error: float
    tolerance: float


@dataclass(frozen=True)
class Drift:
    """How far a rounded or quantized file's next-token predictions are from the exact ones."""

    kl_divergence: float
    """The mean over positions, in nats."""
    top_token_agreement: float
    positions: int


@dataclass(frozen=True)
class Assumption:
    """Something that the source's files do not say, and that verification took to be so."""

    text: str
    remedy: str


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
    level: Level
    tolerance: float | None = None
    checks: list[str] = field(default_factory=list)
    """One sentence for each check. They go on the card, so they hold no measured figure."""
    loaders: list[str] = field(default_factory=list)
    measures: list[Measure] = field(default_factory=list)
    """Empty when the gate did not run in this call."""
    delta_lost: float | None = None
    """The rounding error of 16-bit weights, as a share of an adapter's change."""
    drift: Drift | None = None
    verdict: Verdict = "unverified"
    """What the release matches: outputs recorded in training, the checkpoint, or a merge into the original weights."""
    assumptions: list[Assumption] = field(default_factory=list)
    delta_kept: float | None = None
    """The share of an adapter's change that 16-bit weights keep. The rest of `delta_lost` is noise."""
    distance: Distance | None = None
    drifts: dict[str, Drift] = field(default_factory=dict)
    """By file, for a release of several sizes. `drift` is that of the one to run by default."""

    def __post_init__(self) -> None:
        if self.level != "forward":
            object.__setattr__(self, "verdict", "unverified")
        elif self.verdict == "unverified":  # the gate's own finding, and all that manifests before 0.3.0 meant
            object.__setattr__(self, "verdict", "checkpoint")

    def unmeasured(self) -> "Verification":
        """Returns the record as a release stores it: without measured figures, which depend on the machine."""
        loaders = [name for name in self.loaders if name != "ollama"]  # which runs only where it is installed
        return replace(
            self, loaders=loaders, measures=[], delta_lost=None, delta_kept=None, drift=None, drifts={}, distance=None
        )
