"""Writes a Whisper for whisper.cpp in float16, and has whisper-quantize make the smaller files."""

import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from hubtool.cards.facts import CardFacts
from hubtool.cards.transformers import speech_settings
from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.files import sha256_of
from hubtool.common.progress import step
from hubtool.common.text import format_size
from hubtool.common.workers import TORCH
from hubtool.formats import derived
from hubtool.formats.base import Exporter, ExportPlan
from hubtool.formats.files import StoredFiles
from hubtool.formats.whisper_cpp import model_file, runtime
from hubtool.formats.whisper_cpp.runtime import CLI, LIBRARY, QUANTIZER, InWhisperCli, WhisperCpp
from hubtool.recipes.schema import Recipe
from hubtool.release.checks import Check, Level
from hubtool.release.file_kinds import PROCESSOR_CONFIGS
from hubtool.release.manifest import LoaderRecord, Manifest
from hubtool.release.scores import RELEASE
from hubtool.routes.base import VERIFY_NONE_ADVICE
from hubtool.scoring.base import ScoredModel, SideFiles
from hubtool.tensors.lazy import Tensors
from hubtool.tensors.ops import same_values
from hubtool.verification.base import Artifact
from hubtool.verification.recorded import Outputs
from hubtool.verification.verifier import Verifier, verify_artifact, verify_outputs

_IN_FLOAT16 = "ggml-model.bin"
_HEADER_BYTES = 1_000_000
_ENGLISH_ONLY, _VOCAB_SIZES = 51864, (51864, 51865, 51866)
# whisper.cpp computes in float16. docs/reference/tolerances.md has the errors of right and wrong files.
_TOLERANCE = 0.01
_KL_LIMITS = {"q8_0": 0.08, "q5_1": 1.0, "q5_0": 1.0}


class WhisperCppExporter(Exporter):
    quant_types = tuple(_KL_LIMITS)

    @staticmethod
    def unused_options(recipe: Recipe) -> dict[str, str]:
        return (
            {"dtype": "whisper.cpp takes only float16. Leave out --dtype."}
            if recipe.dtype not in (None, "float16")
            else {}
        )

    @staticmethod
    def require_programs(recipe: Recipe, level: Level) -> None:
        if recipe.quantize:
            runtime.require_program(QUANTIZER, "Or leave out --quantize.")
        if level != "none":
            runtime.library_file(VERIFY_NONE_ADVICE)

    @staticmethod
    def version_of(program: str) -> str:
        return runtime.version()

    @staticmethod
    def commands(manifest: Manifest, repo: str | None, folder: Path, *, is_private: bool) -> list[str]:
        place = Path(repo.partition("/")[2]) if repo else folder
        run = [CLI, "-m", (place / _IN_FLOAT16).as_posix(), *(manifest.loader.flags or ()), "-f", "audio.wav"]
        return [*([shlex.join(["hf", "download", repo, "--local-dir", str(place)])] if repo else []), shlex.join(run)]

    @property
    def dtype(self) -> str:
        return "float16"

    def plan(self) -> ExportPlan:
        self._refuse_unless_stock_whisper()
        size = sum(tensor.nbytes for tensor in model_file.stored(self.model.tensors).values()) + _HEADER_BYTES
        return ExportPlan(
            files=self.license_files(),
            estimated=dict.fromkeys((_IN_FLOAT16, *self._quantized.values()), size),
            loader=LoaderRecord(library=LIBRARY, name="whisper_cli", flags=self._flags),
            scratch_size=size if self._quantized else 0,
        )

    def export(self, folder: Path) -> dict[str, str]:
        tensors, config = model_file.stored(self.model.tensors), derived.settings_in(self.model.files, "config.json")
        header = model_file.header(config, *TORCH.call(runtime.sound_and_text, self.side_files()))
        with step("Writing weights for whisper.cpp", sum(tensor.nbytes for tensor in tensors.values())) as advance:
            model_file.write_model(folder / _IN_FLOAT16, header, tensors, advance)
        for quant_type, name in self._quantized.items():
            _quantize(folder / _IN_FLOAT16, folder / name, quant_type)
        return {}

    def verify(self, verifier: Verifier, stored: StoredFiles) -> list[Check]:
        self._refuse_unless_stock_whisper()
        folder, side_files = stored.folder, self.side_files()
        main = WhisperCpp(folder / _IN_FLOAT16)
        if verifier.level == "load":
            return verify_outputs(verifier, Artifact(folder, {}), main)
        expect = partial(runtime.in_transformers, side_files, self.model.tensors)
        of_clip = replace(
            verifier.on_other_samples("the converted model in transformers", expect, tolerance=_TOLERANCE),
            planned=model_file.renamed(self.model.tensors),
        )
        artifact = Artifact(folder, model_file.read_contents(main.model_file).tensors)
        checks = [_in_float16(check) for check in verify_artifact(of_clip, artifact, [main])]

        def run_other(tensors: Tensors, description: str) -> Outputs:
            return TORCH.submit(runtime.in_transformers, side_files, tensors).watch(description).run.outputs

        samples, trained = of_clip.expected().samples, of_clip.expected().run.outputs
        if self.model.before_merge:
            outputs = main.run(artifact, samples).outputs
            checks += derived.judge_rounding(self.model, main, self.dtype, trained, outputs, run_other)
        for quant_type, name in self._quantized.items():
            _quantize(main.model_file, self.scratch / "again.bin", quant_type)
            if sha256_of(self.scratch / "again.bin") != sha256_of(folder / name):
                raise CheckFailed(f"Verification failed. {name} is not what {QUANTIZER} makes of {_IN_FLOAT16}.")
            with step(f"Running {name} in {LIBRARY}"):
                outputs = WhisperCpp(folder / name).run(artifact, samples).outputs
            checks.append(derived.judge_drift(name, main, trained, outputs, _KL_LIMITS[quant_type]))
        return checks

    def scored_models(self, stored: StoredFiles, files: SideFiles) -> list[ScoredModel]:
        names = {RELEASE: _IN_FLOAT16} | {name: name for name in self._quantized.values()}
        paths = {row: stored.folder / name for row, name in names.items()}
        return [self.as_scored(InWhisperCli(path, self._flags), [path], row) for row, path in paths.items()]

    def card(self, sizes: Mapping[str, int]) -> CardFacts:
        facts, names = super().card({_IN_FLOAT16: sizes[_IN_FLOAT16]}), {"float16": _IN_FLOAT16} | self._quantized
        rows = [(quant_type, name, format_size(sizes[name])) for quant_type, name in names.items()]
        return replace(facts, values=facts.values | {"files": rows, "flags": shlex.join(self._flags)})

    @property
    def _quantized(self) -> dict[str, str]:
        return {quant_type: f"ggml-model-{quant_type}.bin" for quant_type in self.recipe.quant_types}

    @property
    def _flags(self) -> list[str]:
        """The file cannot state its language, and whisper-cli assumes English."""
        speech, config = speech_settings(self.model.files), derived.settings_in(self.model.files, "config.json")
        language = "en" if config["vocab_size"] == _ENGLISH_ONLY else speech.get("language", "auto")
        return ["-l", language, *(["--translate"] if speech.get("task") == "translate" else [])]

    def _refuse_unless_stock_whisper(self) -> None:
        files, tensors = self.model.files, self.model.tensors
        if derived.class_name_of(files) not in (runtime.STOCK.name, "whisper"):
            raise InputError(
                f"whisper.cpp runs only Whisper, and this is a {derived.class_name_of(files)}. Remove whisper.cpp from "
                "--format."
            )
        if not (files.keys() & {"tokenizer.json", "vocab.json"} and files.keys() & set(PROCESSOR_CONFIGS)):
            raise InputError(
                "whisper.cpp's file holds the vocabulary and the mel filters, and the source has no processor. Save it "
                "beside the weights, with AutoProcessor.from_pretrained(...).save_pretrained(...)."
            )
        config, embedding = derived.settings_in(files, "config.json"), tensors["model.decoder.embed_tokens.weight"]
        causes = {
            "its vocabulary has another size than OpenAI's": config["vocab_size"] not in _VOCAB_SIZES,
            "its feed-forward layers are not four times its width": (
                {config["encoder_ffn_dim"], config["decoder_ffn_dim"]} != {4 * config["d_model"]}
            ),
            "its activation is not GELU": not config.get("activation_function", "gelu").startswith("gelu"),
            "its head differs from its embedding": (
                "proj_out.weight" in tensors and not same_values(tensors["proj_out.weight"], embedding)
            ),
        }
        for cause in filter(causes.get, causes):
            raise InputError(f"whisper.cpp cannot run this Whisper: {cause}. Use --format ctranslate2 in its place.")


def _in_float16(check: Check) -> Check:
    text = "whisper.cpp, which computes in float16, against the converted model in transformers: `logits`."
    return replace(check, text=text, subject=_IN_FLOAT16) if check.kind == "outputs" else check


def _quantize(source: Path, target: Path, quant_type: str) -> None:
    with step(f"Quantizing to {quant_type}"):
        done = subprocess.run([runtime.require_program(QUANTIZER), source, target, quant_type], capture_output=True)
    if done.returncode:
        raise InputError(f"{QUANTIZER} failed with status {done.returncode}. Upgrade it, or leave out --quantize.")
