"""`hubtool.json`: what a release is made from, what was checked, and the hash of each file."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from hubtool.common.errors import InputError
from hubtool.common.files import json_bytes, read_json, sha256_of, stays_inside
from hubtool.recipes.lockfile import Pins
from hubtool.recipes.schema import MANIFEST_NAME as MANIFEST_NAME
from hubtool.recipes.schema import Recipe, Sha256, Source, first_problem, parse_recipe
from hubtool.release.checks import Verification
from hubtool.release.file_kinds import holds_weights
from hubtool.release.formats import DEFAULT_FORMAT, FORMATS
from hubtool.release.scores import Evaluation, SamplesUsed

CARD_NAME = "README.md"
FORMAT: Final = 1
MAX_MANIFEST_BYTES = 20_000_000
_NEVER_STORED: Final[dict[str, Any]] = {
    "verification": {"measures": True, "drifts": True, "results": {"__all__": {"is_optional"}}},
    "evaluation": {"differing_answers"},
}


class LaterFormat(InputError):
    """A newer hubtool wrote this manifest."""


def _validate_file_name(name: str) -> str:
    if not stays_inside(name) or name.lower() == MANIFEST_NAME:
        raise ValueError("this name is not allowed, because it leaves the release's folder or is the manifest's own")
    return name


class _Record(BaseModel):
    # Unknown keys pass, so that a later version can add to the format without breaking `pull`.
    model_config = ConfigDict(frozen=True, defer_build=True)


class FileRecord(_Record):
    size: Annotated[int, Field(ge=0)]
    sha256: Sha256

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(size=path.stat().st_size, sha256=sha256_of(path))


class LoaderRecord(_Record):
    """The library and the class or type that load the release."""

    library: Annotated[str, Field(pattern=r"^[\w.+-]+$")]
    name: Annotated[str, Field(pattern=r"^\w+$")]
    trust_remote_code: bool = False
    flags: list[str] | None = None
    """What a command-line runtime must be told, since the files cannot say it."""

    def line(self, place: str, revision: str | None = None) -> str:
        if self.library == "torchvision":
            return f"torchvision.models.get_model({self.name!r})  # then load the weights as {CARD_NAME} shows"
        branch = f", revision={revision!r}" if revision else ""
        trust = ", trust_remote_code=True" if self.trust_remote_code else ""
        if self.library == "peft":
            return f"peft.{self.name}.from_pretrained(base, {place!r}{branch})  # with the base as {CARD_NAME} loads it"
        calls = {
            "transformers": f"transformers.{self.name}.from_pretrained",
            "sentence-transformers": f"sentence_transformers.{self.name}",
        }
        calls |= {spec.runtime: spec.load_call for spec in FORMATS.values() if spec.load_call}
        if self.library not in calls:
            return f"# in {self.library}, as {CARD_NAME} shows"
        return f"{calls[self.library]}({place!r}{branch}{trust})"


class Manifest(_Record):
    format: Literal[1]
    hubtool: Annotated[str, Field(pattern=r"^[0-9][\w.+!-]*$")]
    family: str
    recipe: dict[str, Any]
    inferred: dict[str, Any] = {}
    sources: Pins
    skipped: dict[str, int] = {}
    license: str | None = None
    reproducible: bool = True
    ran_source_code: bool | None = None
    """True if the build ran the source's own code, with `--trust-remote-code`."""
    tools: dict[str, str] | None = None
    """The version of each other program that wrote bytes of the release."""
    verification: Annotated[Verification, AfterValidator(Verification.unmeasured)]
    evaluation: Annotated[Evaluation, AfterValidator(Evaluation.as_published)] | None = None
    loader: LoaderRecord
    card: str | None = None
    """The card as it was built. Edits are found by comparing with it."""
    files: Annotated[dict[Annotated[str, AfterValidator(_validate_file_name)], FileRecord], Field(min_length=1)]

    def to_bytes(self) -> bytes:
        values = self.model_dump(mode="json", exclude_none=True, exclude=_NEVER_STORED)
        values["sources"] = {role: s.model_dump(mode="json", exclude_defaults=True) for role, s in self.sources.items()}
        return json_bytes(values)

    @property
    def release_format(self) -> str:
        return str(self.recipe.get("format", DEFAULT_FORMAT))

    @property
    def samples(self) -> SamplesUsed | None:
        return self.evaluation.samples if self.evaluation else None

    @property
    def included(self) -> Collection[str]:
        return list(self.recipe.get("included", {}).get("files", ()))

    def has_weights_of(self, sources: Pins) -> bool:
        """Returns whether the release was made from the same weights files as `sources` have."""
        ours, theirs = (
            {sha for name, sha in _files_of(pins) if holds_weights(name)} for pins in (self.sources, sources)
        )
        return ours == theirs

    def holds_weights_among(self, hashes: Collection[str]) -> bool:
        return any(record.sha256 in hashes for name, record in self.files.items() if holds_weights(name))

    def to_recipe(self) -> Recipe:
        """Returns the recipe, pinned to the sources used. Local paths are dropped, as a manifest is untrusted."""
        stated = {key: value for key, value in self.recipe.items() if key not in ("source", "base")}
        pins = {role: source.without_paths() for role, source in self.sources.items()}
        recipe = parse_recipe(stated, f"The recipe in {MANIFEST_NAME}")
        return recipe.model_copy(update={**pins, "included": Source(files=recipe.included.files)})  # type: ignore[dict-item]


def _files_of(pins: Pins) -> list[tuple[str, str]]:
    return [file for pin in pins.values() for source in pin.with_its_bases() for file in source.files.items()]


def read_manifest(path: Path) -> Manifest:
    values = read_json(path, MAX_MANIFEST_BYTES)
    if isinstance(stated := values.get("format"), int) and stated > FORMAT:
        raise LaterFormat(f"{path} has format {stated}; this hubtool reads {FORMAT}. Upgrade hubtool.")
    try:
        return Manifest.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{path} is not a valid manifest: {first_problem(error)} Build the release again.") from None
