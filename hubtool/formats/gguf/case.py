"""The GGUF files that are being verified, and the steps that every way of verifying them shares."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

import gguf

from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.progress import step
from hubtool.common.resources import require_disk
from hubtool.formats.base import Exporter
from hubtool.formats.gguf import drift
from hubtool.formats.gguf.embeddings import ExpectedVectors
from hubtool.formats.gguf.file import Contents, joined_parts, read_gguf, write_gguf
from hubtool.formats.gguf.float_model import FloatModel
from hubtool.formats.gguf.runtime import LlamaCpp, NextTokens, Prompt
from hubtool.formats.gguf.small_copy import with_tokenizer_of
from hubtool.formats.gguf.tensor_types import TensorType, bits_per_weight
from hubtool.formats.gguf.vocabulary import STOP_KEYS, vocabulary_in
from hubtool.models.behaviour import STOP_TOKENS
from hubtool.release.checks import Check
from hubtool.routes.base import ConvertedModel
from hubtool.tensors.lazy import Array, Tensors
from hubtool.verification.base import Artifact
from hubtool.verification.recorded import Replay
from hubtool.verification.verifier import Verifier, verify_artifact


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
    floats: FloatModel | None
    """None if the model cannot be converted here, so that another tool's file has no tensors to be compared with."""
    exporter: Exporter
    verifier: Verifier
    is_ours: bool
    imatrix: Path | None = None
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

    @property
    def vocab_size(self) -> int:
        return len(cast(list[str], self.main.contents.setting(gguf.Keys.Tokenizer.LIST)))

    @property
    def replay(self) -> Replay:
        return Replay(self.model.runtimes[0], Artifact(self.side_files, self.model.tensors))

    @cached_property
    def vectors(self) -> ExpectedVectors:
        return ExpectedVectors(self.model, self.side_files, self.verifier.expected().samples)

    @contextmanager
    def written(self, name: str, contents: Contents) -> Iterator[Path]:
        path = self.scratch / f"{name}.gguf"
        require_disk(self.scratch, contents.nbytes, "The copy that llama.cpp needs for the check")
        try:
            with step(f"Writing {path.name}, a temporary copy for verification", contents.nbytes) as advance:
                write_gguf(path, contents, advance)
            yield path
        finally:
            path.unlink(missing_ok=True)

    def next_tokens(self, logits: Mapping[Prompt, Array]) -> NextTokens:
        files, facts = self.model.files, self.verifier.expected().run.facts
        if STOP_TOKENS not in facts:
            raise InputError(
                "hubtool verifies a GGUF file by its next-token predictions or its embeddings, and the source gives "
                "neither. Check that it is the right source."
            )
        has_tokenizer = bool(files.keys() & {"tokenizer.json", "tokenizer.model"})
        return NextTokens(
            logits=logits,
            stop_tokens=facts[STOP_TOKENS],
            named_stops=[token for key in STOP_KEYS if isinstance(token := self.main.contents.setting(key), int)],
            side_files=self.side_files,
            vocab_size=self.vocab_size,
            strips_as_phi3=has_tokenizer and vocabulary_in(files).strips_as_phi3,
        )

    def run_in_llama_cpp(self, verifier: Verifier, in_float32: Path, stored: Tensors) -> list[Check]:
        """Compares the logits of one file, and the main file's token ids, chat template and stop tokens."""
        with ExitStack() as stack:
            published = self.main.path or stack.enter_context(
                self.written("tokenizer", with_tokenizer_of(self.main.contents))
            )
            with step("Running the converted model in llama.cpp"):
                runtime = LlamaCpp(published, in_float32)
                return verify_artifact(verifier, Artifact(self.scratch, stored), [runtime], allow_gaps=True)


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
