"""Verifies GGUF files, whoever wrote them, as far as their types allow.

llama.cpp runs a small float32 copy with the files' own settings, which verifies the header and the layout. Every
tensor of every file is then compared with the source's, converted as those of the copy were.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

import gguf

from hubtool.common.errors import CheckFailed, InputError, first_few
from hubtool.common.progress import step
from hubtool.common.resources import require_disk
from hubtool.common.workers import TORCH
from hubtool.formats import derived
from hubtool.formats.base import Exporter
from hubtool.formats.gguf import drift, weights
from hubtool.formats.gguf.architectures import Decoder
from hubtool.formats.gguf.file import ARCHITECTURE, FILE_TYPE, Contents, joined_parts, read_gguf, write_gguf
from hubtool.formats.gguf.mapping import EMBEDDING, HEAD, in_gguf, in_gguf_by_first_layers, text_tensors
from hubtool.formats.gguf.model import decoder_in, in_type
from hubtool.formats.gguf.refusal import Unsupported
from hubtool.formats.gguf.rope import rope_tensors
from hubtool.formats.gguf.runtime import LlamaCpp, NextTokens, Prompt, logits_at_sampled_positions
from hubtool.formats.gguf.small_copy import logits_of_small_copy, small_copy, with_tokenizer_of
from hubtool.formats.gguf.tensor_types import FLOATS, StoredTensor, TensorType, bits_per_weight
from hubtool.formats.gguf.vocabulary import STOP_KEYS, vocabulary_in
from hubtool.models.behaviour import STOP_TOKENS
from hubtool.models.settings import text_part
from hubtool.release.checks import Check
from hubtool.routes.base import ConvertedModel
from hubtool.tensors.lazy import Array, Shape, Tensors
from hubtool.verification.base import TOLERANCE, Artifact
from hubtool.verification.published import LEAST_CHANGE_KEPT
from hubtool.verification.recorded import Replay
from hubtool.verification.verifier import Verifier, verify_artifact

# llama.cpp looks GELU up in a table of 16-bit values. docs/gguf.md has the errors of right and wrong files.
_GELU_TOLERANCE = 2e-3
# By the bits of a file's coarsest tensor: an error in the logits that rounding does not explain. Under 8 bits, only the
# file's drift tells right from wrong.
_TOLERANCE_BY_BITS = {32: 5e-3, 16: 0.05, 8: 0.25, 0: 1.0}
# The keys under which configs state what a header's key does.
_CONFIG_KEYS = {"block_count": ("num_hidden_layers", "n_layer"), "embedding_length": ("hidden_size", "n_embd")}
_FLOATS_TO_QUANTIZE_FROM = (TensorType.F16, TensorType.BF16, TensorType.F32)
_HALVES = (TensorType.F16, TensorType.BF16)
_DIFFERS_BY_TYPE = (FILE_TYPE, gguf.Keys.General.QUANTIZATION_VERSION)


@dataclass(frozen=True)
class ModelFile:
    """The model in one type: one file, or the parts of a split one."""

    name: str
    contents: Contents
    path: Path | None
    """The first part, or None if it was sent and deleted."""
    predictions: drift.Predictions | None = None
    """Taken before it was deleted."""
    is_split: bool = False

    @property
    def tensor_types(self) -> set[TensorType]:
        return {tensor.tensor_type for tensor in self.contents.tensors.values()}

    @property
    def fewest_bits(self) -> float:
        return min(map(bits_per_weight, self.tensor_types))


@dataclass(frozen=True, kw_only=True)
class Case:
    files: Sequence[ModelFile]
    """The last is the one that users run by default."""
    exporter: Exporter
    verifier: Verifier
    is_ours: bool
    quantized_from: Path | None = None
    """The file of floats from which this build has just made, and checked, llama-quantize's types."""
    keeps_quantized: bool = False
    """Whether the release also keeps such types from an earlier build."""

    @property
    def model(self) -> ConvertedModel:
        return self.exporter.model

    @property
    def scratch(self) -> Path:
        return self.exporter.scratch

    @cached_property
    def side_files(self) -> Path:
        return self.exporter.side_files()

    @property
    def main(self) -> ModelFile:
        return self.files[-1]


def read_model_file(paths: Sequence[Path]) -> ModelFile:
    contents = joined_parts([read_part(path) for path in paths])
    if not contents.tensors or not contents.setting(gguf.Keys.Tokenizer.LIST):
        raise InputError(f"{paths[0]} lacks weights or a tokenizer, as an adapter does. Pass a model's file.")
    return ModelFile(paths[0].name, contents, paths[0], is_split=len(paths) > 1)


def read_part(path: Path) -> Contents:
    try:
        return read_gguf(path)
    except InputError as error:
        raise CheckFailed(str(error)) from None


def verify_files(case: Case) -> list[Check]:
    """Returns the checks. One is inconclusive if the file's type hides what it would have to show."""
    if case.verifier.level != "forward":
        runtimes = [LlamaCpp(file.path, file.path) for file in case.files if file.path]
        return verify_artifact(case.verifier, Artifact(case.scratch, {}), runtimes) if runtimes else []
    if exact := _planned_tensors(case):
        in_runtime = _verify_by_tensors(case, exact)
    elif case.is_ours:
        raise CheckFailed(
            f"Verification failed. The tensors of {case.main.name} have other names or shapes than the checkpoint's."
        )
    else:
        in_runtime = _verify_by_logits(case)
    return [*in_runtime, *_run_each_file(case)]


def _planned_tensors(case: Case) -> dict[str, StoredTensor]:
    """Returns the planned float32 tensor for each of the files', or nothing if hubtool does not know the layout."""
    try:
        decoder = decoder_in(case.model.files)
        planned = rope_tensors(decoder) | in_gguf_by_first_layers(text_tensors(case.model.tensors), decoder)
    except Unsupported:
        return {}
    if HEAD in case.main.contents.tensors:
        planned.setdefault(HEAD, planned[EMBEDDING])  # some tools store a tied head again
    shapes = [
        {name: _squeezed(tensor.shape) for name, tensor in each.items()}
        for each in (planned, *(file.contents.tensors for file in case.files))
    ]
    return planned if all(each == shapes[0] for each in shapes) else {}


def _squeezed(shape: Shape) -> Shape:
    """Returns the shape without leading ones, which llama-quantize drops."""
    return _squeezed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def _verify_by_tensors(case: Case, exact: Mapping[str, StoredTensor]) -> list[Check]:
    decoder, stored = decoder_in(case.model.files), case.main.contents.tensors
    _require_same_settings(case, decoder)
    changed = in_gguf(text_tensors(case.model.before_merge), decoder)
    before = {name: each.content for name, each in changed.items() if name in exact and each.shape == exact[name].shape}
    differing, _ = _differing_tensors(case, exact, _FLOATS_TO_QUANTIZE_FROM)
    if differing and before and not case.quantized_from:
        differing = _differing_if_rounded_to_nearest(case, exact, before, differing)
    if differing and case.is_ours and case.model.reproducible:
        raise CheckFailed(
            "Verification failed. These tensors differ from the checkpoint's, after the same rounding or "
            f"quantization: {first_few(differing)}."
            + (
                " llama-quantize may have changed since."
                if not case.quantized_from and weights.needs_quantizer(case.main.contents)
                else ""
            )
        )
    # Another tool's arithmetic differs in the last bits. Verification allows floats that much.
    floats = {name: stored[name].content for name in differing if stored[name].tensor_type in FLOATS}
    quantized = {name: stored[name] for name in differing if name not in floats}
    planned = {name: exact[name].content for name in differing}

    logits = TORCH.submit(logits_of_small_copy, text_tensors(case.model.tensors), decoder)
    with _written(case, "float32", small_copy(case.main.contents, exact, decoder)) as copy:
        wanted = next_tokens(case, logits.result())
        tolerance = _GELU_TOLERANCE if decoder.architecture.uses_gelu else TOLERANCE
        verifier = replace(
            case.verifier.on_other_samples("the same layers in transformers", wanted.expected, tolerance=tolerance),
            planned={name: planned[name] for name in floats},
            before_merge={name: before[name] for name in floats if name in before},
        )
        checks = _run_in_llama_cpp(case, verifier, copy, floats)
    checks = [_of_small_copy(check) if check.kind == "outputs" else check for check in checks]
    checks.append(Check(kind="scope", text="Every layer is converted in the same way as those of the small copy."))
    if quantized:
        weights.require_near(quantized, planned, before)
        doubt = (
            f"{len(quantized)} of {len(stored)} tensors are close to the source's, but were quantized in a way that "
            "hubtool cannot repeat, which could hide a small fault."
        )
        return [*checks, Check(kind="tensors", text=doubt, outcome="inconclusive")]
    if case.quantized_from or case.keeps_quantized:
        claims = [
            "Every tensor was converted again and has the same bytes, either in the published files or in "
            "llama-quantize's input.",
            "The error in each block of llama-quantize's output is within the limit for its type.",
        ]
    else:
        claims = [] if differing else ["Every published tensor was rounded or quantized again, and has the same bytes."]
    return [*checks, *(Check(kind="tensors", text=claim) for claim in claims)]


def _of_small_copy(check: Check) -> Check:
    text = "llama.cpp against transformers, on a small float32 copy with one layer of each kind: `logits`."
    return replace(check, text=text, subject="a small float32 copy")


def _differing_if_rounded_to_nearest(
    case: Case, exact: Mapping[str, StoredTensor], before: Tensors, differing: list[str]
) -> list[str]:
    """Compares again as other tools and earlier versions round a merge. Raises if that has lost the adapter."""
    floats = {name: each.content for name, each in exact.items()}
    to_nearest = {name: replace(each, content=derived.to_nearest(each.content)) for name, each in exact.items()}
    still_differing, halves = _differing_tensors(case, to_nearest, _HALVES)
    if still_differing:  # another tool's arithmetic differs in the last bits, so only the share that it kept tells
        in_halves = {name: each for name, each in case.main.contents.tensors.items() if each.tensor_type in _HALVES}
        halves = halves if weights.share_kept(in_halves, floats, before) < LEAST_CHANGE_KEPT else set()
    for tensor_type in sorted(halves):
        derived.require_nearest_keeps_adapter(case.verifier, case.model, FLOATS[tensor_type], case.side_files)
    return differing if still_differing else []


def _require_same_settings(case: Case, decoder: Decoder) -> None:
    """Raises if the files' headers differ, or if a setting that the small copy changes is wrong."""
    main = case.main.contents
    for file in case.files:
        keys = {*main.metadata, *file.contents.metadata}.difference(_DIFFERS_BY_TYPE)
        if others := sorted(key for key in keys if file.contents.setting(key) != main.setting(key)):
            raise CheckFailed(f"Verification failed. {file.name} differs from {case.main.name} in {first_few(others)}.")
    wanted = {"block_count": decoder.layers}
    if decoder.architecture.has_window:
        wanted["attention.sliding_window"] = decoder.config["sliding_window"]
    if case.is_ours:
        wanted["context_length"] = decoder.context_length
    for key, value in wanted.items():
        if (found := main.setting(f"{main.setting(ARCHITECTURE)}.{key}")) != value:
            raise CheckFailed(f"Verification failed. The {key} of {case.main.name} is {found}, not {value}.")


def _differing_tensors(
    case: Case, exact: Mapping[str, StoredTensor], quantized_from: Sequence[TensorType]
) -> tuple[list[str], set[TensorType]]:
    """Returns the tensors that differ, and the 16-bit types that the files are in or were quantized from."""
    direct = [file.contents for file in case.files if not weights.needs_quantizer(file.contents)]
    others = [file.contents for file in case.files if weights.needs_quantizer(file.contents)]
    if case.quantized_from:
        direct, others = [*direct, read_part(case.quantized_from)], []
    differing = [name for names in weights.differing_tensors(direct, exact) for name in names]
    if case.quantized_from:
        case.quantized_from.unlink()  # before the small copy is written
    types = {max(contents.tensors.values(), key=lambda each: each.content.size).tensor_type for contents in direct}
    for contents in others:
        names, tensor_type = _differing_from_quantizing(case, contents, exact, quantized_from)
        differing += names
        types |= set() if names else {tensor_type}
    return differing, types.intersection(_HALVES)


def _differing_from_quantizing(
    case: Case, contents: Contents, exact: Mapping[str, StoredTensor], tensor_types: Sequence[TensorType]
) -> tuple[list[str], TensorType]:
    """Quantizes again from each type of float until one gives the file's bytes. Returns the last that it tried."""
    differing = list(contents.tensors)
    for tensor_type in tensor_types:
        try:
            with _written(case, "to-quantize", in_type(Contents(contents.metadata, exact), tensor_type)) as floats:
                differing = weights.differing_from_quantizing(contents, floats, case.scratch)
        except InputError:  # llama-quantize is missing, or this type needs an importance matrix
            if case.is_ours:
                raise
            break
        if not differing:
            break
    return differing, tensor_type


def _run_each_file(case: Case) -> list[Check]:
    predictions = {file.name: drift.on_prose(file.path) if file.path else file.predictions for file in case.files}
    prompts = next(filter(None, predictions.values()), None)
    model = Replay(case.model.runtimes[0], Artifact(case.side_files, case.model.tensors))
    base = Replay(model.runtime, Artifact(case.side_files, case.model.tensors | case.model.before_merge))
    exact = drift.exact_predictions(model, base if case.model.before_merge else None, prompts) if prompts else None
    checks = []
    for file in case.files:
        found = predictions[file.name]
        if exact and found:
            checks.append(exact.check(file.name, found, file.fewest_bits, is_split=file.is_split))
        else:
            text = f"{file.name} was not run, as its parts were never on the disk together. `hubtool verify` runs it."
            checks.append(Check(kind="published", text=text, outcome="inconclusive", is_optional=True))
    return checks


def _verify_by_logits(case: Case) -> list[Check]:
    file = case.main
    assert file.path, "only hubtool's own files are sent and deleted"
    _require_same_dimensions(case)
    tolerance = next(error for least, error in _TOLERANCE_BY_BITS.items() if file.fewest_bits >= least)
    wanted = next_tokens(case, logits_at_sampled_positions(case.verifier.expected(), _vocab_size(case)))
    verifier = case.verifier.on_other_samples(case.verifier.reference.title, wanted.expected, tolerance=tolerance)
    if file.tensor_types != {TensorType.F32} and file.tensor_types <= FLOATS.keys():  # widening loses nothing
        with _written(case, "float32", in_type(file.contents, TensorType.F32)) as copy:
            checks = _run_in_llama_cpp(case, verifier, copy, {})
    else:
        checks = _run_in_llama_cpp(case, verifier, file.path, {})
    of_logits = [check for check in checks if check.kind == "outputs"]
    others = [check for check in checks if check.kind != "outputs"]
    if all(check.value is not None and check.value <= TOLERANCE for check in of_logits):
        note = Check(
            kind="scope",
            text="hubtool does not know this layout, so only the logits were compared, and not the tensors.",
        )
        return [*(replace(check, subject=file.name, limit=TOLERANCE) for check in of_logits), *others, note]
    doubt = (
        "hubtool does not know this architecture's tensors, and llama.cpp's logits are close to the source's but not "
        "equal in float32. Rounding can cause that, and so can a small fault."
    )
    return [*others, Check(kind="outputs", text=doubt, outcome="inconclusive")]


def _require_same_dimensions(case: Case) -> None:
    """Raises if the header has another number of layers or another width than the source's config."""
    contents, config = case.main.contents, text_part(derived.settings_in(case.model.files, "config.json"))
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
        with step(f"Writing {path.name}, a temporary copy for verification", contents.nbytes) as advance:
            write_gguf(path, contents, advance)
        yield path
    finally:
        path.unlink(missing_ok=True)


def _vocab_size(case: Case) -> int:
    return len(cast(list[str], case.main.contents.setting(gguf.Keys.Tokenizer.LIST)))


def next_tokens(case: Case, logits: Mapping[Prompt, Array]) -> NextTokens:
    contents, has_tokenizer = case.main.contents, bool(case.model.files.keys() & {"tokenizer.json", "tokenizer.model"})
    return NextTokens(
        logits=logits,
        stop_tokens=case.verifier.expected().run.facts[STOP_TOKENS],
        named_stops=[token for key in STOP_KEYS if isinstance(token := contents.setting(key), int)],
        side_files=case.side_files,
        vocab_size=_vocab_size(case),
        strips_as_phi3=has_tokenizer and vocabulary_in(case.model.files).strips_as_phi3,
    )


def _run_in_llama_cpp(case: Case, verifier: Verifier, in_float32: Path, stored: Tensors) -> list[Check]:
    with ExitStack() as stack:
        published = case.main.path or stack.enter_context(
            _written(case, "tokenizer", with_tokenizer_of(case.main.contents))
        )
        with step("Running the converted model in llama.cpp"):
            return verify_artifact(
                verifier, Artifact(case.scratch, stored), [LlamaCpp(published, in_float32)], allow_gaps=True
            )
