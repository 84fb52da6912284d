"""The files of a release that are no part of its model: those of `include`, and the adapter itself."""

import shutil
from collections.abc import Collection
from pathlib import Path

from hubtool.checkpoints.recording import RECORDING_NAMES
from hubtool.checkpoints.tree import FetchedTree
from hubtool.checkpoints.weights import is_loaded_as_weights
from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.progress import Advance
from hubtool.formats.files import PlannedFile, WrittenFile, small_file
from hubtool.models.side_files import carried_paths, content_of
from hubtool.models.tokenizer_files import code_files
from hubtool.pipeline.job import Job
from hubtool.recipes.include import included_paths
from hubtool.release.file_kinds import holds_weights, is_loaded_as_settings, is_read_by_runtime
from hubtool.release.manifest import CARD_NAME, MANIFEST_NAME, FileRecord
from hubtool.routes.adapter.as_adapter import adapter_config_naming
from hubtool.routes.base import Route

_ADAPTER_CONFIG = "adapter_config.json"
_MAY_BE_REPLACED = ("license", "notice", "use_policy")


def further_files(job: Job, route: Route, built: Collection[str]) -> list[PlannedFile]:
    """Returns the files to add to those that the format has `built`. Raises if one would change the model."""
    files = _adapter_files(route) if job.recipe.include_adapter else []
    taken = {name.lower() for name in (*built, *(file.name for file in files), MANIFEST_NAME)}
    for name, path in included_paths(job.recipe, is_release=job.fetcher.from_manifest).items():
        if name.lower() == CARD_NAME.lower():
            raise InputError(f"include: {name} is the card. Leave it out, and name it in card.body.")
        if name.lower() in taken and not (name in built and name.lower().startswith(_MAY_BE_REPLACED)):
            raise InputError(f"include: {name} would replace a file of the release. Leave it out.")
        if path.name in RECORDING_NAMES:
            raise InputError(f"include: {name} may hold training data, and is never published. Leave it out.")
        if is_read_by_runtime(name, job.recipe.format) and not job.fetcher.from_manifest:  # earlier versions took some
            raise InputError(
                f"include: a runtime could load {name} as the model, and it is not verified. Leave it out, and "
                "publish it in a repo of its own."
            )
        if is_loaded_as_weights(name.lower()) or is_loaded_as_settings(name.lower()):
            raise InputError(f"include: loaders would read {name} as a part of the model. Put it in a folder.")
        files.append(_copy(name, path, job.recipe.included.files.get(name)))
    return files


def _adapter_files(route: Route) -> list[PlannedFile]:
    source, base = route.fetched["source"], route.fetched["base"].origin
    # peft records wherever the base was loaded from, which may be a local path.
    weights = [name for name in source.paths if holds_weights(name) and name not in RECORDING_NAMES and "/" not in name]
    small = carried_paths({}, source.paths) | FetchedTree(source.paths).fetch({"config.json"} & source.paths.keys())
    code = code_files(FetchedTree(small))
    contents = dict(content_of(name, path) for name, path in small.items() if name in code or not name.endswith(".py"))
    contents[_ADAPTER_CONFIG] = adapter_config_naming(source.paths[_ADAPTER_CONFIG], base)
    return [
        *(small_file(f"adapter/{name}", content) for name, content in contents.items()),
        *(_copy(f"adapter/{name}", source.paths[name], source.record.files[name]) for name in weights),
    ]


def _copy(name: str, source: Path, sha256: str | None) -> PlannedFile:
    def write(path: Path, advance: Advance) -> WrittenFile:
        shutil.copyfile(source, path)
        record = FileRecord.of(path)
        if record.sha256 != sha256:
            raise CheckFailed(f"{source} changed during the build. Run the command again.")
        advance(record.size)
        return WrittenFile(record)

    return PlannedFile(name=name, size=source.stat().st_size, write=write)
