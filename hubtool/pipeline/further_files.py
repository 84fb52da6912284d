"""The files of a release that are no part of its model: those of `include`, and the adapter itself."""

import shutil
from collections.abc import Collection
from pathlib import Path

from hubtool.formats.base import write_small_file
from hubtool.pipeline.job import Job
from hubtool.recipes.include import included_paths
from hubtool.release.card.carried import STATE_NAME
from hubtool.release.manifest import CARD_NAME, MANIFEST_NAME, FileRecord
from hubtool.release.strays import is_loaded
from hubtool.routes.base import Route
from hubtool.runtime.errors import CheckFailed, InputError
from hubtool.runtime.files import json_bytes, read_json
from hubtool.runtime.resources import require_disk

_ADAPTER_CONFIG = "adapter/adapter_config.json"
_MAY_BE_REPLACED = ("license", "notice", "use_policy")


def further_files(job: Job, route: Route, built: Collection[str]) -> dict[str, Path]:
    """By name in the release. `built` are its other files. No gate has seen these, so none may change the model."""
    paths = included_paths(job.recipe, is_release=job.fetcher.from_manifest)
    adapter = route.taken["source"].paths if job.recipe.include_adapter else {}
    adapter = {f"adapter/{name}": path for name, path in adapter.items() if name not in (CARD_NAME, STATE_NAME)}
    taken = {name.lower() for name in (*built, *adapter, MANIFEST_NAME)}
    for name in paths:
        if name.lower() == CARD_NAME.lower():
            raise InputError(f"include: {name} is the card. Leave it out, and name it in card.body.")
        if name.lower() in taken and not (name in built and name.lower().startswith(_MAY_BE_REPLACED)):
            raise InputError(f"include: {name} would take the place of a file of the release. Leave it out.")
        if is_loaded(name.lower()):
            raise InputError(f"include: loaders would read {name} as a part of the model. Put it in a folder.")
    return paths | adapter


def write_further_files(job: Job, route: Route, folder: Path, built: Collection[str]) -> dict[str, FileRecord]:
    paths, records = further_files(job, route, built), {}
    pins = job.recipe.included.files
    if job.recipe.include_adapter:
        pins = pins | {f"adapter/{name}": sha256 for name, sha256 in route.taken["source"].record.files.items()}
    require_disk(folder, sum(path.stat().st_size for path in paths.values()), "The included files")
    for name, path in paths.items():
        (copy := folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
        records[name] = FileRecord.of(copy)
        if records[name].sha256 != pins.get(name):
            raise CheckFailed(f"{path} changed during the build. Run the command again.")
    if job.recipe.include_adapter:  # peft names the base by wherever it lay
        base = route.taken["base"].origin
        config = read_json(folder / _ADAPTER_CONFIG) | {"base_model_name_or_path": base.hub, "revision": base.revision}
        _, records[_ADAPTER_CONFIG] = write_small_file(folder, _ADAPTER_CONFIG, json_bytes(config, sort_keys=False))
    return records
