"""A release of GGUF files. The modules that need the `gguf` extra are imported once it is known to be there."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from hubtool.cards.facts import CardFacts, weight_rows
from hubtool.formats import derived
from hubtool.formats.base import Format, PlannedFile, StoredFiles
from hubtool.formats.gguf.sizes import BITS_BY_KIND, FLOAT_KINDS, WRITTEN_IN_PYTHON, files_by_kind, stated_kinds
from hubtool.gate.prove import Gate
from hubtool.loaders.llama_programs import LIBRARY, QUANTIZER, SERVER, require_program, version_of_server
from hubtool.recipes.schema import Recipe
from hubtool.release.file_kinds import is_read_by_runtime
from hubtool.release.manifest import LoaderRecord
from hubtool.release.verification import Check, Level
from hubtool.routes.base import VERIFY_NONE_ADVICE
from hubtool.runtime.errors import CheckFailed, InputError, first_few
from hubtool.runtime.extras import require
from hubtool.runtime.progress import log
from hubtool.runtime.text import as_flag, format_size
from hubtool.tensors.lazy import main_dtype

if TYPE_CHECKING:
    from hubtool.formats.gguf.release import GgufRelease


class Gguf(Format):
    name_suffix = "-GGUF"
    extra = "gguf"
    single_file_suffix = ".gguf"
    most_source_reads = 7

    @staticmethod
    def check_recipe(recipe: Recipe) -> None:
        if recipe.dtype and recipe.quantize and set(stated_kinds(recipe)) <= set(WRITTEN_IN_PYTHON):
            raise InputError("These types always start from float32, so --dtype would do nothing. Leave one out.")
        stated_kinds(recipe)

    @staticmethod
    def require_tools(recipe: Recipe, level: Level) -> None:
        require("gguf", ("gguf",), "GGUF")
        if others := [kind for kind in stated_kinds(recipe) if kind not in WRITTEN_IN_PYTHON]:
            require_program(QUANTIZER, f"--quantize {others[-1].lower()}", "Or use --quantize q8_0.")
        if level != "none":
            require_program(SERVER, "Verifying a GGUF file", VERIFY_NONE_ADVICE)
            version_of_server()

    @staticmethod
    def disk_ratio(recipe: Recipe) -> int:
        return 2 + len(stated_kinds(recipe)) // 2

    @staticmethod
    def sizes_in(names: Iterable[str]) -> list[str]:
        return list(files_by_kind(names))

    @staticmethod
    def with_sizes(recipe: Recipe, sizes: Collection[str]) -> Recipe:
        kinds = {*stated_kinds(recipe), *sizes}
        dtype = recipe.dtype if recipe.quantize else None
        return recipe.model_copy(update={"quantize": ",".join(sorted(kinds)).lower(), "dtype": dtype})

    def sizes(self) -> list[str]:
        return stated_kinds(self.recipe) or [FLOAT_KINDS.get(self._dtype, "F32")]

    @staticmethod
    def commands(names: Collection[str], repo: str | None, folder: Path) -> list[str]:
        if not (by_kind := files_by_kind(names)):
            return []
        kind, (file, *_) = list(by_kind.items())[-1]
        if repo:
            return [
                *([f"ollama run hf.co/{repo}:{kind}"] if "template" in names else []),
                f"llama-cli -hf {repo}:{kind}",
            ]
        name = re.sub(r"[^a-z0-9_.-]+", "-", folder.resolve().name.lower()).strip("_.-") or "model"
        create = f"ollama create {name} -f {shlex.quote((folder / 'Modelfile').as_posix())} && ollama run {name}"
        return [*([create] if "Modelfile" in names else []), f"llama-cli -m {shlex.quote((folder / file).as_posix())}"]

    def files(self) -> list[PlannedFile]:
        from hubtool.formats.gguf.model import decoder_in

        if decoder_in(self.plan.files).has_vision:
            log.warning("The GGUF file holds only the text model. Its vision tower is left out, and the card says so.")
        return [*self._release.files(), *derived.license_files(self.plan)]

    def scratch_size(self) -> int:
        return self._release.scratch_size()

    def advise_smaller_files(self, largest: int) -> str:
        return (
            f"split it, which Ollama cannot load, with --max-shard-size {as_flag(largest * 0.9)}" if largest > 0 else ""
        )

    def prove(self, gate: Gate, stored: StoredFiles) -> list[Check]:
        from hubtool.formats.gguf.proof import Case, prove_files, read_size

        if stored.file:
            size = read_size(_with_other_parts(stored.folder / stored.file))
            return prove_files(Case(sizes=[size], plan=self.plan, gate=gate, scratch=self.scratch, is_ours=False))
        if others := [name for name in self.recipe.included.files if is_read_by_runtime(name, LIBRARY)]:
            raise CheckFailed(
                f"llama.cpp may load {first_few(others)}, which was included unverified. Build the release without it."
            )
        return self._release.prove(gate, stored)

    def card(self, sizes: Mapping[str, int]) -> CardFacts:
        from hubtool.formats.gguf.model import decoder_in, model_differences
        from hubtool.formats.gguf.vocabulary import tokenizer_differences

        release, kinds = self._release, self.sizes()
        differences = [*model_differences(decoder_in(self.plan.files)), *tokenizer_differences(release.vocabulary)]
        listed = sorted(kinds, key=lambda kind: BITS_BY_KIND[kind])
        facts = derived.card_of(
            self.plan,
            self.recipe,
            "gguf.md.jinja",
            "gguf",
            file=release.names(kinds[-1])[0],
            kind=kinds[-1],
            files=[
                (kind, names[0], format_size(sum(sizes.get(name, 0) for name in names)))
                for kind in listed
                for names in [release.names(kind)]
            ],
            quantized=not set(kinds) <= set(FLOAT_KINDS.values()),
            chats=bool(release.floats.setting("tokenizer.chat_template")),
            for_ollama=release.ollama is not None,
            differences=differences + (release.ollama.differences if release.ollama else []),
        )
        tags = [*facts.metadata.get("tags", []), "gguf", LIBRARY]
        task = (
            "text-generation"
            if facts.metadata.get("pipeline_tag") == "image-text-to-text"
            else facts.metadata.get("pipeline_tag")
        )
        return replace(facts, metadata=facts.metadata | {"tags": tags, "pipeline_tag": task})

    def weight_rows(self, size: int) -> dict[str, str]:
        if not self.recipe.quantize:
            return super().weight_rows(size)
        return weight_rows(self.plan.stored(None), size) | {"Type": ", ".join(self.sizes())}

    def loader_record(self) -> LoaderRecord:
        return LoaderRecord(library=LIBRARY, name=self.sizes()[-1])

    @cached_property
    def _release(self) -> "GgufRelease":
        from hubtool.formats.gguf.release import GgufRelease

        recipe = self.recipe
        name = re.sub(r"(?i)-GGUF$", "", recipe.repo.partition("/")[2] if recipe.repo else recipe.name or "model")
        return GgufRelease(self.plan, recipe, self.level, self.scratch, name, self.sizes())

    @property
    def _dtype(self) -> str:
        return main_dtype(self.plan.stored(self.recipe.dtype)).name


def _with_other_parts(path: Path) -> list[Path]:
    """Returns the file and, if it is the first part of a split model, the others."""
    if not (first := re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path.name)):
        return [path]
    return [path.with_name(f"{first[1]}-{part + 1:05}-of-{first[2]}.gguf") for part in range(int(first[2]))]
