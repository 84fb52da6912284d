"""The interface of a route, the converted model that it gives, and the reading of `--base`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from hubtool.cards.facts import CardFacts
from hubtool.checkpoints.tree import Tree
from hubtool.common.errors import InputError, first_few
from hubtool.hub.names import is_name, is_repo_id, spelled_as_path, split_revision, without_hub_address
from hubtool.recipes.lockfile import Role
from hubtool.recipes.schema import Recipe, Source
from hubtool.recipes.sources import FetchedSource, Fetcher, OpenedSource
from hubtool.release.checks import Assumption, Level
from hubtool.release.manifest import LoaderRecord
from hubtool.tensors.dtypes import DType, is_float, named
from hubtool.tensors.lazy import LazyTensor
from hubtool.tensors.ops import cast
from hubtool.verification.base import LoadModel, Reference, Runtime

VERIFY_NONE_ADVICE = "Or pass --verify none, and the release will say that it is unverified."

RECORD_OUTPUTS = "Outputs recorded in training would confirm it."


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    fetcher: Fetcher
    level: Level
    bases: tuple[str, ...] = ()
    """Each `--base`, as typed. All but the last are adapters."""
    trust_remote_code: bool = False
    keeps_adapter: bool = False
    """Whether a release will hold the unmerged adapter. It only lets a route refuse that before a download."""

    @property
    def base(self) -> str | None:
        return self.bases[0] if self.bases else None


@dataclass(frozen=True)
class Question:
    """Asks a user at a terminal to confirm an assumption. The answer is in no recipe, so the assumption stays."""

    facts: str
    text: str
    advice: str
    """What to do if the answer is no."""


@dataclass(frozen=True, kw_only=True)
class ConvertedModel:
    """The model's lazy tensors and small files, known before any data moves. It is the same for every format."""

    family: str
    tensors: dict[str, LazyTensor]
    """The tensors before rounding. Computed ones are float32."""
    dtypes: dict[str, DType]
    """Each tensor's dtype in the source, which is the default for storing it."""
    files: dict[str, bytes]
    source_tensors: Collection[str]
    skipped: dict[str, str]
    """Source tensors that are left out, each with the name of its rule."""
    card: CardFacts
    loader_record: LoaderRecord
    """The main runtime, as the manifest names it."""
    reference: Reference
    runtimes: tuple[Runtime, ...]
    """The runtimes that verification compares with the reference model."""
    inferred: dict[str, object] = field(default_factory=dict)
    before_merge: dict[str, LazyTensor] = field(default_factory=dict)
    """The base's version of each tensor that an adapter changes."""
    earlier: "ConvertedModel | None" = None
    """The merge of the adapter that this one was trained on top of. The reference starts from it, so it is checked."""
    unmerge: "Callable[[ConvertedModel], ConvertedModel] | None" = None
    """For a PEFT adapter: takes this model, and returns the adapter itself. Raises if peft could not load that."""
    base_loader: Callable[[], LoadModel] | None = None
    """Returns the loader of the model that training started from, for scoring. It may download that model."""
    bert4torch_config: Path | None = None
    """The checkpoint's own, which only a safetensors release carries."""
    reproducible: bool = True
    assumptions: tuple[Assumption, ...] = ()
    """Guesses about how the model ran. Matching recorded outputs settles them."""
    caveats: tuple[Assumption, ...] = ()
    """Assumptions that recorded outputs cannot settle."""
    questions: tuple[Question, ...] = ()
    is_merged_into_original: bool = False
    """Whether an adapter that was trained on quantized weights is merged into the original ones."""
    allowance: float = 0.0
    """How far the outputs may be from recorded ones, where the base cannot be rebuilt exactly."""

    def __post_init__(self) -> None:
        used = {source for tensor in self.tensors.values() for source in tensor.sources}
        if left_over := sorted(set(self.source_tensors) - used - self.skipped.keys()):
            raise InputError(
                f"The {self.family} family has no place for {first_few(left_over)}. Leaving a tensor out could give "
                "a wrong model, so remove it from the checkpoint if it is of no use."
            )

    @property
    def count_of_earlier(self) -> int:
        return 1 + self.earlier.count_of_earlier if self.earlier else 0

    def stored(self, dtype: str | None) -> dict[str, LazyTensor]:
        return {
            name: cast(tensor, named(dtype) if dtype and is_float(tensor.dtype) else self.dtypes[name], name)
            for name, tensor in self.tensors.items()
        }


@dataclass(frozen=True)
class Variant:
    """Another way in which the model may have run in training."""

    flags: str
    converted: ConvertedModel


class Route(ABC):
    """One kind of source, with its files fetched. Only `converted` may start a framework."""

    families: ClassVar[tuple[str, ...]]
    """The first stands for whichever of them the source turns out to be."""
    description: ClassVar[str]
    extra: ClassVar[str]
    recipe_keys: ClassVar[frozenset[str]]
    """The keys that only this route reads."""

    fetched: dict[Role, FetchedSource]
    runs_source_code = False
    """Whether `--trust-remote-code` changes what is built."""

    @abstractmethod
    def __init__(self, request: Request, source: OpenedSource) -> None: ...

    @staticmethod
    @abstractmethod
    def recognises(tree: Tree) -> bool: ...

    @staticmethod
    @abstractmethod
    def require_extras(level: Level) -> None: ...

    @staticmethod
    def implied_source(recipe: Recipe) -> Source | None:
        """Returns the source of a recipe that names its weights without saying where they are, or None."""
        return None

    @staticmethod
    def release_name(request: Request, tree: Tree) -> tuple[str, bool] | None:
        """Returns a better name than the source's, and whether it may be stored because no local path went into it."""
        return None

    @abstractmethod
    def plan(self) -> ConvertedModel: ...

    def named_repos(self) -> list[str]:
        """Returns what the source's own files name as its base, which may be another place than the one in use."""
        return []

    def variants(self) -> Iterator[Variant]:
        """Yields what to try when the converted model is not the trained model, the likeliest first."""
        yield from ()


def given_base(request: Request, revisions: Mapping[str, str | None]) -> tuple[Source, Path | None] | None:
    """Returns the user's base, if any, and a local copy to read instead. `revisions` are the checkpoint's pins."""
    stated = request.recipe.base
    if not request.base:
        return (stated, None) if stated.place else None
    path = Path(request.base).expanduser()
    if path.exists():
        return (stated if stated.files else Source()), path
    repo, revision = split_revision(without_hub_address(request.base))
    if not is_hub_id(repo):
        raise InputError(f"--base {request.base} is not a folder here, nor a Hub id. Check the path.")
    if repo == stated.hub and revision in (None, stated.revision):
        return stated, None
    return Source(hub=repo, revision=revision or revisions.get(repo), files=stated.files), None


def is_hub_id(text: str) -> bool:
    return not spelled_as_path(text) and (is_repo_id(text) or is_name(text))
