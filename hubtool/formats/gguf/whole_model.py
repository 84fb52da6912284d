"""Runs a whole model in llama.cpp, for an architecture of which hubtool cannot make a small copy."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from hubtool.common.errors import CheckFailed
from hubtool.common.files import json_bytes, write_files
from hubtool.formats import derived
from hubtool.formats.gguf.case import Case
from hubtool.formats.gguf.converter_inputs import config_in_llama_cpp
from hubtool.formats.gguf.embeddings import is_embedding_model
from hubtool.formats.gguf.file import ARCHITECTURE, Contents, read_gguf
from hubtool.formats.gguf.float_model import ByConverter, FloatModel
from hubtool.formats.gguf.model import in_type
from hubtool.formats.gguf.tensor_types import FLOATS, TensorType
from hubtool.models.settings import text_part
from hubtool.release.checks import Check
from hubtool.verification.base import TOLERANCE, Artifact

# llama.cpp computes some layers, such as GELU, in 16 bits. See docs/reference/tolerances.md.
_FLOAT32_TOLERANCE = 5e-3
# By the bits of a file's coarsest tensor: an error in the logits that rounding does not explain. Under 8 bits, only the
# file's drift tells right from wrong.
_TOLERANCE_BY_BITS = {32: 5e-3, 16: 0.05, 8: 0.25, 0: 1.0}
# The keys under which configs state what a header's key does.
_CONFIG_KEYS = {
    "block_count": ("num_hidden_layers", "n_layer"),
    "embedding_length": ("hidden_size", "n_embd"),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
}
_LENGTH = 160  # past gpt-oss's sliding window
_AGAINST = "the converted model in transformers"


def verify_in_float32(case: Case, floats: FloatModel) -> list[Check]:
    """Runs the tensors that the files were found to be made from, with the files' own header."""
    _require_same_dimensions(case)
    with float32_file(case, floats) as path:
        checks = _run(case, path, 32, _FLOAT32_TOLERANCE)
    text = "llama.cpp against the converted model, on a whole float32 copy."
    return [replace(c, text=text, subject="a float32 copy") if c.kind == "outputs" else c for c in checks]


@contextmanager
def float32_file(case: Case, floats: FloatModel) -> Iterator[Path]:
    """Yields the model in float32. The converter's own file serves if its settings are the published ones."""
    header = case.main.contents
    if isinstance(floats, ByConverter) and _of_the_model(read_gguf(floats.path)) == _of_the_model(header):
        yield floats.path
    else:
        with case.written(
            "float32", in_type(replace(floats.contents, metadata=header.metadata), TensorType.F32)
        ) as path:
            yield path


def _of_the_model(contents: Contents) -> dict[str, object]:
    prefix = f"{contents.setting(ARCHITECTURE)}."
    return {
        key: contents.setting(key) for key in contents.metadata if key.startswith((prefix, "tokenizer.ggml.tokens"))
    }


def verify_by_outputs(case: Case) -> list[Check]:
    """Judges another tool's file by what it computes. That is conclusive only if it matches to float32's digits."""
    file = case.main
    assert file.path, "only hubtool's own files are sent and deleted"
    _require_same_dimensions(case)
    tolerance = next(error for least, error in _TOLERANCE_BY_BITS.items() if file.fewest_bits >= least)
    can_widen = file.tensor_types != {TensorType.F32} and file.tensor_types <= FLOATS.keys()
    with (
        case.written("float32", in_type(file.contents, TensorType.F32)) if can_widen else nullcontext(file.path) as path
    ):
        checks = _run(case, path, file.fewest_bits, tolerance)
    of_outputs = [check for check in checks if check.kind == "outputs"]
    others = [check for check in checks if check.kind != "outputs"]
    # A cosine distance goes with the square of an error.
    exact = TOLERANCE**2 if is_embedding_model(case.model) else TOLERANCE
    if all(check.value is not None and check.value <= exact for check in of_outputs):
        note = Check(kind="scope", text="Only the outputs were compared, and not the tensors.")
        return [*(replace(check, subject=file.name, limit=exact) for check in of_outputs), *others, note]
    doubt = (
        "Converting the source here does not give the file's tensors, and its outputs in llama.cpp are close to the "
        "source's but not equal in float32. Rounding can cause that, and so can a small fault."
    )
    return [*others, Check(kind="outputs", text=doubt, outcome="inconclusive")]


def _run(case: Case, path: Path, bits_per_weight: float, tolerance: float) -> list[Check]:
    if is_embedding_model(case.model):
        of_vectors, *others = case.vectors.check(
            path, case.main.name if path == case.main.path else "a float32 copy", bits_per_weight
        )
        return [replace(of_vectors, kind="outputs"), *others]
    wanted = case.next_tokens({})  # which refuses a source that predicts no tokens
    header = case.main.contents
    length = min(_LENGTH, cast(int, header.setting(f"{header.setting(ARCHITECTURE)}.context_length") or _LENGTH) - 2)
    ids = np.random.default_rng(0).choice(_ordinary_tokens(case), length)
    folder, config = case.scratch / "as-in-llama-cpp", derived.settings_in(case.model.files, "config.json")
    write_files(folder, {**case.model.files, "config.json": json_bytes(config_in_llama_cpp(config))})
    model = replace(case.replay, artifact=Artifact(folder, case.model.tensors))
    logits = model.outputs({"input_ids": ids[None]}, "Running the converted model on seeded tokens")["logits"][0]
    # Converters may drop the vocabulary's padding.
    at_ends = {tuple(ids[:end].tolist()): logits[end - 1, : case.vocab_size] for end in (1, 7, length // 2, length)}
    verifier = case.verifier.on_other_samples(_AGAINST, replace(wanted, logits=at_ends).expected, tolerance=tolerance)
    return case.run_in_llama_cpp(verifier, path, {})


def _ordinary_tokens(case: Case) -> list[int]:
    """Special tokens, such as a picture's, can ask for other inputs."""
    types = cast(list[int], case.main.contents.setting("tokenizer.ggml.token_type") or [1] * case.vocab_size)
    in_source = text_part(derived.settings_in(case.model.files, "config.json")).get("vocab_size")
    return [token for token, token_type in enumerate(types[:in_source]) if token_type == 1]


def _require_same_dimensions(case: Case) -> None:
    """Raises if the header has another number of layers, width or epsilon than the source's config."""
    contents, config = case.main.contents, text_part(derived.settings_in(case.model.files, "config.json"))
    prefix = contents.setting(ARCHITECTURE)
    for key, config_keys in _CONFIG_KEYS.items():
        found = contents.setting(f"{prefix}.{key}")
        wanted = next((config[name] for name in config_keys if name in config), None)
        if isinstance(found, int) and key == "block_count":  # layers that predict further tokens are stored as blocks
            found -= cast(int, contents.setting(f"{prefix}.nextn_predict_layers") or 0)
        if isinstance(found, int | float) and wanted is not None and np.float32(found) != np.float32(wanted):
            raise CheckFailed(
                f"Verification failed. The {key} of {case.main.name} is {found:g}, and the source's is {wanted:g}, so "
                "it is another model. Check --source."
            )
