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
from hubtool.gate.prove import Gate, prove
from hubtool.gate.published import LEAST_CHANGE_KEPT
from hubtool.gate.recorded import Replay
from hubtool.loaders.llama_cpp import LlamaCpp, NextTokens, Prompt, logits_at_sampled_positions
from hubtool.models.behaviour import STOP_TOKENS
from hubtool.models.settings import text_part
from hubtool.release.verification import Check
from hubtool.routes.base import Plan
from hubtool.runtime.errors import CheckFailed, InputError, first_few
from hubtool.runtime.progress import step
from hubtool.runtime.resources import require_disk
from hubtool.runtime.workers import TORCH
from hubtool.tensors.lazy import Array, Shape, Tensors

# llama.cpp looks GELU up in a table of 16-bit values. docs/gguf.md has the errors of right and wrong files.
_GELU_TOLERANCE = 2e-3
# By the bits of a file's coarsest tensor: an error in the logits that rounding does not explain. Under 8 bits, only the
# file's drift tells right from wrong.
_TOLERANCE_BY_BITS = {32: 5e-3, 16: 0.05, 8: 0.25, 0: 1.0}
# The keys under which configs state what a header's key does.
_CONFIG_KEYS = {"block_count": ("num_hidden_layers", "n_layer"), "embedding_length": ("hidden_size", "n_embd")}
_FLOATS_TO_QUANTIZE_FROM = (Encoding.F16, Encoding.BF16, Encoding.F32)
_HALVES = (Encoding.F16, Encoding.BF16)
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
    is_split: bool = False

    @property
    def encodings(self) -> set[Encoding]:
        return {tensor.encoding for tensor in self.contents.tensors.values()}

    @property
    def fewest_bits(self) -> float:
        return min(map(bits_per_weight, self.encodings))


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
    return Size(paths[0].name, contents, paths[0], is_split=len(paths) > 1)


def read_part(path: Path) -> Contents:
    try:
        return read_gguf(path)
    except InputError as error:
        raise CheckFailed(str(error)) from None


def prove_files(case: Case) -> list[Check]:
    """Returns the checks. One is inconclusive if the file's type hides what it would have to show."""
    of_plan = derived.prove_plan(case.gate, case.plan, case.side_files)
    if case.gate.level != "forward":
        loaders = [LlamaCpp(size.path, size.path) for size in case.sizes if size.path]
        return prove(case.gate, Candidate(case.scratch, {}), loaders) if loaders else []
    if exact := _planned_tensors(case):
        in_runtime = _prove_by_tensors(case, exact)
    elif case.is_ours:
        raise CheckFailed(
            f"Verification failed. The tensors of {case.main.name} are not the source's, by name or shape."
        )
    else:
        in_runtime = _prove_by_logits(case)
    return [*of_plan, *in_runtime, *_run_each_file(case)]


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


def _prove_by_tensors(case: Case, exact: Mapping[str, Stored]) -> list[Check]:
    decoder, stored = decoder_in(case.plan.files), case.main.contents.tensors
    _require_same_settings(case, decoder)
    changed = in_gguf(text_tensors(case.plan.before_merge), decoder)
    before = {name: each.content for name, each in changed.items() if name in exact and each.shape == exact[name].shape}
    differing, _ = _differing_tensors(case, exact, _FLOATS_TO_QUANTIZE_FROM)
    if differing and before and not case.quantized_from:
        differing = _differing_if_rounded_to_nearest(case, exact, before, differing)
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

    logits = TORCH.submit(logits_of_small_copy, text_tensors(case.plan.tensors), decoder)
    with _written(case, "float32", small_copy(case.main.contents, exact, decoder)) as copy:
        truth = next_tokens(case, logits.result(), _GELU_TOLERANCE if decoder.architecture.uses_gelu else TOLERANCE)
        checks = _run_in_llama_cpp(case, truth, copy, floats, {name: planned[name] for name in floats}, before)
    checks = [_of_small_copy(check) if check.kind == "outputs" else check for check in checks]
    checks.append(Check(kind="scope", text="Every layer is converted in the same way as those of the small copy."))
    if quantized:
        weights.require_near(quantized, planned, before)
        doubt = (
            f"{len(quantized)} of {len(stored)} tensors are close to the source's, but were quantized in a way that "
            "hubtool cannot repeat, which could hide a small fault."
        )
        return [*checks, Check(kind="tensors", text=doubt, outcome="inconclusive")]
    if case.quantized_from:
        claims = [
            "Each tensor is the source's to the byte, in the published files or in llama-quantize's input.",
            "Each block of llama-quantize's output is as near its input as its type allows.",
        ]
    else:
        claims = [] if differing else ["Each published tensor is the source's, rounded or quantized, to the byte."]
    return [*checks, *(Check(kind="tensors", text=claim) for claim in claims)]


def _of_small_copy(check: Check) -> Check:
    text = "llama.cpp against transformers, on a small float32 copy with one layer of each kind: `logits`."
    return replace(check, text=text, subject="a small float32 copy", against="the same layers in transformers")


def _differing_if_rounded_to_nearest(
    case: Case, exact: Mapping[str, Stored], before: Tensors, differing: list[str]
) -> list[str]:
    """Compares again as other tools and earlier versions round a merge. Raises if that has lost the adapter."""
    floats = {name: each.content for name, each in exact.items()}
    to_nearest = {name: replace(each, content=derived.to_nearest(each.content)) for name, each in exact.items()}
    still_differing, halves = _differing_tensors(case, to_nearest, _HALVES)
    if still_differing:  # another tool's arithmetic differs in the last bits, so only the share that it kept tells
        in_halves = {name: each for name, each in case.main.contents.tensors.items() if each.encoding in _HALVES}
        halves = halves if weights.share_kept(in_halves, floats, before) < LEAST_CHANGE_KEPT else set()
    for encoding in sorted(halves):
        derived.require_nearest_keeps_adapter(case.gate, case.plan, FLOATS[encoding], case.side_files)
    return differing if still_differing else []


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


def _differing_tensors(
    case: Case, exact: Mapping[str, Stored], quantized_from: Sequence[Encoding]
) -> tuple[list[str], set[Encoding]]:
    """Returns the tensors that differ, and the 16-bit types that the files are in or were quantized from."""
    direct = [size.contents for size in case.sizes if not weights.needs_quantizer(size.contents)]
    others = [size.contents for size in case.sizes if weights.needs_quantizer(size.contents)]
    if case.quantized_from:
        direct, others = [*direct, read_part(case.quantized_from)], []
    differing = [name for names in weights.differing_tensors(direct, exact) for name in names]
    if case.quantized_from:
        case.quantized_from.unlink()  # before the small copy is written
    types = {max(contents.tensors.values(), key=lambda each: each.content.size).encoding for contents in direct}
    for contents in others:
        names, encoding = _differing_from_quantizing(case, contents, exact, quantized_from)
        differing += names
        types |= set() if names else {encoding}
    return differing, types.intersection(_HALVES)


def _differing_from_quantizing(
    case: Case, contents: Contents, exact: Mapping[str, Stored], encodings: Sequence[Encoding]
) -> tuple[list[str], Encoding]:
    """Quantizes again from each type of float until one gives the file's bytes. Returns the last that it tried."""
    differing = list(contents.tensors)
    for encoding in encodings:
        try:
            with _written(case, "to-quantize", in_encoding(Contents(contents.metadata, exact), encoding)) as floats:
                differing = weights.differing_from_quantizing(contents, floats, case.scratch)
        except InputError:  # llama-quantize is missing, or this type needs an importance matrix
            if case.is_ours:
                raise
            break
        if not differing:
            break
    return differing, encoding


def _run_each_file(case: Case) -> list[Check]:
    predictions = {size.name: drift.on_prose(size.path) if size.path else size.predictions for size in case.sizes}
    prompts = next(filter(None, predictions.values()), None)
    model = Replay(case.plan.loaders[0], Candidate(case.side_files, case.plan.tensors))
    base = Replay(model.loader, Candidate(case.side_files, case.plan.tensors | case.plan.before_merge))
    exact = drift.exact_predictions(model, base if case.plan.before_merge else None, prompts) if prompts else None
    checks = []
    for size in case.sizes:
        found = predictions[size.name]
        if exact and found:
            checks.append(exact.check(size.name, found, size.fewest_bits, is_split=size.is_split))
        else:
            text = f"{size.name} was not run, as its parts were never on the disk together. `hubtool verify` runs it."
            checks.append(Check(kind="published", text=text, outcome="inconclusive", is_optional=True))
    return checks


def _prove_by_logits(case: Case) -> list[Check]:
    size = case.main
    assert size.path, "only hubtool's own files are sent and deleted"
    _require_same_sizes(case)
    tolerance = next(error for least, error in _TOLERANCE_BY_BITS.items() if size.fewest_bits >= least)
    truth = next_tokens(case, logits_at_sampled_positions(case.gate.expected(), _vocab_size(case)), tolerance)
    if size.encodings != {Encoding.F32} and size.encodings <= FLOATS.keys():  # widening loses nothing
        with _written(case, "float32", in_encoding(size.contents, Encoding.F32)) as copy:
            checks = _run_in_llama_cpp(case, truth, copy, {}, {}, {})
    else:
        checks = _run_in_llama_cpp(case, truth, size.path, {}, {}, {})
    of_logits = [check for check in checks if check.kind == "outputs"]
    others = [check for check in checks if check.kind != "outputs"]
    if all(check.value is not None and check.value <= TOLERANCE for check in of_logits):
        note = Check(
            kind="scope", text="hubtool does not know this layout, so the tensors were judged by the logits alone."
        )
        return [*(replace(check, subject=size.name, limit=TOLERANCE) for check in of_logits), *others, note]
    doubt = (
        "hubtool does not know this architecture's tensors, and llama.cpp's logits are close to the source's but not "
        "equal in float32. Rounding can cause that, and so can a small fault."
    )
    return [*others, Check(kind="outputs", text=doubt, outcome="inconclusive")]


def _require_same_sizes(case: Case) -> None:
    """Raises if the header has another number of layers or another width than the source's config."""
    contents, config = case.main.contents, text_part(derived.settings_in(case.plan.files, "config.json"))
    prefix = contents.setting(ARCHITECTURE)
    for key, config_keys in _CONFIG_KEYS.items():
        found = contents.setting(f"{prefix}.{key}")
        wanted = next((config[name] for name in config_keys if name in config), None)
        if isinstance(found, int) and key == "block_count":  # layers that predict further tokens are stored as blocks
            found -= cast(int, contents.setting(f"{prefix}.nextn_predict_layers") or 0)
        if None not in (found, wanted) and found != wanted:
            raise CheckFailed(
                f"Verification failed. The {key} of {case.main.name} is {found}, and the source's is {wanted}, so it "
                "is another model. Check --source."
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
) -> list[Check]:
    gate = derived.runtime_gate(case.gate, truth, planned, {name: before[name] for name in before if name in planned})
    with ExitStack() as stack:
        published = case.main.path or stack.enter_context(
            _written(case, "tokenizer", with_tokenizer_of(case.main.contents))
        )
        with step("Running the converted model in llama.cpp"):
            return prove(gate, Candidate(case.scratch, stored), [LlamaCpp(published, in_float32)], allow_gaps=True)
