"""Works out whether, and how, the base was quantized in training: from flags, the recorder's notes and files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hubtool.checkpoints.accounting import is_ignored
from hubtool.checkpoints.recording import NotedQuantization, Notes
from hubtool.checkpoints.tree import LocalTree, Tree
from hubtool.models.run_folder import runs_above
from hubtool.recipes.schema import Recipe
from hubtool.routes.adapter.saved.config import AdapterConfig
from hubtool.routes.base import Request
from hubtool.runtime.errors import InputError

KINDS = ("nf4", "nf4-double", "fp4", "fp4-double", "int8")
_IN_A_NAME = re.compile(r"(?i)(?:[-_.](?:unsloth|bnb))*[-_.]([48]-?bit|gptq|awq|fp8).*")
# As axolotl and older versions of peft write it in a README, and LLaMA-Factory and ms-swift in their settings.
_MENTION = re.compile(
    r"""(?i)\b_?load_in_(?P<flag>[48])bit["']?\s*[:=]\s*true|\b(?:quantization_bit|quant_bits)["']?\s*:\s*["']?(?P<bits>[48])\b"""
    r"|\badapter:\s*qlora\b"
)
_RUN_FILES = re.compile(r"README\.md|[^/]*\.ya?ml|[^/]*(args|arguments|config|hparams)[^/]*\.json")


@dataclass(frozen=True)
class BaseQuantization:
    kind: str | None = None
    """How training quantized a full-precision base on loading it."""
    is_stored: bool = False
    """Whether the base's files are quantized already."""
    is_known: bool = True
    merges_into_original: bool = False
    noted: NotedQuantization | None = None

    @property
    def is_rebuilt(self) -> bool:
        """Whether hubtool quantizes a full-precision base again, to merge into that."""
        return bool(self.kind) and not self.merges_into_original


def base_quantization(
    request: Request, adapter: AdapterConfig, tree: Tree, notes: Notes | None, base: Tree, base_config: dict[str, Any]
) -> BaseQuantization:
    """Returns how to treat the base. Raises if the files show that it was quantized, and not how."""
    stated, into = request.recipe.base_quantization, request.recipe.merge_into
    if stored := base_config.get("quantization_config") or base_config.get("quantization"):
        _require_readable(stored, base.label, request.recipe)
        return BaseQuantization(is_stored=True)
    noted = notes.quantization if notes else None
    if stated or notes:
        kind = stated or (noted.kind if noted else "none")
        if kind not in ("none", *KINDS) and into != "original":
            raise _other_method(f"Training quantized the base with {kind}")
        if kind == "none":
            return BaseQuantization()
        return BaseQuantization(kind, merges_into_original=into == "original", noted=noted)
    in_name = _IN_A_NAME.search(adapter.base_model_name_or_path or "")
    mention = _mention_in(tree, request.recipe.ignore)
    # Releases from before 0.3.0 were all merged into the original weights, and their recipes do not say so.
    is_original = into == "original" or (into is None and bool(in_name or (mention and request.fetcher.from_manifest)))
    if is_original:
        return BaseQuantization(
            _kind_named(in_name[1]) if in_name else mention[1] if mention else "nf4", merges_into_original=True
        )
    if mention:
        raise InputError(
            f"{mention[0]} says that the base was quantized in training, so the adapter belongs on the quantized "
            f"weights. Say how, most likely with --base-quantization {mention[1]} (the others are "
            f"{', '.join(kind for kind in (*KINDS, 'none') if kind != mention[1])}). For the usual merge, which is "
            "not the trained model, pass --merge-into original."
        )
    if into == "trained":
        raise InputError(
            f"Nothing says how the base was quantized. Pass --base-quantization with one of {', '.join(KINDS)}."
        )
    return BaseQuantization(is_known=False)


def without_quantization_suffix(name: str) -> str:
    return _IN_A_NAME.sub("", name)


def _kind_named(word: str) -> str:
    """Returns the kind that a repo's name stands for. Unsloth's 4-bit repos are doubly quantized."""
    return {"4": "nf4-double", "8": "int8"}.get(word[0], word.lower())


def _require_readable(stored: object, label: str, recipe: Recipe) -> None:
    settings = stored if isinstance(stored, dict) else {}
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "another library")
    if method != "bitsandbytes":
        raise _other_method(f"The base {label} is quantized with {method}")
    if recipe.merge_into == "original" or recipe.base_quantization == "none":
        raise InputError(
            f"The base {label} is stored quantized, so it lacks the original weights. Pass the full-precision model "
            "that it was made from with --base."
        )


def _other_method(finding: str) -> InputError:
    return InputError(
        f"{finding}, and hubtool can rebuild only what bitsandbytes does. Pass the full-precision model with --base, "
        "and --merge-into original. That is near the trained model, and its card says that it is not the same."
    )


def _mention_in(tree: Tree, ignore: Sequence[str]) -> tuple[Path, str] | None:
    """Returns a file of the run that mentions loading in 4 or 8 bits, and the kind that it suggests."""
    names = [name for name in tree.names if _RUN_FILES.fullmatch(name) and not is_ignored(name, ignore)]
    paths = list(tree.fetch(names).values())
    if isinstance(tree, LocalTree) and not is_ignored("README.md", ignore):
        paths += [folder / "README.md" for folder in runs_above(tree.root.resolve())]
    for path in filter(Path.is_file, paths):
        text = path.read_text(encoding="utf-8", errors="replace")
        if found := _MENTION.search(text):
            if "8" in (found["flag"], found["bits"]):
                return path, "int8"
            kind = "fp4" if re.search(r"""quant(ization)?_type["']?\s*:\s*["']?fp4""", text) else "nf4"
            is_single = re.search(r"""(?i)double_quant(ization)?["']?\s*:\s*false""", text)
            return path, kind if is_single else f"{kind}-double"  # the default of all these trainers
    return None
