"""How much of the source verification compared: the gaps, and the checks that a card may claim."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hubtool.common.errors import first_few
from hubtool.release.checks import Check
from hubtool.tensors.lazy import Tensors
from hubtool.verification.base import Expected, Run
from hubtool.verification.stored import Compared, counterparts, with_fault


@dataclass(frozen=True, kw_only=True)
class ComparedParts:
    """The parts of the reference's run that one runtime also gave. Only names are kept, to free the arrays."""

    outputs: list[str]
    facts: list[str]
    lacking_facts: list[str]
    """Facts that the runtime looked for and did not find in the artifact."""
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


def identical_settings(facts: Sequence[str]) -> Check:
    return Check(kind="settings", text=f"Identical to the checkpoint: {', '.join(facts)}.")


@dataclass(frozen=True)
class Coverage:
    expected: Expected
    by_runtime: Sequence[ComparedParts]
    planned: Tensors
    compared: Mapping[str, Compared]

    def gaps(self) -> Iterator[str]:
        """Yields a sentence for each part of the source that was not compared."""
        source = self.expected.run
        outputs = {name for parts in self.by_runtime for name in parts.outputs}
        if names := [name for name in source.outputs if name not in outputs]:
            yield f"The source gives {first_few(names)}, and the release lacks the weights or the code for that."
        lacking = {name for parts in self.by_runtime for name in parts.lacking_facts}
        if names := [name for name in source.facts if name in lacking or name not in self._facts_compared()]:
            yield f"The release lacks the checkpoint's {first_few(names)}."
        if source.layers and not any(parts.layers for parts in self.by_runtime):
            yield (
                f"No runtime ran {first_few(source.layers, 2)} alone, so a small error in one layer could go unnoticed."
            )
        if source.weights and not any(parts.weights for parts in self.by_runtime):
            yield "No parameter names match the checkpoint's, so the weights were not compared."
        pairs = counterparts(self.compared, self.planned)
        is_named_alike = bool(self.compared) and len(pairs) == len(self.compared)
        if is_named_alike and (names := sorted(self.planned.keys() - set(pairs.values()))):
            yield f"The source has {first_few(names)}, and the release does not."
        elif names := self._tensors_not_compared():
            yield (
                f"It has no tensor with the name and shape of {first_few(names)}, so that was checked only through "
                "the outputs."
            )
        if names := with_fault(self.compared, "rounded twice"):
            yield f"The adapter's change was rounded to 16 bits before it was added, in {first_few(names, 2)}."

    def checks(self) -> Iterator[Check]:
        """Yields the checks that compared something other than outputs, and notes on what was covered."""
        for note in self.expected.checks:
            yield Check(kind="scope", text=note)
        if self.compared and not self._tensors_not_compared():
            yield Check(
                kind="tensors", text="Every tensor was compared, including those that the sample inputs do not use."
            )
        if any(each.is_rounded for each in self.compared.values()):
            yield Check(kind="tensors", text="Each 16-bit weight differs from its float32 value only by rounding.")
        if facts := self._facts_compared():
            yield identical_settings(facts)

    def _facts_compared(self) -> list[str]:
        return [name for name in self.expected.run.facts if any(name in parts.facts for parts in self.by_runtime)]

    def _tensors_not_compared(self) -> list[str]:
        """Returns the planned tensors that were not compared. Fingerprints cover all, whatever their stored names."""
        if any(parts.weights for parts in self.by_runtime):
            return []
        pairs = counterparts(self.compared, self.planned).items()
        held = {ours for name, ours in pairs if self.compared[name].stored.shape == self.planned[ours].shape}
        return sorted(self.planned.keys() - held)
