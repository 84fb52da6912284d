"""What the gate expects of a release's tokenizer, and the loader that may run the one that hubtool ships."""

from dataclasses import dataclass
from typing import Any

from hubtool.gate.pieces import Candidate
from hubtool.loaders.transformers import TransformersLoader
from hubtool.models.behaviour import AWKWARD_TEXTS, TOKEN_IDS, VOCABULARY
from hubtool.routes.tensorflow.shipped_code import has_code_to_run


@dataclass(frozen=True)
class ExpectedIds:
    tokens: list[str] | None = None
    """The source's vocabulary, in the order of its ids."""
    sample: tuple[str, list[int]] | None = None

    @property
    def texts(self) -> tuple[str, ...]:
        return self.sample[:1] if self.sample else AWKWARD_TEXTS if self.tokens else ()

    def facts(self) -> dict[str, Any]:
        if self.sample:
            return {TOKEN_IDS: dict([self.sample])}
        last_line, ids = {token: line for line, token in enumerate(self.tokens or ())}, {}
        for line, token in enumerate(self.tokens or ()):
            if last_line[token] != line:
                break  # libraries disagree on the ids from a repeated token on
            ids[token] = line
        return {VOCABULARY: ids} if ids else {}


@dataclass(frozen=True)
class WithShippedTokenizer(TransformersLoader):
    trusted: bool = False
    """Whether the user vouches for code that is not hubtool's own."""

    def runs_tokenizer_code(self, candidate: Candidate) -> bool:
        return has_code_to_run(candidate.folder, "tokenizer_config.json", trusted=self.trusted)
