"""The truth of a full checkpoint."""

from dataclasses import dataclass, replace

from hubtool.checkpoints.checkpoint import Witness
from hubtool.checkpoints.witnesses import confirm
from hubtool.gate.pieces import Expected
from hubtool.models.as_trained import StockTruth
from hubtool.routes.full.classes import Search, find_class
from hubtool.tensors.lazy import Tensors


@dataclass(frozen=True)
class WitnessedTruth(StockTruth):
    """The stock class on the source's tensors, once a second reading has given the same values."""

    saved: Tensors
    witnesses: list[Witness]
    unasked: Search | None
    """Set where the layout came from the files alone. The class would silently pass over a tensor that it lacks."""

    def run(self) -> Expected:
        if self.unasked:
            find_class(self.unasked)
        claims = confirm(self.saved, self.witnesses)
        expected = super().run()
        return replace(expected, checks=(*expected.checks, *claims))
