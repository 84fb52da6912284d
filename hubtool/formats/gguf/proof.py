"""Verifies GGUF files, whoever wrote them, as far as their types allow.

llama.cpp runs a small float32 copy with the files' own settings, which proves the header and the layout. Every
tensor of every file is then compared with the source's, converted as those of the copy were.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

import gguf

from hubtool.formats import derived
from hubtool.formats.gguf import drift, weights
from hubtool.formats.gguf.architectures import Decoder
from hubtool.formats.gguf.encodings import FLOATS, Encoding, Stored, bits_per_weight
from hubtool.formats.gguf.file import ARCHITECTURE, FILE_TYPE, Contents, joined_parts, read_gguf, write_gguf
from hubtool.formats.gguf.mapping import EMBEDDING, HEAD, in_gguf, in_gguf_by_first_layers, text_tensors
from hubtool.formats.gguf.model import decoder_in, in_encoding
from hubtool.formats.gguf.refusal import Unsupported
from hubtool.formats.gguf.rope import rope_tensors
from hubtool.formats.gguf.small_copy import logits_of_small_copy, small_copy, with_tokenizer_of
from hubtool.formats.gguf.vocabulary import STOP_KEYS, vocabulary_in
from hubtool.gate.base import TOLERANCE, Candidate
from hubtool.gate.prove import Gate, Proof, prove
from hubtool.gate.recorded import Replay
from hubtool.loaders.llama_cpp import LlamaCpp, NextTokens, Prompt, logits_at_sampled_positions, logits_by_prefix
from hubtool.models.behaviour import STOP_TOKENS
from hubtool.release.verification import Verification
from hubtool.routes.base import Plan
from hubtool.runtime.errors import CheckFailed, InputError, first_few
from hubtool.runtime.progress import step
from hubtool.runtime.resources import require_disk
from hubtool.runtime.workers import TORCH
from hubtool.tensors.lazy import Array, Shape, Tensors

# llama.cpp looks GELU up in a table of 16-bit values. docs/gguf.md has the errors of right and wrong files.
_GELU_TOLERANCE = 2e-3
# By the bits of a file's coarsest tensor: an error in the logits that rounding does not explain. Under 8 bits, no error
# tells right from wrong.
_TOLERANCE_BY_BITS = {32: 5e-3, 16: 0.05, 8: 0.25, 0: 1.0}
_DIFFERS_BY_TYPE = (FILE_TYPE, gguf.Keys.General.QUANTIZATION_VERSION)


@dataclass(frozen=True)
class Size:
    """The model in one type: one file, or the parts of a split one."""

    name: str
    contents: Contents
    path: Path | None
    """The first part, or None if it was sent and deleted."""
    predictions: drift.Predictions | None = None
    """Taken before it was deleted."""

    @property
    def encodings(self) -> set[Encoding]:
        return {tensor.encoding for tensor in self.contents.tensors.values()}


@dataclass(frozen=True, kw_only=True)
class Case:
    sizes: Sequence[Size]
    """The last is the one that users run by default."""
    plan: Plan
    gate: Gate
    scratch: Path
    is_ours: bool
    quantized_from: Path | None = None
    """The file of floats from which this build has just made, and checked, llama-quantize's types."""

    @cached_property
    def side_files(self) -> Path:
        return derived.side_files(self.plan, self.scratch)

    @property
    def main(self) -> Size:
        return self.sizes[-1]


def read_size(paths: Sequence[Path]) -> Size:
    contents = joined_parts([read_part(path) for path in paths])
    if not contents.tensors or not contents.setting(gguf.Keys.Tokenizer.LIST):
        raise InputError(f"{paths[0]} lacks weights or a tokenizer, as an adapter does. Pass a model's file.")
    return Size(paths[0].name, contents, paths[0])


def read_part(path: Path) -> Contents:
    try:
        return read_gguf(path)
    except InputError as error:
        raise CheckFailed(str(error)) from None


def prove_files(case: Case) -> Verification:
    """If a file's type allows only a partial proof, the level is `load` and the checks say why."""
    of_plan = derived.prove_plan(case.gate, case.plan, case.side_files)
    if case.gate.level != "forward":
        loaders = [LlamaCpp(size.path, size.path) for size in case.sizes if size.path]
        return prove(case.gate, Candidate(case.scratch, {}), loaders).verification if loaders else of_plan.verification
    if exact := _planned_tensors(case):
        return derived.joined(of_plan, _with_drifts(_prove_by_tensors(case, exact), case))
    if case.is_ours:
        raise CheckFailed(
            f"Verification failed. The tensors of {case.main.name} are not the source's, by name or shape."
        )
    return derived.joined(of_plan, _prove_by_logits(case))


def _planned_tensors(case: Case) -> dict[str, Stored]:
    """Returns the planned float32 tensor for each of the files', or nothing if hubtool does not know the layout."""
    try:
        decoder = decoder_in(case.plan.files)
        planned = rope_tensors(decoder) | in_gguf_by_first_layers(text_tensors(case.plan.tensors), decoder)
    except Unsupported:
        return {}
    if HEAD in case.main.contents.tensors:
        planned.setdefault(HEAD, planned[EMBEDDING])  # some tools store a tied head again
    shapes = [
        {name: _squeezed(tensor.shape) for name, tensor in each.items()}
        for each in (planned, *(size.contents.tensors for size in case.sizes))
    ]
    return planned if all(each == shapes[0] for each in shapes) else {}


def _squeezed(shape: Shape) -> Shape:
    """Returns the shape without leading ones, which llama-quantize drops."""
    return _squeezed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def _prove_by_tensors(case: Case, exact: Mapping[str, Stored]) -> Verification:
    decoder, stored = decoder_in(case.plan.files), case.main.contents.tensors
    _require_same_settings(case, decoder)
    differing = _differing_tensors(case, exact)
    if differing and case.is_ours and case.plan.reproducible:
        raise CheckFailed(
            f"Verification failed. These are not the float32 tensors, rounded or quantized: {first_few(differing)}."
            + (
                " llama-quantize may have changed since."
                if not case.quantized_from and weights.needs_quantizer(case.main.contents)
                else ""
            )
        )
    # Another tool's arithmetic differs in the last bits. The gate allows floats that much.
    floats = {name: stored[name].content for name in differing if stored[name].encoding in FLOATS}
    quantized = {name: stored[name] for name in differing if name not in floats}
    planned = {name: exact[name].content for name in differing}
    changed = in_gguf(text_tensors(case.plan.before_merge), decoder) if differing else {}
    before = {name: each.content for name, each in changed.items() if each.shape == exact[name].shape}

    logits = TORCH.submit(logits_of_small_copy, text_tensors(case.plan.tensors), decoder)
    with _written(case, "float32", small_copy(case.main.contents, exact, decoder)) as copy:
        truth = next_tokens(case, logits.result(), _GELU_TOLERANCE if decoder.architecture.uses_gelu else TOLERANCE)
        proof = _run_in_llama_cpp(case, truth, copy, floats, {name: planned[name] for name in floats}, before)
    if quantized:
        weights.require_near(quantized, planned, before)
        return _partly_proven(
            proof.verification,
            proof,
            f"The header is proven in float32. {len(quantized)} of {len(stored)} tensors are only near the source's: "
            "they were quantized in a way that hubtool cannot repeat, and a small fault could hide in that.",
        )
    checks = ["llama.cpp ran one layer of each kind in float32, and every other layer is converted in the same way."]
    if not differing:
        checks.append("Each published tensor is the source's, rounded or quantized, to the byte.")
    if case.quantized_from:
        checks[-1] = "Each tensor is the source's to the byte, in the published files or in llama-quantize's input."
        checks.append("Each block of llama-quantize's output is as near its input as its type allows.")
    return replace(proof.verification, checks=[*proof.verification.checks, *checks])


def _require_same_settings(case: Case, decoder: Decoder) -> None:
    """Raises if the files' headers differ, or if a setting that the small copy changes is wrong."""
    main = case.main.contents
    for size in case.sizes:
        keys = {*main.metadata, *size.contents.metadata}.difference(_DIFFERS_BY_TYPE)
        if others := sorted(key for key in keys if size.contents.setting(key) != main.setting(key)):
            raise CheckFailed(f"Verification failed. {size.name} differs from {case.main.name} in {first_few(others)}.")
    wanted = {"block_count": decoder.layers}
    if decoder.architecture.has_window:
        wanted["attention.sliding_window"] = decoder.config["sliding_window"]
    if case.is_ours:
        wanted["context_length"] = decoder.context_length
    for key, value in wanted.items():
        if (found := main.setting(f"{main.setting(ARCHITECTURE)}.{key}")) != value:
            raise CheckFailed(f"Verification failed. The {key} of {case.main.name} is {found}, not {value}.")


def _differing_tensors(case: Case, exact: Mapping[str, Stored]) -> list[str]:
    direct = [size.contents for size in case.sizes if not weights.needs_quantizer(size.contents)]
    others = [size.contents for size in case.sizes if weights.needs_quantizer(size.contents)]
    if case.quantized_from:
        direct.append(read_part(case.quantized_from))
    differing = [name for names in weights.differing_tensors(direct, exact) for name in names]
    if case.quantized_from:
        case.quantized_from.unlink()  # before the small copy is written
        return differing
    return differing + [name for contents in others for name in _differing_from_quantizing(case, contents, exact)]


def _differing_from_quantizing(case: Case, contents: Contents, exact: Mapping[str, Stored]) -> list[str]:
    """Quantizes again from each type of float that the file may have come from, until one gives its bytes."""
    differing = list(contents.tensors)
    for encoding in (Encoding.F16, Encoding.BF16, Encoding.F32):
        try:
            with _written(case, "to-quantize", in_encoding(Contents(contents.metadata, exact), encoding)) as floats:
                differing = weights.differing_from_quantizing(contents, floats, case.scratch)
        except InputError:  # llama-quantize is missing, or this type needs an importance matrix
            if case.is_ours:
                raise
            break
        if not differing:
            break
    return differing


def _with_drifts(result: Verification, case: Case) -> Verification:
    """Returns the record with each size's drift. Loading a file for that also shows that llama.cpp takes it."""
    predictions = {
        size.name: drift.on_prose(size.path) if size.path else size.predictions
        for size in case.sizes
        if size.encodings != {Encoding.F32} or size is not case.main
    }
    if not (rough := {name: found for name, found in predictions.items() if found}):
        return result
    source = Replay(case.plan.loaders[0], Candidate(case.side_files, case.plan.tensors))
    exact = drift.of_source(source, next(iter(rough.values())))
    drifts = {name: drift.drift_between(exact, found) for name, found in rough.items()}
    return replace(result, drift=drifts.get(case.main.name), drifts=drifts)


def _prove_by_logits(case: Case) -> Verification:
    size = case.main
    assert size.path, "only hubtool's own files are sent and deleted"
    bits = min(map(bits_per_weight, size.encodings))
    tolerance = next(error for least, error in _TOLERANCE_BY_BITS.items() if bits >= least)
    truth = next_tokens(case, logits_at_sampled_positions(case.gate.expected(), _vocab_size(case)), tolerance)
    if size.encodings != {Encoding.F32} and size.encodings <= FLOATS.keys():  # widening loses nothing
        with _written(case, "float32", in_encoding(size.contents, Encoding.F32)) as copy:
            proof = _run_in_llama_cpp(case, truth, copy, {}, {}, {})
    else:
        proof = _run_in_llama_cpp(case, truth, size.path, {}, {}, {})
    result = proof.verification
    if all(measure.error <= TOLERANCE for measure in result.measures):
        measures = [replace(measure, tolerance=TOLERANCE) for measure in result.measures]
        check = "hubtool does not know this layout, so the tensors were judged by the logits alone."
        return replace(result, tolerance=TOLERANCE, measures=measures, checks=[*result.checks, check])
    predictions = drift.from_logits(logits_by_prefix(case.gate.expected())[0])
    return _partly_proven(
        replace(result, drift=drift.drift_of(size.path, predictions)),
        proof,
        "The weights and the architecture's settings are not proven: hubtool does not know this layout, and "
        "llama.cpp's logits are not the source's to float32's precision. Rounding can cause that, or a small fault.",
    )


@contextmanager
def _written(case: Case, name: str, contents: Contents) -> Iterator[Path]:
    path = case.scratch / f"{name}.gguf"
    require_disk(case.scratch, contents.nbytes, "The copy that llama.cpp needs for the check")
    try:
        with step(f"Writing {path.name}, a copy to check", contents.nbytes) as advance:
            write_gguf(path, contents, advance)
        yield path
    finally:
        path.unlink(missing_ok=True)


def _vocab_size(case: Case) -> int:
    return len(cast(list[str], case.main.contents.setting(gguf.Keys.Tokenizer.LIST)))


def next_tokens(case: Case, logits: Mapping[Prompt, Array], tolerance: float = TOLERANCE) -> NextTokens:
    contents, has_tokenizer = case.main.contents, bool(case.plan.files.keys() & {"tokenizer.json", "tokenizer.model"})
    return NextTokens(
        source_title=case.gate.truth.title,
        logits=logits,
        stop_tokens=case.gate.expected().run.facts[STOP_TOKENS],
        named_stops=[token for key in STOP_KEYS if isinstance(token := contents.setting(key), int)],
        side_files=case.side_files,
        vocab_size=_vocab_size(case),
        strips_as_phi3=has_tokenizer and vocabulary_in(case.plan.files).strips_as_phi3,
        tolerance=tolerance,
    )


def _run_in_llama_cpp(
    case: Case, truth: NextTokens, in_float32: Path, stored: Tensors, planned: Tensors, before: Tensors
) -> Proof:
    gate = derived.runtime_gate(case.gate, truth, planned, {name: before[name] for name in before if name in planned})
    with ExitStack() as stack:
        published = case.main.path or stack.enter_context(
            _written(case, "tokenizer", with_tokenizer_of(case.main.contents))
        )
        with step("Running the converted model in llama.cpp"):
            return prove(gate, Candidate(case.scratch, stored), [LlamaCpp(published, in_float32)], allow_gaps=True)


def _partly_proven(result: Verification, proof: Proof, limit: str) -> Verification:
    """Returns a record that claims only the facts, such as token ids, and says what is not proven."""
    return replace(result, level="load", checks=[*proof.fact_checks, limit])
