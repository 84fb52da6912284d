"""`export`: a release in an older form, as per-layer text or as a torch pickle."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hubtool.checkpoints.torch_pickle import save_as_pickle
from hubtool.checkpoints.weights import is_loaded_as_weights, read_folder
from hubtool.common import extras
from hubtool.common.cores import core_count
from hubtool.common.errors import InputError, first_few
from hubtool.common.progress import step
from hubtool.common.resources import require_disk
from hubtool.common.staging import staged
from hubtool.common.workers import TORCH
from hubtool.destinations.folder import refuse_to_overwrite
from hubtool.destinations.listing import Release, is_release_folder, list_folder, raise_faults
from hubtool.formats import layer_text
from hubtool.hub.names import as_hub_id
from hubtool.pipeline.build import build_in_scratch
from hubtool.pipeline.job import fetch, paths_of, recipe_file, recipe_for, require_tools, resolve, workspace
from hubtool.pipeline.options import DEFAULTS, Options, overrides_in
from hubtool.pipeline.releases import find_release
from hubtool.recipes.sources import Fetcher
from hubtool.release.manifest import CARD_NAME, MANIFEST_NAME
from hubtool.routes.image.resnet_layers import text_files
from hubtool.tensors.lazy import LazyTensor, from_array

_BYTES_PER_LINE = 26
_MOST_WRITERS = 4
_PICKLE_NAME = "pytorch_model.bin"
_ONLY_RESNETS = "The text format describes torchvision's ResNets only. Use --format torch."


@dataclass(frozen=True)
class Exported:
    path: Path
    format: str
    files: list[str]
    size: int


def export(
    what: str | Path,
    out: str | Path,
    *,
    format: Literal["text", "torch"],
    compact: bool = False,
    options: Options = DEFAULTS,
    force: bool = False,
) -> Exported:
    """Exports a release. A recipe or a checkpoint is built and verified first."""
    if format not in ("text", "torch") or (compact and format != "text"):
        raise InputError("Use --format text, with or without --compact, or --format torch.")
    if format == "torch":
        extras.require("torch", ("torch",), "Writing pytorch_model.bin")
    with workspace(replace(options, max_disk=None)) as fetcher, staged(Path(out).expanduser()) as stage:
        present = list_folder(stage.target)
        if MANIFEST_NAME in present.sizes:
            raise InputError(f"{out} is a release, and an export would overwrite its files. Choose another folder.")
        if present.sizes and not force:
            raise InputError(
                f"{out} already holds {first_few(present.sizes, 2)}. Choose an empty folder, or use --force."
            )
        if format == "torch" and (
            others := [n for n in present.sizes if is_loaded_as_weights(n) and n != _PICKLE_NAME]
        ):
            raise InputError(
                f"{out} holds {first_few(others)}, which loaders would read in place of the export. Choose another "
                "folder."
            )
        release = _release_of(what, stage.target, options, fetcher, needs_resnet=format == "text")
        if format == "text":
            _write_text(release, stage.folder, compact)
        else:
            _write_torch(release, stage.folder)
        sizes = list_folder(stage.folder).sizes
        stage.commit()
    return Exported(stage.target, format, sorted(sizes), sum(sizes.values()))


def _release_of(what: str | Path, target: Path, options: Options, fetcher: Fetcher, *, needs_resnet: bool) -> Release:
    if not recipe_file(what) and (as_hub_id(what) or is_release_folder(Path(what).expanduser())):
        found = find_release(what, None, offline=options.offline)
        if MANIFEST_NAME in found.listing.sizes:
            if overrides_in(options):
                raise InputError(f"{what} is a finished release, so build options cannot change it. Leave them out.")
            manifest = found.listing.require_manifest()
            faults = {name: how for name, how in found.listing.faults_in_copy(manifest).items() if name != CARD_NAME}
            raise_faults(str(what), faults, "Build or pull the release again.")
            return Release(found.local_folder([MANIFEST_NAME, *manifest.files.keys() - {CARD_NAME}]), manifest)
    job = resolve(recipe_for(what, options), options, fetcher)
    if needs_resnet and "torchvision" not in job.route.families:
        raise InputError(_ONLY_RESNETS)
    require_tools(job)
    refuse_to_overwrite(paths_of(fetch(job)), target)
    return build_in_scratch(job)


def _write_text(release: Release, folder: Path, compact: bool) -> None:
    arch = str(release.manifest.inferred.get("arch", ""))
    if not arch.isidentifier():
        raise InputError(_ONLY_RESNETS)
    parts = text_files(arch, read_folder(release.folder))
    tensors = {name: part if isinstance(part, LazyTensor) else from_array(part) for name, part in parts.items()}
    require_disk(folder, _BYTES_PER_LINE * sum(tensor.size for tensor in tensors.values()), "The text export")
    as_text = layer_text.compact_text if compact else layer_text.full_text
    with step("Converting the weights to text", sum(tensor.nbytes for tensor in tensors.values())) as advance:

        def write(name: str) -> None:
            with (folder / name).open("wb") as file:
                for block in tensors[name].blocks():
                    file.writelines(as_text(block))
                    advance(block.nbytes)

        pool = ThreadPoolExecutor(min(core_count(), _MOST_WRITERS))
        try:
            list(pool.map(write, sorted(tensors, key=lambda name: -tensors[name].size)))
        finally:
            pool.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt), cancel_futures=True)


def _write_torch(release: Release, folder: Path) -> None:
    files = release.manifest.files
    # Weights in a subfolder, such as an included adapter's, are not shards, and are copied as they are.
    shards = [name for name in sorted(files) if is_loaded_as_weights(name) and name.endswith(".safetensors")]
    if not shards:
        raise InputError(f"Only a safetensors release can be exported as {_PICKLE_NAME}. Pass one, or the checkpoint.")
    require_disk(folder, sum(record.size for record in files.values()), "The export")
    for name in files:
        if not is_loaded_as_weights(name) and name != CARD_NAME:  # the card describes the safetensors
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(release.folder / name, folder / name)
    with step("Writing pytorch_model.bin"):
        TORCH.call(save_as_pickle, [(release.folder / name).absolute() for name in shards], folder / _PICKLE_NAME)
