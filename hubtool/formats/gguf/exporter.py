"""A release of GGUF files. The modules that need the `gguf` extra are imported once it is known to be there."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from hubtool.cards.facts import CardFacts
from hubtool.cards.render import card_metadata
from hubtool.common.errors import CheckFailed
from hubtool.common.progress import log
from hubtool.common.text import as_flag, format_size
from hubtool.formats.base import Exporter, ExportPlan, MultiTypeExporter
from hubtool.formats.derived import settings_in
from hubtool.formats.files import StoredFiles
from hubtool.formats.gguf.converter import SCRIPT, describe_converter
from hubtool.formats.gguf.llama_programs import IMATRIX, LIBRARY, QUANTIZER, SERVER, require_program, version_of_server
from hubtool.formats.gguf.ollama import WITH_LLAMA_SERVER, version_of_ollama
from hubtool.formats.gguf.quant_types import (
    ALIASES,
    BITS_BY_TYPE,
    FLOAT_TYPES,
    IMATRIX_NAME,
    PROJECTOR_PREFIX,
    WITHOUT_IMATRIX,
    WRITTEN_IN_PYTHON,
    files_by_type,
    stated_types,
    uses_imatrix,
)
from hubtool.models import sentences
from hubtool.recipes.schema import Recipe
from hubtool.release.checks import Check, Level
from hubtool.release.manifest import LoaderRecord, Manifest
from hubtool.release.scores import RELEASE
from hubtool.routes.base import VERIFY_NONE_ADVICE
from hubtool.scoring.base import ScoredModel, SideFiles
from hubtool.tensors.lazy import main_dtype
from hubtool.verification.verifier import Verifier

if TYPE_CHECKING:
    from hubtool.formats.gguf.release import GgufRelease

_SHOW_KEY = (
    "cat ~/.ollama/id_ed25519.pub  # the repo is private, so add this key at https://huggingface.co/settings/keys"
)


class GgufExporter(MultiTypeExporter):
    quant_types = tuple(name.lower() for name in (*BITS_BY_TYPE, *ALIASES))

    @staticmethod
    def require_programs(recipe: Recipe, level: Level) -> None:
        others = [name for name in stated_types(recipe) if name not in WRITTEN_IN_PYTHON]
        if others:
            require_program(QUANTIZER, f"--quantize {others[-1].lower()}", "Or use --quantize q8_0.")
        if recipe.imatrix and any(map(uses_imatrix, others)):
            require_program(IMATRIX, f"--quantize {others[-1].lower()}", WITHOUT_IMATRIX)
        if level != "none":
            require_program(SERVER, "Verifying a GGUF file", VERIFY_NONE_ADVICE)
            version_of_server()

    @staticmethod
    def version_of(program: str) -> str:
        if program == SCRIPT:
            return describe_converter()
        if program != LIBRARY:
            return version_of_ollama()
        for name in (SERVER, QUANTIZER, IMATRIX):
            require_program(name, "GGUF")
        return version_of_server()

    @staticmethod
    def files_by_type(names: Iterable[str]) -> dict[str, list[str]]:
        return files_by_type(names)

    def types(self) -> list[str]:
        if self.recipe.supplied:
            from hubtool.formats.gguf.supplied import type_of

            return [type_of(self._supplied)]
        return stated_types(self.recipe) or [FLOAT_TYPES.get(main_dtype(self.model.stored(self.dtype)).name, "F32")]

    @staticmethod
    def commands(manifest: Manifest, repo: str | None, folder: Path, *, is_private: bool) -> list[str]:
        def quoted(name: str) -> str:
            return shlex.quote((folder / name).as_posix())

        names = manifest.files
        if not (by_type := files_by_type(names)):
            return []
        quant_type, (file, *_) = list(by_type.items())[-1]
        projectors = "".join(f" --mmproj {quoted(name)}" for name in names if name.startswith(PROJECTOR_PREFIX))
        model = f"-hf {repo}:{quant_type}" if repo else f"-m {quoted(file)}{projectors}"
        if any(sentences.MODULES in source.files for source in manifest.sources.values()):
            return [f"llama-embedding {model} -p 'Some text'"]
        name = re.sub(r"[^a-z0-9_.-]+", "-", folder.resolve().name.lower()).strip("_.-") or "model"
        create = f"ollama create {name} -f {quoted('Modelfile')} && ollama run {name}"
        in_ollama = [*([_SHOW_KEY] if is_private else []), f"ollama run hf.co/{repo}:{quant_type}" if repo else create]
        return [*(in_ollama if "Modelfile" in names else []), f"llama-cli {model}"]

    def plan(self) -> ExportPlan:
        from hubtool.formats.gguf.vision import has_vision

        if has_vision(self.model) and not self.recipe.vision:
            log.info("Leaving out the vision tower, as asked. The card says that the files take no pictures")
        return ExportPlan(
            files=[*self._release.files(), *self.license_files()],
            loader=LoaderRecord(library=LIBRARY, name=self.types()[-1]),
            scratch_size=self._release.scratch_size(),
            advise_smaller_files=_advise_splitting,
        )

    def tools_to_pin(self) -> dict[str, str]:
        return {name: version.removeprefix("sha256:") for name, version in self._release.converter_version().items()}

    def verify(self, verifier: Verifier, stored: StoredFiles) -> list[Check]:
        from hubtool.formats.gguf.supplied import verify_file

        if stored.file:
            return verify_file(self, verifier, stored.folder / stored.file)
        if self.recipe.supplied and not self.given:  # a finished release, whose one file is all that there is
            (path,) = stored.folder.glob(self.spec.weights)
            return replace(self, given={path.name: path}).verify(verifier, stored)
        checks = self._release.verify(verifier, stored)
        doubts = [check.text for check in checks if check.outcome == "inconclusive"]
        if doubts and self.recipe.supplied:
            raise CheckFailed(
                f"Inconclusive. {' '.join(doubts)} Publish the source with --format gguf, or pass --verify load to "
                "publish this file as unverified."
            )
        return checks

    def scored_models(self, stored: StoredFiles, files: SideFiles) -> list[ScoredModel]:
        from hubtool.formats.gguf.predictor import InLlamaCpp

        require_program(SERVER, "Scoring a GGUF file", "Or leave out --samples.")
        names = [stored.file] if stored.file else sorted(path.name for path in stored.folder.glob(self.spec.weights))
        prompt, models = sentences.default_prompt(files.json(sentences.SETTINGS_FILE)), []
        for parts in [names] if stored.file else files_by_type(names).values():
            paths = [stored.folder / name for name in parts]
            name = parts[0] if self.recipe.quantize or self.recipe.supplied or stored.file else RELEASE
            models.append(self.as_scored(InLlamaCpp(paths[0], prompt), paths, name))
        return sorted(models, key=lambda model: model.size or 0, reverse=True)

    def card(self, sizes: Mapping[str, int]) -> CardFacts:
        from hubtool.formats.gguf.vision import has_vision

        release, types, facts = self._release, self.types(), super().card(sizes)
        differences = [*release.floats.differences(), *(release.ollama.differences if release.ollama else [])]
        if has_vision(self.model) and not release.projector:
            differences.insert(0, "The original also takes pictures. These files hold only its text model.")
        if settings_in(self.model.files, "config.json").get("audio_config"):
            differences.insert(0, "The original also takes sound, which was not verified in these files.")
        rows = []
        for quant_type in sorted(types, key=BITS_BY_TYPE.__getitem__):
            names = release.names(quant_type)
            rows.append((quant_type, names[0], format_size(sum(sizes[name] for name in names))))
        prompting = release.floats.prompting
        values = {
            "file": release.names(types[-1])[0],
            "quant_type": types[-1],
            "files": rows,
            "quantized": not set(types) <= set(FLOAT_TYPES.values()),
            "embeds": prompting is None,
            "chats": bool(prompting and prompting.template),
            "projector": release.projector and release.projector_name,
            "imatrix": release.has_imatrix and IMATRIX_NAME,
            "is_supplied": bool(self.recipe.supplied),
            "for_ollama": release.ollama is not None,
            "new_ollama": WITH_LLAMA_SERVER,
            "needs_new_ollama": release.needs_new_ollama,
            "features": release.ollama.features if release.ollama else [],
            "differences": differences,
        }
        metadata = facts.metadata | {"tags": [*facts.metadata.get("tags", []), "gguf", LIBRARY]}
        if has_vision(self.model) and prompting:
            metadata["pipeline_tag"] = "image-text-to-text" if release.projector else "text-generation"
        table = (
            facts.table | {"Type": ", ".join(types)} if self.recipe.quantize or self.recipe.supplied else facts.table
        )
        return replace(facts, metadata=metadata, values=facts.values | values, table=table)

    @property
    def _supplied(self) -> Path:
        return next(iter(self.given.values()))

    @cached_property
    def _release(self) -> "GgufRelease":
        from hubtool.formats.gguf.float_model import float_model
        from hubtool.formats.gguf.model import description_of
        from hubtool.formats.gguf.release import GgufRelease
        from hubtool.formats.gguf.supplied import ByAnotherTool, SuppliedRelease

        recipe = self.recipe
        name = re.sub(r"(?i)-GGUF$", "", recipe.repo.partition("/")[2] if recipe.repo else recipe.name or "model")
        # Links to the model's other releases can change while its files are kept.
        alone = Exporter(self.model, recipe.model_copy(update={"related": {}}), self.level, self.scratch)
        description = description_of(card_metadata(alone.card({}), recipe))
        if recipe.supplied:
            supplied = ByAnotherTool(self.model, name, self.scratch, self._supplied)
            return SuppliedRelease(self, supplied, description, self.types(), ())
        floats = float_model(self.model, name, self.scratch, offline=self.offline)
        return GgufRelease(self, floats, description, self.types(), self.kept_types)


def _advise_splitting(largest: int) -> str:
    if largest <= 0:
        return ""
    return f"split the file with --max-shard-size {as_flag(largest * 0.9)}, though Ollama cannot load a split file"
