"""A release of one GGUF file. The modules that need the `gguf` extra are imported once it is known to be there."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hubtool.formats import derived
from hubtool.formats.base import Format, Written, write_small_file
from hubtool.formats.gguf.pre_tokenizers import normalizers
from hubtool.gate.prove import Gate
from hubtool.loaders.llama_programs import LIBRARY, QUANTIZER, SERVER, require_program
from hubtool.recipes.schema import Recipe
from hubtool.release.card.facts import CardFacts
from hubtool.release.manifest import LoaderRecord
from hubtool.release.verification import Level, Verification
from hubtool.routes.base import WITHOUT_THE_GATE, Plan
from hubtool.runtime.errors import CheckFailed, InputError
from hubtool.runtime.extras import require
from hubtool.runtime.progress import step
from hubtool.tensors.lazy import main_dtype

_FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_QUANTIZED = ("q8_0", "q4_k_m")
_BY_QUANTIZER = "Q4_K_M"


def require_llama_cpp(alternative: str = "") -> None:
    require("gguf", ("gguf",), "GGUF")
    require_program(SERVER, "Verifying a GGUF file", alternative)


class Gguf(Format):
    name_suffix = "-GGUF"

    def __init__(self, plan: Plan, recipe: Recipe, scratch: Path) -> None:
        from hubtool.formats.gguf.encodings import Encoding
        from hubtool.formats.gguf.model import contents_of

        super().__init__(plan, recipe, scratch)
        self._dtype = main_dtype(plan.stored(recipe.dtype)).name
        self._kind = recipe.quantize.upper() if recipe.quantize else _FLOATS.get(self._dtype, "F32")
        name = re.sub(r"(?i)-GGUF$", "", recipe.repo.partition("/")[2] if recipe.repo else recipe.name or "model")
        self._file = f"{name}-{self._kind}.gguf"
        streamed = Encoding.F32 if self._kind == _BY_QUANTIZER else getattr(Encoding, self._kind)
        self._contents = contents_of(plan.tensors, plan.files, name, streamed)
        self._float32_bytes = 4 * sum(tensor.size for tensor in plan.tensors.values())
        self._tools: dict[str, str] = {}

    @staticmethod
    def require_tools(recipe: Recipe, level: Level) -> None:
        if recipe.quantize not in (None, *_QUANTIZED):
            raise InputError(
                f"hubtool does not quantize to '{recipe.quantize}'. Use --quantize {' or '.join(_QUANTIZED)}. "
                f"For floats, use --dtype in its place; from that file, {QUANTIZER} makes any other type."
            )
        if recipe.quantize and recipe.dtype:
            raise InputError("--quantize always starts from float32, so --dtype would do nothing. Leave one out.")
        require("gguf", ("gguf",), "GGUF")
        if (recipe.quantize or "").upper() == _BY_QUANTIZER:
            require_program(QUANTIZER, "--quantize q4_k_m", "Or use --quantize q8_0.")
        if level != "none":
            require_llama_cpp(WITHOUT_THE_GATE)

    @property
    def size(self) -> int:
        """Q4_K_M leaves rows of some lengths at 8 bits, so this is its upper bound."""
        weights = self._float32_bytes * 9 // 32 if self._kind == _BY_QUANTIZER else self._contents.nbytes
        return weights + sum(map(len, self.plan.files.values()))

    def scratch_size(self, level: Level) -> int:
        if self._kind == _BY_QUANTIZER:
            return self._float32_bytes + (self.size if level == "forward" else 0)
        return self._float32_bytes if level == "forward" and self._kind != "F32" else 0

    def write(self, folder: Path) -> Iterator[Written]:
        from hubtool.formats.gguf.file import write_gguf
        from hubtool.formats.gguf.weights import quantize

        path = self.scratch / "to-quantize.gguf" if self._kind == _BY_QUANTIZER else folder / self._file
        with step("Writing weights", self._contents.nbytes) as advance:
            write_gguf(path, self._contents, advance)
        if self._kind == _BY_QUANTIZER:
            with step(f"Quantizing to {self._kind}"):
                self._tools[QUANTIZER] = quantize(path, folder / self._file, self._kind)
            path.unlink()
        yield derived.finished(folder, self._file)
        for name, content in derived.terms_of(self.plan).items():
            yield write_small_file(folder, name, content)

    def prove(self, gate: Gate, folder: Path, *, allow_gaps: bool = False) -> Verification:
        from hubtool.formats.gguf.proof import prove_file

        if gate.level == "none":
            return Verification("none")
        if not (folder / self._file).is_file():
            raise CheckFailed(f"The release has no {self._file}. Build it again.")
        result = prove_file(folder / self._file, self.plan, gate, self.scratch, is_ours=not allow_gaps)
        return result if self.recipe.quantize else derived.with_rounding_loss(result, self.plan, self._dtype)

    @property
    def card(self) -> CardFacts:
        facts = derived.card_of(
            self.plan,
            self.recipe,
            "gguf.md.jinja",
            "gguf",
            file=self._file,
            kind=self._kind,
            quantized=bool(self.recipe.quantize),
            chats=self._contents.setting("tokenizer.chat_template") is not None,
            composes_accents="NFC" in normalizers(derived.settings_in(self.plan.files, "tokenizer.json")),
        )
        return replace(facts, metadata=facts.metadata | {"tags": [*facts.metadata.get("tags", []), "gguf", LIBRARY]})

    @property
    def loader_record(self) -> LoaderRecord:
        return LoaderRecord(library=LIBRARY, name=self._kind)

    @property
    def tools(self) -> dict[str, str]:
        return self._tools
