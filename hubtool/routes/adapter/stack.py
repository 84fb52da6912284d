"""An adapter that was trained on top of another: the earlier one's merge, not yet rounded, is its base."""

import tempfile
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from hubtool.checkpoints.accounting import advice_to_ignore
from hubtool.checkpoints.tree import Tree, fetch_one
from hubtool.common.errors import HubError, InputError
from hubtool.common.files import write_files
from hubtool.recipes.schema import Source
from hubtool.recipes.sources import FetchedSource
from hubtool.release.checks import Assumption
from hubtool.release.manifest import MANIFEST_NAME, read_manifest
from hubtool.routes.adapter.saved.run import Run
from hubtool.routes.adapter.saved.sources import BaseFiles
from hubtool.routes.adapter.trainers.table import first_answer
from hubtool.routes.base import ConvertedModel, Request
from hubtool.routes.language import is_about_language


def request_for_earlier(request: Request) -> Request:
    """Returns the request for the adapter below. The recipe's class, labels and quantization are the last adapter's."""
    recipe = request.recipe
    if request.keeps_adapter or recipe.include_adapter:
        raise InputError(
            "The base is an adapter too, and peft would load this one without it. Publish the earlier one merged, and "
            "pass its Hub id with --base. Or publish only the merge of both, without adapter in --format, and without "
            "include_adapter."
        )
    changes = {
        "source": recipe.base,
        "base": recipe.base.base or Source(),
        "config": {key: value for key, value in recipe.config.items() if key != "architectures"},
        "base_quantization": "none" if recipe.base_quantization == "none" else None,
        **dict.fromkeys(("labels", "merge_into")),
    }
    return replace(request, recipe=recipe.model_copy(update=changes), bases=request.bases[1:])


def refuse_missing_adapters(run: Run, count_below: int) -> None:
    """Raises if the run's files name more earlier adapters than its base has."""
    path, names = first_answer(run, lambda trainer: trainer.earlier_adapters(run)) or (Path(), [])
    if len(names) > count_below:
        flags = " ".join(f"--base {name}" for name in (*reversed(names), "BASE"))
        raise InputError(
            f"{path} says that training started from the base with {', '.join(names)} merged into it. Pass each of "
            f"them, the nearest first: {flags}\nIf the base has them merged already: {advice_to_ignore([path.name])}"
        )


def refuse_to_merge_twice(adapter: FetchedSource, weights: str, base: Tree) -> None:
    """Raises if the base is a release that has this very adapter merged into it."""
    try:
        manifest = read_manifest(fetch_one(base, MANIFEST_NAME)) if MANIFEST_NAME in base.names else None
    except (InputError, HubError):  # a build needs no manifest of its base, and offline there may be none
        return
    if manifest is None or not {"source", "base"} <= manifest.sources.keys():
        return
    *merged, first = manifest.sources["source"], *manifest.sources["base"].with_its_bases()
    if any(adapter.record.files[weights] in source.files.values() for source in merged):
        place = f"{first.hub}@{first.revision}" if first.hub else "PATH"
        raise InputError(
            f"The base {base.label} has this adapter merged into it already. Pass the model that it was trained on: "
            f"--base {place}"
        )


def assumptions_of_a_first_adapter(run: Run) -> tuple[Assumption, ...]:
    """Returns the assumption that no adapter came before, where the method of training suggests that one did."""
    stage = first_answer(run, lambda trainer: trainer.later_stage(run))
    text = f"this {stage} run started from the base as it is, with no earlier adapter merged into it"
    return (
        (Assumption(text, "If there was one, pass it with --base. Outputs recorded in training would confirm it."),)
        if stage
        else ()
    )


def merge_as_base(earlier: ConvertedModel, first_base: BaseFiles, scratch: Path) -> BaseFiles:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    write_files(folder, earlier.files)
    card = {name: path for name, path in first_base.files.items() if name == "README.md"}  # for its licence
    # Two adapters have the same keys, so the earlier one's are dropped from the accounts.
    tensors = {
        name: replace(tensor, sources=frozenset({name, *(key for key in tensor.sources if key in first_base.tensors)}))
        for name, tensor in earlier.tensors.items()
    }
    files = {name: folder / name for name in earlier.files} | card
    return BaseFiles(tensors=tensors, files=files, hub_id=first_base.hub_id, dtypes=earlier.dtypes)


def on_top_of(earlier: ConvertedModel, converted: ConvertedModel) -> ConvertedModel:
    """Returns the model with the earlier one's assumptions, and with the first base as the model before fine-tuning."""
    originals = {id(earlier.tensors[name].origin): tensor for name, tensor in earlier.before_merge.items()}
    before = dict(converted.before_merge)
    for name, tensor in converted.tensors.items():
        if original := originals.get(id(before.get(name, tensor).origin)):
            before[name] = original
    return replace(
        converted,
        earlier=earlier,
        before_merge=before,
        reproducible=converted.reproducible and earlier.reproducible,
        assumptions=tuple(dict.fromkeys((*converted.assumptions, *earlier.assumptions))),
        caveats=tuple(dict.fromkeys((*converted.caveats, *filterfalse(is_about_language, earlier.caveats)))),
        allowance=max(converted.allowance, earlier.allowance),
    )
