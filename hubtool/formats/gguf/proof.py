"""Verifies a GGUF file, whoever wrote it, as far as its type allows.

Only float32 logits tell a right file from a wrong one. So llama.cpp runs a float32 copy of the file, with the same
header, and the file's own tensors are then compared with the copy's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import gguf

from hubtool.formats import derived
from hubtool.formats.gguf import drift, weights
from hubtool.formats.gguf.architectures import EMBEDDING, HEAD
from hubtool.formats.gguf.encodings import FLOATS, Encoding, bits_per_weight, decoded, encoded
from hubtool.formats.gguf.file import Contents, read_gguf, write_gguf
from hubtool.formats.gguf.model import as_file_type, tensors_in_gguf
from hubtool.formats.gguf.refusal import Unsupported
from hubtool.gate.base import TOLERANCE, Candidate
from hubtool.gate.prove import Gate, Proof, prove
from hubtool.loaders.llama_cpp import LlamaCpp, NextTokens, logits_at_sampled_positions, logits_by_prefix
from hubtool.models.behaviour import STOP_TOKENS
from hubtool.release.verification import Verification
from hubtool.routes.base import Plan
from hubtool.runtime.errors import CheckFailed, InputError, first_few
from hubtool.runtime.progress import step
from hubtool.runtime.resources import require_disk
from hubtool.tensors.lazy import LazyTensor, Tensors

_STOP_KEYS = (gguf.Keys.Tokenizer.EOS_ID, gguf.Keys.Tokenizer.EOT_ID, gguf.Keys.Tokenizer.EOM_ID)
# By the bits of a file's coarsest tensor: an error in the logits that rounding does not explain. Even in float32,
# llama.cpp computes GELU in 16 bits. Under 8 bits, no error tells right from wrong.
_TOLERANCE_BY_BITS = {32: 5e-3, 16: 0.05, 8: 0.25, 0: 1.0}


@dataclass(frozen=True)
class Case:
    path: Path
    contents: Contents
    plan: Plan
    gate: Gate
    scratch: Path
    side_files: Path

    @property
    def encodings(self) -> set[Encoding]:
        return {tensor.encoding for tensor in self.contents.tensors.values()}


def prove_file(path: Path, plan: Plan, gate: Gate, scratch: Path, *, is_ours: bool) -> Verification:
    """Verifies a GGUF file. If its type allows only a partial proof, the level is `load` and the checks say why."""
    try:
        contents = read_gguf(path)
    except InputError as error:
        raise CheckFailed(str(error)) from None
    if contents.setting(gguf.Keys.Split.LLM_KV_SPLIT_COUNT) not in (None, 0, 1):
        raise InputError(f"{path} is one part of several. Join them with `llama-gguf-split --merge`, and pass that.")
    if not contents.tensors or not contents.setting(gguf.Keys.Tokenizer.LIST):
        raise InputError(f"{path} lacks weights or a tokenizer, as an adapter does. Pass a model's file.")
    case = Case(path, contents, plan, gate, scratch, derived.side_files(plan, scratch))
    of_plan = derived.prove_plan(gate, plan, case.side_files)
    if gate.level != "forward":
        return prove(gate, Candidate(path.parent, {}), [LlamaCpp(path, path)]).verification
    if exact := _planned_tensors(case):
        return derived.joined(of_plan, _prove_by_tensors(case, exact, is_ours=is_ours))
    if is_ours:
        raise CheckFailed(f"Verification failed. The tensors of {path.name} are not the source's, by name or shape.")
    return derived.joined(of_plan, _prove_by_logits(case))


def _planned_tensors(case: Case) -> dict[str, LazyTensor]:
    """Returns the planned float32 tensor for each of the file's, or nothing if hubtool does not know the layout."""
    try:
        planned = tensors_in_gguf(case.plan.tensors, case.plan.files)
    except Unsupported:
        return {}
    planned.setdefault(HEAD, planned[EMBEDDING])  # some tools store a tied head again
    stored = case.contents.tensors
    if all(name in planned and planned[name].shape == tensor.shape for name, tensor in stored.items()):
        return {name: encoded(planned[name], Encoding.F32, name).content for name in stored}
    return {}


def _prove_by_tensors(case: Case, exact: Tensors, *, is_ours: bool) -> Verification:
    stored, before = case.contents.tensors, tensors_in_gguf(case.plan.before_merge, case.plan.files)
    with _float32_copy(case, exact) as float32_copy:
        if float32_copy != case.path:
            exact = {name: tensor.content for name, tensor in read_gguf(float32_copy).tensors.items()}
        try:
            differing = weights.differing_tensors(case.contents, exact, float32_copy, case.scratch)
        except InputError:  # llama-quantize is missing, or this type needs an importance matrix
            if is_ours:
                raise
            differing = list(stored)
        if differing and is_ours and case.plan.reproducible:
            raise CheckFailed(
                f"Verification failed. These are not the float32 tensors, rounded or quantized: {first_few(differing)}."
                + (" llama-quantize may have changed since." if weights.needs_quantizer(case.contents) else "")
            )
        # Another tool's arithmetic differs in the last bits. The gate allows floats that much.
        floats = {name: stored[name].content for name in differing if stored[name].encoding in FLOATS}
        quantized = {name: stored[name] for name in differing if name not in floats}
        proof = _run_in_llama_cpp(case, float32_copy, floats, {name: exact[name] for name in floats}, before)
        if quantized:
            weights.require_near(quantized, exact, before)
        predictions = drift.on_prose(float32_copy) if float32_copy != case.path else None
    result = replace(proof.verification, drift=drift.drift_of(case.path, predictions) if predictions else None)
    if quantized:
        return _partly_proven(
            result,
            proof,
            f"The header is proven in float32. {len(quantized)} of {len(stored)} tensors are only near the source's: "
            "they were quantized in a way that hubtool cannot repeat, and a small fault could hide in that.",
        )
    if differing:
        return result
    if float32_copy == case.path:
        return _with_check(result, "Each tensor of the file is the source's, to the byte.")
    verb = "rounded" if case.encodings <= FLOATS.keys() else "quantized"
    return _with_check(
        result, f"llama.cpp ran the float32 file, and each published tensor is its own, {verb}, to the byte."
    )


def _prove_by_logits(case: Case) -> Verification:
    bits = min(map(bits_per_weight, case.encodings))
    tolerance = next(error for least, error in _TOLERANCE_BY_BITS.items() if bits >= least)
    if case.encodings <= FLOATS.keys():  # widening loses nothing, and the source may have been 16-bit too
        widened = {name: decoded(each, name) for name, each in case.contents.tensors.items()}
        with _float32_copy(case, widened) as float32_copy:
            proof = _run_in_llama_cpp(case, float32_copy, {}, {}, {}, tolerance)
    else:
        proof = _run_in_llama_cpp(case, case.path, {}, {}, {}, tolerance)
    result = proof.verification
    if all(measure.error <= TOLERANCE for measure in result.measures):
        measures = [replace(measure, tolerance=TOLERANCE) for measure in result.measures]
        proven = replace(result, tolerance=TOLERANCE, measures=measures)
        return _with_check(proven, "hubtool does not know this layout, so the tensors were judged by the logits alone.")
    predictions = drift.from_logits(logits_by_prefix(case.gate.expected())[0])
    return _partly_proven(
        replace(result, drift=drift.drift_of(case.path, predictions)),
        proof,
        "The weights and the architecture's settings are not proven: hubtool does not know this layout, and "
        "llama.cpp's logits are not the source's to float32's precision. Rounding can cause that, or a small fault.",
    )


@contextmanager
def _float32_copy(case: Case, tensors: Tensors) -> Iterator[Path]:
    if case.encodings == {Encoding.F32}:
        yield case.path
        return
    path = case.scratch / "float32.gguf"
    in_float32 = {name: encoded(tensor, Encoding.F32, name) for name, tensor in tensors.items()}
    contents = Contents(as_file_type(case.contents.metadata, Encoding.F32), in_float32)
    require_disk(case.scratch, contents.nbytes, "The float32 file that llama.cpp runs for the check")
    try:
        with step("Writing a float32 file to check", contents.nbytes) as advance:
            write_gguf(path, contents, advance)
        yield path
    finally:
        path.unlink(missing_ok=True)


def _run_in_llama_cpp(
    case: Case, in_float32: Path, stored: Tensors, planned: Tensors, before: Tensors, tolerance: float = TOLERANCE
) -> Proof:
    expected, tokens = case.gate.expected(), case.contents.setting(gguf.Keys.Tokenizer.LIST)
    truth = NextTokens(
        source_title=case.gate.truth.title,
        logits=logits_at_sampled_positions(expected, len(tokens) if isinstance(tokens, list) else 0),
        stop_tokens=expected.run.facts[STOP_TOKENS],
        named_stops=[token for key in _STOP_KEYS if isinstance(token := case.contents.setting(key), int)],
        side_files=case.side_files,
        tolerance=tolerance,
    )
    gate = derived.runtime_gate(case.gate, truth, planned, {name: before[name] for name in before if name in planned})
    with step("Running the converted model in llama.cpp"):
        return prove(gate, Candidate(case.path.parent, stored), [LlamaCpp(case.path, in_float32)], allow_gaps=True)


def _with_check(result: Verification, check: str) -> Verification:
    return replace(result, checks=[*result.checks, check])


def _partly_proven(result: Verification, proof: Proof, limit: str) -> Verification:
    """Returns a record that claims only the facts, such as token ids, and says what is not proven."""
    return replace(result, level="load", checks=[*proof.fact_checks, limit])
