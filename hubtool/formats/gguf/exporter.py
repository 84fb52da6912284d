"""A release of GGUF files. The modules that need the `gguf` extra are imported once it is known to be there."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from hubtool.cards.facts import CardFacts
from hubtool.common.progress import log
from hubtool.common.text import as_flag, format_size
from hubtool.formats.base import ExportPlan, MultiTypeExporter
from hubtool.formats.files import StoredFiles
from hubtool.formats.gguf.llama_programs import LIBRARY, QUANTIZER, SERVER, require_program, version_of_server
from hubtool.formats.gguf.ollama import version_of_ollama
from hubtool.formats.gguf.quant_types import (
    ALIASES,
    BITS_BY_TYPE,
    FLOAT_TYPES,
    WRITTEN_IN_PYTHON,
    files_by_type,
    stated_types,
)
from hubtool.recipes.schema import Recipe
from hubtool.release.checks import Check, Level
from hubtool.release.manifest import LoaderRecord
from hubtool.routes.base import VERIFY_NONE_ADVICE
from hubtool.tensors.lazy import main_dtype
from hubtool.verification.verifier import Verifier

if TYPE_CHECKING:
    from hubtool.formats.gguf.release import GgufRelease


class GgufExporter(MultiTypeExporter):
    quant_types = tuple(name.lower() for name in (*BITS_BY_TYPE, *ALIASES))

    @staticmethod
    def require_programs(recipe: Recipe, level: Level) -> None:
        others = [name for name in stated_types(recipe) if name not in WRITTEN_IN_PYTHON]
        if others:
            require_program(QUANTIZER, f"--quantize {others[-1].lower()}", "Or use --quantize q8_0.")
        if level != "none":
            require_program(SERVER, "Verifying a GGUF file", VERIFY_NONE_ADVICE)
            version_of_server()

    @staticmethod
    def version_of(program: str) -> str:
        if program != LIBRARY:
            return version_of_ollama()
        for name in (SERVER, QUANTIZER):
            require_program(name, "GGUF")
        return version_of_server()

    @staticmethod
    def files_by_type(names: Iterable[str]) -> dict[str, list[str]]:
        return files_by_type(names)

    def types(self) -> list[str]:
        return stated_types(self.recipe) or [FLOAT_TYPES.get(main_dtype(self.model.stored(self.dtype)).name, "F32")]

    @staticmethod
    def commands(names: Collection[str], repo: str | None, folder: Path) -> list[str]:
        if not (by_type := files_by_type(names)):
            return []
        quant_type, (file, *_) = list(by_type.items())[-1]
        if repo:
            return [
                *([f"ollama run hf.co/{repo}:{quant_type}"] if "template" in names else []),
                f"llama-cli -hf {repo}:{quant_type}",
            ]
        name = re.sub(r"[^a-z0-9_.-]+", "-", folder.resolve().name.lower()).strip("_.-") or "model"
        create = f"ollama create {name} -f {shlex.quote((folder / 'Modelfile').as_posix())} && ollama run {name}"
        return [*([create] if "Modelfile" in names else []), f"llama-cli -m {shlex.quote((folder / file).as_posix())}"]

    def plan(self) -> ExportPlan:
        from hubtool.formats.gguf.model import decoder_in

        if decoder_in(self.model.files).has_vision:
            log.warning("The GGUF file holds only the text model. Its vision tower is left out, and the card says so.")
        return ExportPlan(
            files=[*self._release.files(), *self.license_files()],
            loader=LoaderRecord(library=LIBRARY, name=self.types()[-1]),
            scratch_size=self._release.scratch_size(),
            advise_smaller_files=_advise_splitting,
        )

    def verify(self, verifier: Verifier, stored: StoredFiles) -> list[Check]:
        from hubtool.formats.gguf.verification import Case, read_model_file, verify_files

        if stored.file:
            file = read_model_file(_with_other_parts(stored.folder / stored.file))
            return verify_files(Case(files=[file], exporter=self, verifier=verifier, is_ours=False))
        return self._release.verify(self, verifier, stored)

    def card(self, sizes: Mapping[str, int]) -> CardFacts:
        from hubtool.formats.gguf.model import decoder_in, model_differences
        from hubtool.formats.gguf.vocabulary import tokenizer_differences

        release, types, facts = self._release, self.types(), super().card(sizes)
        differences = [*model_differences(decoder_in(self.model.files)), *tokenizer_differences(release.vocabulary)]
        rows = []
        for quant_type in sorted(types, key=BITS_BY_TYPE.__getitem__):
            names = release.names(quant_type)
            rows.append((quant_type, names[0], format_size(sum(sizes[name] for name in names))))
        values = {
            "file": release.names(types[-1])[0],
            "quant_type": types[-1],
            "files": rows,
            "quantized": not set(types) <= set(FLOAT_TYPES.values()),
            "chats": bool(release.floats.setting("tokenizer.chat_template")),
            "for_ollama": release.ollama is not None,
            "differences": differences + (release.ollama.differences if release.ollama else []),
        }
        metadata = facts.metadata | {"tags": [*facts.metadata.get("tags", []), "gguf", LIBRARY]}
        if metadata.get("pipeline_tag") == "image-text-to-text":
            metadata["pipeline_tag"] = "text-generation"
        table = facts.table | {"Type": ", ".join(types)} if self.recipe.quantize else facts.table
        return replace(facts, metadata=metadata, values=facts.values | values, table=table)

    @cached_property
    def _release(self) -> "GgufRelease":
        from hubtool.formats.gguf.release import GgufRelease

        recipe = self.recipe
        name = re.sub(r"(?i)-GGUF$", "", recipe.repo.partition("/")[2] if recipe.repo else recipe.name or "model")
        return GgufRelease(self.model, recipe, self.level, self.scratch, name, self.types(), self.kept_types)


def _advise_splitting(largest: int) -> str:
    if largest <= 0:
        return ""
    return f"split the file with --max-shard-size {as_flag(largest * 0.9)}, though Ollama cannot load a split file"


def _with_other_parts(path: Path) -> list[Path]:
    """Returns the file and, if it is the first part of a split model, the others."""
    if not (first := re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path.name)):
        return [path]
    return [path.with_name(f"{first[1]}-{part + 1:05}-of-{first[2]}.gguf") for part in range(int(first[2]))]
