"""How much of the source the gate compared: the gaps, and the checks that a card may claim."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hubtool.gate.base import Expected, Run
from hubtool.gate.stored import Compared, counterparts, with_fault
from hubtool.release.verification import Check
from hubtool.runtime.errors import first_few
from hubtool.tensors.lazy import Tensors


@dataclass(frozen=True, kw_only=True)
class ComparedParts:
    """The parts of the truth's run that one loader also gave. Only names are kept, so the arrays can be freed."""

    outputs: list[str]
    facts: list[str]
    lacking_facts: list[str]
    """Facts that the loader looked for and did not find in the candidate."""
    layers: bool
    weights: bool


def compared_parts(run: Run, expected: Expected) -> ComparedParts:
    looked_for = [name for name in expected.run.facts if name in run.facts]
    return ComparedParts(
        outputs=[name for name in expected.run.outputs if name in run.outputs],
        facts=[name for name in looked_for if run.facts[name] is not None],
        lacking_facts=[name for name in looked_for if run.facts[name] is None],
        layers=bool(expected.run.layers.keys() & run.layers.keys()),
        weights=bool(expected.run.weights.keys() & run.weights.keys()),
    )


@dataclass(frozen=True)
class Coverage:
    expected: Expected
    by_loader: Sequence[ComparedParts]
    planned: Tensors
    compared: Mapping[str, Compared]

    def gaps(self) -> Iterator[str]:
        """Yields a sentence for each part of the source that was not compared."""
        source = self.expected.run
        outputs = {name for parts in self.by_loader for name in parts.outputs}
        if names := [name for name in source.outputs if name not in outputs]:
            yield f"The source gives {first_few(names)}, and the release lacks the weights or the code for that."
        lacking = {name for parts in self.by_loader for name in parts.lacking_facts}
        if names := [name for name in source.facts if name in lacking or name not in self._facts_compared()]:
            yield f"The source has its {first_few(names)}, and the release has none to compare."
        if source.layers and not any(parts.layers for parts in self.by_loader):
            yield f"No loader ran {first_few(source.layers, 2)} alone, so a faint fault in a layer could pass."
        if source.weights and not any(parts.weights for parts in self.by_loader):
            yield "Once loaded, none of its weights has the name of one of the source's, so those were not compared."
        pairs = counterparts(self.compared, self.planned)
        is_named_alike = bool(self.compared) and len(pairs) == len(self.compared)
        if is_named_alike and (names := sorted(self.planned.keys() - set(pairs.values()))):
            yield f"The source has {first_few(names)}, and the release does not."
        elif names := self._tensors_not_compared():
            yield f"It has no tensor with the name and shape of {first_few(names)}, so only outputs judged that."
        if names := with_fault(self.compared, "rounded twice"):
            yield f"The adapter's change was rounded to 16 bits before it was added, in {first_few(names, 2)}."

    def checks(self) -> Iterator[Check]:
        """Yields the checks that compared something other than outputs, and notes on what was covered."""
        for note in self.expected.checks:
            yield Check(kind="scope", text=note)
        if self.compared and not self._tensors_not_compared():
            yield Check(kind="tensors", text="Every tensor was compared, whether or not the inputs reached it.")
        if any(each.is_rounded for each in self.compared.values()):
            yield Check(kind="tensors", text="Each stored 16-bit weight is the float32 weight, rounded.")
        if facts := self._facts_compared():
            yield Check(kind="settings", text=f"Identical to the checkpoint: {', '.join(facts)}.")

    def _facts_compared(self) -> list[str]:
        return [name for name in self.expected.run.facts if any(name in parts.facts for parts in self.by_loader)]

    def _tensors_not_compared(self) -> list[str]:
        """Returns the planned tensors that were not compared. Fingerprints cover all, whatever their stored names."""
        if any(parts.weights for parts in self.by_loader):
            return []
        pairs = counterparts(self.compared, self.planned).items()
        held = {ours for name, ours in pairs if self.compared[name].stored.shape == self.planned[ours].shape}
        return sorted(self.planned.keys() - held)
