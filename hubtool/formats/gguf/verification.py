"""Verifies GGUF files, whoever wrote them, as far as their types allow.

llama.cpp runs a float32 copy with the files' own settings, which verifies the header and the layout. The copy is small
if hubtool knows the architecture. Every tensor of every file is compared with the source's, converted in the same way.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import gguf

from hubtool.common.errors import CheckFailed, InputError, first_few
from hubtool.common.workers import TORCH
from hubtool.formats import derived
from hubtool.formats.gguf import drift, weights
from hubtool.formats.gguf.architectures import Decoder
from hubtool.formats.gguf.case import Case, read_part
from hubtool.formats.gguf.embeddings import is_embedding_model
from hubtool.formats.gguf.file import ARCHITECTURE, FILE_TYPE, Contents
from hubtool.formats.gguf.float_model import ByConverter
from hubtool.formats.gguf.mapping import EMBEDDING, HEAD, in_gguf, in_gguf_by_first_layers, text_tensors
from hubtool.formats.gguf.model import decoder_in, in_type
from hubtool.formats.gguf.refusal import Unsupported
from hubtool.formats.gguf.rope import rope_tensors
from hubtool.formats.gguf.runtime import LlamaCpp
from hubtool.formats.gguf.small_copy import logits_of_small_copy, small_copy
from hubtool.formats.gguf.tensor_types import FLOATS, StoredTensor, TensorType
from hubtool.formats.gguf.whole_model import verify_by_outputs, verify_in_float32
from hubtool.release.checks import Check
from hubtool.tensors.lazy import Tensors
from hubtool.verification.base import TOLERANCE, Artifact
from hubtool.verification.published import LEAST_CHANGE_KEPT
from hubtool.verification.recorded import Replay
from hubtool.verification.verifier import verify_artifact

# llama.cpp looks GELU up in a table of 16-bit values. See docs/reference/tolerances.md.
_GELU_TOLERANCE = 2e-3
_FLOATS_TO_QUANTIZE_FROM = (TensorType.F16, TensorType.BF16, TensorType.F32)
_HALVES = (TensorType.F16, TensorType.BF16)
_DIFFERS_BY_TYPE = (FILE_TYPE, gguf.Keys.General.QUANTIZATION_VERSION, "quantize.")


def verify_files(case: Case) -> list[Check]:
    """Returns the checks. One is inconclusive if the file's type hides what it would have to show."""
    if case.verifier.level != "forward":
        runtimes = [LlamaCpp(file.path, file.path) for file in case.files if file.path]
        return verify_artifact(case.verifier, Artifact(case.scratch, {}), runtimes) if runtimes else []
    _require_same_headers(case)
    exact = _planned_tensors(case)
    if not exact and case.is_ours:
        raise CheckFailed(
            f"Verification failed. The tensors of {case.main.name} have other names or shapes than the checkpoint's."
        )
    if not exact:
        in_runtime = verify_by_outputs(case)
    elif isinstance(case.floats, ByConverter):
        in_runtime = _verify_against_converter(case, case.floats, exact)
    else:
        in_runtime = _verify_by_small_copy(case, exact)
    return [*in_runtime, *_run_each_file(case)]


def _planned_tensors(case: Case) -> dict[str, StoredTensor]:
    """Returns the float32 tensor for each of the files', or nothing if they have another layout."""
    try:
        if isinstance(case.floats, ByConverter):
            planned = dict(case.floats.contents.tensors)
        else:
            decoder = decoder_in(case.model.files)
            planned = rope_tensors(decoder) | in_gguf_by_first_layers(text_tensors(case.model.tensors), decoder)
            if HEAD in case.main.contents.tensors:
                planned.setdefault(HEAD, planned[EMBEDDING])  # some tools store a tied head again
    except Unsupported:
        return {}
    shapes = [
        {name: tensor.shape for name, tensor in each.items()}
        for each in (planned, *(file.contents.tensors for file in case.files))
    ]
    return planned if all(each == shapes[0] for each in shapes) else {}


def _verify_against_converter(case: Case, floats: ByConverter, exact: Mapping[str, StoredTensor]) -> list[Check]:
    differing, _ = _differing_tensors(case, exact, _FLOATS_TO_QUANTIZE_FROM)
    _refuse_if_ours(case, differing)
    return verify_by_outputs(case) if differing else [*verify_in_float32(case, floats), *_checks_of_bytes(case)]


def _refuse_if_ours(case: Case, differing: list[str]) -> None:
    if differing and case.is_ours and case.model.reproducible:
        is_by_another_program = weights.needs_quantizer(case.main.contents) or isinstance(case.floats, ByConverter)
        raise CheckFailed(
            "Verification failed. These tensors differ from the checkpoint's, after the same rounding or "
            f"quantization: {first_few(differing)}."
            + (" llama.cpp may have changed since." if is_by_another_program and not case.quantized_from else "")
        )


def _checks_of_bytes(case: Case) -> list[Check]:
    if case.quantized_from or case.keeps_quantized:
        claims = [
            "Every tensor was converted again and has the same bytes, either in the published files or in "
            "llama-quantize's input.",
            "The error in each block of llama-quantize's output is within the limit for its type.",
        ]
    else:
        claims = ["Every published tensor was rounded or quantized again, and has the same bytes."]
    return [Check(kind="tensors", text=claim) for claim in claims]


def _verify_by_small_copy(case: Case, exact: Mapping[str, StoredTensor]) -> list[Check]:
    decoder, stored = decoder_in(case.model.files), case.main.contents.tensors
    _require_same_settings(case, decoder)
    changed = in_gguf(text_tensors(case.model.before_merge), decoder)
    before = {name: each.content for name, each in changed.items() if name in exact and each.shape == exact[name].shape}
    differing, _ = _differing_tensors(case, exact, _FLOATS_TO_QUANTIZE_FROM)
    if differing and before and not case.quantized_from:
        differing = _differing_if_rounded_to_nearest(case, exact, before, differing)
    _refuse_if_ours(case, differing)
    # Another tool's arithmetic differs in the last bits. Verification allows floats that much.
    floats = {name: stored[name].content for name in differing if stored[name].tensor_type in FLOATS}
    quantized = {name: stored[name] for name in differing if name not in floats}
    planned = {name: exact[name].content for name in differing}

    logits = TORCH.submit(logits_of_small_copy, text_tensors(case.model.tensors), decoder)
    with case.written("float32", small_copy(case.main.contents, exact, decoder)) as copy:
        wanted = case.next_tokens(logits.result())
        tolerance = _GELU_TOLERANCE if decoder.architecture.uses_gelu else TOLERANCE
        verifier = replace(
            case.verifier.on_other_samples("the same layers in transformers", wanted.expected, tolerance=tolerance),
            planned={name: planned[name] for name in floats},
            before_merge={name: before[name] for name in floats if name in before},
        )
        checks = case.run_in_llama_cpp(verifier, copy, floats)
    checks = [_of_small_copy(check) if check.kind == "outputs" else check for check in checks]
    checks.append(Check(kind="scope", text="Every layer is converted in the same way as those of the small copy."))
    if quantized:
        weights.require_near(quantized, planned, before)
        doubt = (
            f"{len(quantized)} of {len(stored)} tensors are close to the source's, but were quantized in a way that "
            "hubtool cannot repeat, which could hide a small fault."
        )
        return [*checks, Check(kind="tensors", text=doubt, outcome="inconclusive")]
    return checks if differing and not case.quantized_from else [*checks, *_checks_of_bytes(case)]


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


def _require_same_headers(case: Case) -> None:
    main = case.main.contents
    for file in case.files:
        keys = [key for key in {*main.metadata, *file.contents.metadata} if not key.startswith(_DIFFERS_BY_TYPE)]
        if others := sorted(key for key in keys if file.contents.setting(key) != main.setting(key)):
            raise CheckFailed(f"Verification failed. {file.name} differs from {case.main.name} in {first_few(others)}.")


def _require_same_settings(case: Case, decoder: Decoder) -> None:
    """Raises if a setting that the small copy changes is wrong."""
    main = case.main.contents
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
    fixed = case.floats.contents.fixed if isinstance(case.floats, ByConverter) else None
    imatrix = case.imatrix if contents.setting("quantize.imatrix.file") else None
    for tensor_type in tensor_types:
        try:
            with case.written("to-quantize", in_type(Contents(contents.metadata, exact, fixed), tensor_type)) as floats:
                differing = weights.differing_from_quantizing(contents, floats, imatrix)
        except InputError:  # llama-quantize is missing, or this type needs an importance matrix
            if case.is_ours:
                raise
            break
        if not differing:
            break
    return differing, tensor_type


def _run_each_file(case: Case) -> list[Check]:
    if is_embedding_model(case.model):
        return [case.vectors.check(file.path, file.name, file.fewest_bits)[0] for file in case.files if file.path]
    predictions = {file.name: drift.on_prose(file.path) if file.path else file.predictions for file in case.files}
    prompts = next(filter(None, predictions.values()), None)
    model = case.replay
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
