"""What a recipe may say. docs/reference/recipes.md describes each key."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from hubtool.common.errors import InputError, did_you_mean
from hubtool.common.nesting import parse_json, within_depth
from hubtool.common.text import parse_size
from hubtool.hub.names import is_name, is_repo_id, split_revision, without_hub_address

FORMAT = 1
MANIFEST_NAME = "hubtool.json"
_DEFAULT_SHARD_SIZE = 4_000_000_000
# A manifest records these in other places, where no local path can get in.
_NOT_STATED = {"source", "base", "included", "tools", "samples", "samples_config", "samples_split", "max_samples"}
_FILLED_IN = ("included", "supplied", "tools", "base_license")
_DTYPE_SPELLINGS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def _check(is_valid: Callable[[str], object], expectation: str) -> AfterValidator:
    def check(value: str) -> str:
        if not is_valid(value):
            raise ValueError(f"{value!r} is not {expectation}")
        return value

    return AfterValidator(check)


def split_list(value: object) -> object:
    """Lets `--set` give a list as `a,b`, as `[a, b]` or in JSON."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        if isinstance(listed := parse_json(value), list) and all(isinstance(item, str) for item in listed):
            return listed
    return [item.strip(" '\"") for item in value.strip().removeprefix("[").removesuffix("]").split(",") if item.strip()]


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _from_json(value: object) -> object:
    return parse_json(value) if isinstance(value, str) else value


def _id_of_page(value: object) -> object:
    return without_hub_address(value) if isinstance(value, str) else value


def joined_words(value: object) -> object:
    """Returns one word or several as one text with commas, in the same order however they were given."""
    listed = split_list(",".join(map(str, value)) if isinstance(value, list | tuple) else value)
    return ",".join(sorted({word.lower() for word in listed})) if isinstance(listed, list) else value


Name = Annotated[str, _check(is_name, "a name that the Hub takes: letters, digits, '-', '_' and '.'")]
RepoId = Annotated[str, BeforeValidator(_id_of_page), _check(is_repo_id, "a Hub id, NAMESPACE/NAME")]
Url = Annotated[str, _check(re.compile(r"https?://[^\s<>\"`]+\Z").match, "an http or https URL")]
Sha256 = Annotated[str, BeforeValidator(_lowered), _check(re.compile(r"[0-9a-f]{64}\Z").match, "a sha256")]
License = Annotated[
    str, BeforeValidator(_lowered), _check(re.compile(r"[a-z0-9.+_-]+\Z").match, "a Hub licence id, such as apache-2.0")
]
Prose = Annotated[str, AfterValidator(lambda text: unicodedata.normalize("NFC", text))]
Words = Annotated[list[str], BeforeValidator(split_list)]
PerChannel = Annotated[
    list[Annotated[float, Field(allow_inf_nan=False)]], BeforeValidator(split_list), Field(min_length=3, max_length=3)
]
Task = Annotated[
    str, BeforeValidator(_lowered), _check(re.compile(r"[a-z0-9-]+\Z").match, "a Hub task, such as text-generation")
]
Word = Annotated[str, _check(re.compile(r"\S.*\Z").match, "one line of text")]
FloatType = Annotated[
    Literal["float32", "float16", "bfloat16"],
    BeforeValidator(lambda name: _DTYPE_SPELLINGS.get(str(_lowered(name)), _lowered(name))),
]
Settings = dict[str, JsonValue]
Pixels = Annotated[int, Field(gt=0, le=4096)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Source(Table):
    """The location of a source's files, and the hashes that they must have."""

    path: Path | None = None
    url: Url | None = None
    hub: Annotated[str, _check(lambda text: is_repo_id(text) or is_name(text), "a Hub id")] | None = None
    revision: str | None = None
    sha256: Sha256 | None = None
    files: dict[str, Sha256] = {}
    base: "Source | None" = None
    """For a base that is an adapter: its own base."""

    @model_validator(mode="before")
    @classmethod
    def _with_id_of_page(cls, values: object) -> object:
        """Reads the address of a model's page, as `hub` or as `url`, as that model's id and revision."""
        for key in ("hub", "url") if isinstance(values, dict) else ():
            assert isinstance(values, dict)
            if isinstance(typed := values.get(key), str) and (named := without_hub_address(typed)) != typed:
                repo, revision = split_revision(named)
                rest = {other: value for other, value in values.items() if other != key}
                return rest | {"hub": repo, "revision": values.get("revision") or revision}
        return values

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if sum(place is not None for place in (self.path, self.url, self.hub)) > 1:
            raise ValueError("give only one of path, url and hub")
        if self.revision and not self.hub:
            raise ValueError("revision goes with hub")
        if self.sha256 and not self.url:
            raise ValueError("sha256 checks the download of a url; pin other sources with `hubtool lock`")
        return self

    @property
    def place(self) -> str | None:
        return self.url or self.hub or (str(self.path) if self.path else None)

    def with_its_bases(self) -> "list[Source]":
        return [self, *(self.base.with_its_bases() if self.base else ())]

    def without_paths(self) -> "Source":
        return self.model_copy(update={"path": None, "base": self.base and self.base.without_paths()})

    @property
    def is_pinned(self) -> bool:
        return bool(self.files or self.sha256 or re.fullmatch(r"[0-9a-f]{40}", self.revision or ""))


class CardText(Table):
    title: Prose | None = None
    summary: Prose | None = None
    authors: Prose | None = None
    homepage: Url | None = None
    citation: Prose | None = None
    limits: Prose | None = None
    samples: bool = False
    """Whether to keep the training samples that a library copied into the checkpoint's README."""
    text: str | None = None
    """The card's Markdown. The file that `card.body` names is read into this, so that the manifest holds it."""


class Result(Table):
    dataset: Word
    metric: Word
    value: int | Annotated[float, Field(allow_inf_nan=False)]
    config: Word | None = None
    split: Word | None = None
    task: Task | None = None


class Recipe(Table):
    name: Name | None = None
    family: Annotated[str, BeforeValidator(_lowered)] | None = None
    repo: RepoId | None = None
    private: bool | None = None
    source: Source = Source.model_construct()
    base: Source = Source.model_construct()

    dtype: FloatType | None = None
    max_shard_size: Annotated[int, BeforeValidator(lambda size: parse_size(str(size)))] | None = None

    format: Annotated[str, BeforeValidator(joined_words)] = "safetensors"
    quantize: Annotated[str, BeforeValidator(joined_words)] | None = None
    related: dict[Word, RepoId] = {}
    """By format, the repos of the same model's other releases. A build of several formats fills it in."""
    ollama: bool = True
    imatrix: bool = True
    vision: bool = True
    supplied: Sha256 | None = None
    """Filled in by hubtool: the hash of another tool's file, which the release holds in place of a conversion."""
    tools: Source = Source.model_construct()
    """Filled in from the lock file: the hash of each converter that the recipe was locked with."""
    ignore: Words = []

    license: License | None = None
    license_name: License | None = None
    license_link: Url | Literal["LICENSE", "LICENSE.md"] | None = None
    base_license: dict[Literal["license", "license_name", "license_link"], Word] = {}
    """Filled in by hubtool: the licence of the base that the checkpoint's README names, as the Hub gave it."""
    language: Words = []
    tags: Words = []
    datasets: Words = []
    pipeline_tag: Task | None = None
    results: Annotated[list[Result], BeforeValidator(_from_json)] = []
    card: CardText = CardText.model_construct()

    samples: Word | None = None
    """An absolute path, or the id of a data set on the Hub."""
    samples_config: Word | None = None
    samples_split: Word | None = None
    max_samples: Annotated[int, Field(gt=0)] | None = None

    include: Words = []
    included: Source = Source.model_construct()
    """Filled in by hubtool: the folder that the patterns of `include` start from, and the pins of their files."""
    include_adapter: bool = False

    # TensorFlow checkpoints
    shapes: dict[str, int] = {}
    trained_with: Annotated[Literal["bert4keras", "mesh-tensorflow", "google"], BeforeValidator(_lowered)] | None = None
    lowercase: bool | None = None
    cut_words: bool | None = None

    # transformers models
    config: Settings = {}
    generation: Settings = {}
    bert4torch: bool = False

    # Adapters
    base_quantization: (
        Annotated[Literal["nf4", "nf4-double", "fp4", "fp4-double", "int8", "none"], BeforeValidator(_lowered)] | None
    ) = None
    quantized_experts: (
        Annotated[Literal["none", "experts", "experts-and-routers"], BeforeValidator(_lowered)] | None
    ) = None
    merge_into: Annotated[Literal["trained", "original"], BeforeValidator(_lowered)] | None = None
    # Checkpoints from training
    ema: bool | None = None
    lora_alpha: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None

    # Classifiers
    labels: Words | None = None

    # Image models
    arch: str | None = None
    weights: str | None = None
    resize: Pixels | None = None
    crop: Pixels | None = None
    interpolation: Annotated[Literal["bilinear", "bicubic", "nearest"], BeforeValidator(_lowered)] | None = None
    mean: PerChannel | None = None
    std: PerChannel | None = None
    transform_input: bool | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.license == "other" and not self.license_name:
            raise ValueError("license 'other' needs license_name, and a LICENSE file or a license_link")
        if self.source.base:
            raise ValueError("the source's base goes in the table [base], and not in [source.base]")
        if self.std and min(self.std) <= 0:
            raise ValueError("std must be positive")
        return self

    @property
    def quant_types(self) -> list[str]:
        return [word for word in (self.quantize or "").split(",") if word]

    @property
    def shard_size(self) -> int:
        """The most bytes in one safetensors file. GGUF has a default of its own."""
        return self.max_shard_size or _DEFAULT_SHARD_SIZE

    def stated(self) -> dict[str, Any]:
        """Returns the keys that differ from the defaults, without sources and samples, as a manifest holds them."""
        stated = self.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_STATED)
        return stated | ({"included": {"files": self.included.files}} if self.included.files else {})


def parse_recipe(values: dict[str, Any], origin: str) -> Recipe:
    values = dict(values)
    # `format` is the recipe's own version if it is a number, and else the release's format.
    if str(values.get("format")).isdigit() and str(version := values.pop("format")) != str(FORMAT):
        raise InputError(f"{origin} has format {version!r}, and this hubtool reads {FORMAT}. Upgrade hubtool.")
    try:
        return Recipe.model_validate(within_depth(values))
    except ValidationError as error:
        raise InputError(f"{origin}: {first_problem(error, _all_keys())}") from None
    except ValueError as error:
        raise InputError(f"{origin}: {error}. Check the keys.") from None


def first_problem(error: ValidationError, known_keys: list[str] | None = None) -> str:
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        misplaced = key.rpartition(".")[2]
        if "." in key and misplaced in (known_keys or []):
            return f"unknown key '{key}'. Move '{misplaced}' above the first [table]."
        key = re.sub(r"\.\d+\.", ".", key)
        inside = [known for known in known_keys or [] if known.endswith(f".{key}")]
        return f"unknown key '{key}'." + did_you_mean(inside[0] if inside else key, known_keys or [])
    if problem["type"] == "list_type" and key == "results":
        return "write each result under a heading of its own, [[results]], with two brackets."
    if problem["type"] == "model_type":
        return f"'{key}' must be a table: write [{key}], and its keys on the lines below."
    return f"{key + ': ' if key else ''}{problem['msg'].removeprefix('Value error, ')}."


def _all_keys() -> list[str]:
    tables: dict[str, type[Table]] = {"source": Source, "base": Source, "card": CardText, "results": Result}
    inside = [f"{name}.{key}" for name, table in tables.items() for key in table.model_fields]
    return [*(key for key in Recipe.model_fields if key not in _FILLED_IN), *inside, "card.body"]
