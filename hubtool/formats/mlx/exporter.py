"""Runs mlx-lm's own converter, and verifies its files in mlx-lm."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from hubtool.cards.facts import CardFacts
from hubtool.checkpoints.weights import is_loaded_as_weights, read_folder
from hubtool.common.errors import CheckFailed, InputError, first_few
from hubtool.common.files import json_bytes, write_files
from hubtool.common.progress import step
from hubtool.common.resources import require_memory
from hubtool.common.workers import TORCH, FrameworkError
from hubtool.formats import derived
from hubtool.formats.base import Exporter, ExportPlan
from hubtool.formats.files import StoredFiles, small_file
from hubtool.formats.mlx import runtime
from hubtool.formats.mlx.runtime import LIBRARY, MlxLm
from hubtool.formats.safetensors.exporter import weight_files
from hubtool.models.behaviour import STOP_TOKENS
from hubtool.recipes.schema import Recipe
from hubtool.release.checks import Check
from hubtool.release.file_kinds import PROCESSOR_CONFIGS
from hubtool.release.manifest import LoaderRecord
from hubtool.scoring.base import ScoredModel, SideFiles
from hubtool.tensors.lazy import Tensors, main_dtype
from hubtool.tensors.ops import same_values
from hubtool.verification.base import Artifact
from hubtool.verification.recorded import Outputs, Replay
from hubtool.verification.verifier import Verifier, in_worker, verify_outputs

_CONFIG = "config.json"
_BITS, _KL_LIMITS = {"4bit": 4, "8bit": 8}, {4: 1.0, 8: 0.08}
_BYTES_TO_CONVERT, _BYTES_TO_VERIFY = 3, 7  # for each parameter: as stored and, to verify, in float32 too
# docs/reference/tolerances.md has the errors of right and wrong files.
_TOLERANCE = 2e-4


class MlxExporter(Exporter):
    quant_types = tuple(_BITS)

    @staticmethod
    def unused_options(recipe: Recipe) -> dict[str, str]:
        if len(recipe.quant_types) > 1:
            raise InputError(
                "An MLX repo holds one model. Pass --quantize 4bit or 8bit, and give each a repo of its own."
            )
        return {}

    @property
    def dtype(self) -> str:
        of_source = main_dtype(self.model.stored(None)).name
        return self.recipe.dtype or ("float16" if of_source == "float32" else of_source)

    def plan(self) -> ExportPlan:
        self._refuse_unless_in_mlx_lm()
        parameters = sum(tensor.size for tensor in self.model.tensors.values())
        need = parameters * (_BYTES_TO_VERIFY if self.level == "forward" else _BYTES_TO_CONVERT)
        require_memory(need, "mlx-lm, which loads the whole model,", "Or remove mlx from --format.")
        size = sum(tensor.nbytes for tensor in self.model.stored(self.dtype).values()) + 1_000_000
        return ExportPlan(
            files=[small_file(name, content) for name, content in self._small_files.items() if name != _CONFIG],
            estimated={"model.safetensors": size, _CONFIG: 100_000},
            loader=LoaderRecord(library=LIBRARY, name="load"),
            scratch_size=2 * size,
        )

    def export(self, folder: Path) -> dict[str, str]:
        """Keeps the converter's weights and config. The tokenizer that it saves may not open in older readers."""
        for path in self._converted.iterdir():
            if path.name == _CONFIG or is_loaded_as_weights(path.name):
                shutil.move(path, folder / path.name)
        return {}

    def verify(self, verifier: Verifier, stored: StoredFiles) -> list[Check]:
        self._refuse_unless_in_mlx_lm()
        mlx, published, side_files = MlxLm(), Artifact(stored.folder, {}), self.side_files()
        if verifier.level == "load":
            return verify_outputs(verifier, published, mlx)
        # transformers runs the same rounded weights, so that rounding can hide no fault.
        rounded = Replay(self.model.runtimes[0], Artifact(side_files, self.model.stored(self.dtype)))
        expect = partial(runtime.in_transformers, rounded, verifier.expected().run.facts[STOP_TOKENS])
        of_text = verifier.on_other_samples("the same weights in transformers", expect, tolerance=_TOLERANCE)
        checks = verify_outputs(of_text, self._before_quantizing(stored.folder) if self._bits else published, mlx)
        subject = f"{self.dtype} weights"
        checks = [replace(check, subject=subject) if check.kind == "outputs" else check for check in checks]
        samples = of_text.expected().samples

        def run_other(tensors: Tensors, description: str) -> Outputs:
            model = Replay(rounded.runtime, Artifact(side_files, tensors))
            return {"logits": model.outputs({"input_ids": samples.inputs["input_ids"]}, description)["logits"]}

        trained = run_other(self.model.tensors, "Running the float32 model on the same text")
        if not self._bits:  # mlx-lm has just given these outputs, within the tolerance
            outputs = of_text.expected().run.outputs
            return [*checks, *derived.judge_rounding(self.model, mlx, self.dtype, trained, outputs, run_other)]
        with step(f"Running the quantized weights in {LIBRARY}"):
            outputs = in_worker(mlx, partial(mlx.run, published, samples)).outputs
        return [
            *checks,
            derived.judge_drift(f"the {self._bits}-bit model", mlx, trained, outputs, _KL_LIMITS[self._bits]),
        ]

    def scored_models(self, stored: StoredFiles, files: SideFiles) -> list[ScoredModel]:
        return [self.as_scored(runtime.InMlx(stored.folder), stored.folder.glob(self.spec.weights))]

    def card(self, sizes: Mapping[str, int]) -> CardFacts:
        facts, files = super().card(sizes), self.model.files
        tags = [*facts.metadata.get("tags", []), "mlx"]
        values = {
            "bits": self._bits,
            "chats": "chat_template.jinja" in files
            or "chat_template" in derived.settings_in(files, "tokenizer_config.json"),
            "had_vision": "vision_config" in derived.settings_in(files, _CONFIG),
        }
        return replace(
            facts,
            metadata=facts.metadata | {"tags": tags, "pipeline_tag": "text-generation"},
            values=facts.values | values,
            table=facts.table | ({"Type": f"{self._bits}-bit"} if self._bits else {}),
        )

    def _before_quantizing(self, folder: Path) -> Artifact:
        """Returns the 16-bit weights with the release's settings. Raises unless they quantize to its weights."""
        if not self._plain.exists():  # or this build has just quantized them
            found, wanted = read_folder(folder), read_folder(self._converted)
            others = [name for name in wanted if name not in found or not same_values(found[name], wanted[name])]
            if others:
                raise CheckFailed(
                    f"Verification failed. Quantizing the checkpoint gives other values for {first_few(others)}."
                )
        for name in self._small_files:
            (self._plain / name).unlink()
            if (folder / name).is_file():
                shutil.copyfile(folder / name, self._plain / name)
        config = derived.settings_in({_CONFIG: (folder / _CONFIG).read_bytes()}, _CONFIG)
        write_files(
            self._plain, {_CONFIG: json_bytes({k: v for k, v in config.items() if not k.startswith("quantization")})}
        )
        return Artifact(self._plain, {})

    @cached_property
    def _converted(self) -> Path:
        shards = weight_files(self.model.stored(self.dtype), self.recipe.shard_size)
        write_files(self._plain, self._small_files)
        with step("Writing the model for mlx-lm's converter", sum(shard.size for shard in shards)) as advance:
            for shard in shards:
                shard.write(self._plain / shard.name, advance)
        try:
            TORCH.submit(runtime.convert, self._plain, self.scratch / "mlx", self._bits).watch("Converting with mlx-lm")
        except FrameworkError as error:
            raise InputError(f"mlx-lm's converter failed: {error}. Upgrade it, or remove mlx from --format.") from None
        return self.scratch / "mlx"

    @property
    def _plain(self) -> Path:
        return self.scratch / "plain"

    @property
    def _bits(self) -> int | None:
        return _BITS.get(self.recipe.quantize or "")

    @cached_property
    def _small_files(self) -> dict[str, bytes]:
        """mlx-lm copies every Python file, and casts the weights to the type that the config names."""
        files = {n: c for n, c in self.model.files.items() if not n.endswith(".py") and n not in PROCESSOR_CONFIGS}
        for name in files.keys() & {_CONFIG, "tokenizer_config.json"}:
            settings = {
                k: v for k, v in derived.settings_in(files, name).items() if k not in ("auto_map", "model_file")
            }
            of_type = dict.fromkeys(("dtype", "torch_dtype"), self.dtype) if name == _CONFIG else {}
            files[name] = json_bytes(settings | of_type, sort_keys=False)
        return files

    def _refuse_unless_in_mlx_lm(self) -> None:
        files = self.model.files
        config, name = derived.settings_in(files, _CONFIG), derived.class_name_of(files)
        if not derived.is_text_decoder(files) or "modules.json" in files:
            raise InputError(f"mlx-lm runs only decoders for text, and this is a {name}. Remove mlx from --format.")
        if not TORCH.call(runtime.has_model_type, str(config.get("model_type"))):
            raise InputError(f"The installed mlx-lm does not know {name}. Upgrade it, or remove mlx from --format.")
        if "tokenizer_config.json" not in files:
            raise InputError(
                "mlx-lm needs a tokenizer, and the source has none. Save it beside the weights, with "
                "AutoTokenizer.from_pretrained(...).save_pretrained(...)."
            )
        if "vision_config" in config and self.recipe.vision:
            raise InputError(
                "The model takes pictures, and mlx-lm runs only its text model. To publish that alone, pass "
                "--set vision=false."
            )
