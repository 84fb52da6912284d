"""The record of what the gate did."""

from dataclasses import dataclass, field, replace
from typing import Literal

Level = Literal["forward", "load", "none"]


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

    def unmeasured(self) -> "Verification":
        """Returns the record as a release stores it: without measured figures, which depend on the machine."""
        return replace(self, measures=[], delta_lost=None, drift=None)
