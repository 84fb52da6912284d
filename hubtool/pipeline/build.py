"""Plans, writes, verifies and describes one release."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from hubtool.formats.safetensors_writer import write_weights
from hubtool.pipeline.check import Report, prepare_gate, recorded, run_gate, unmeasured
from hubtool.pipeline.job import Job
from hubtool.release.card import card_metadata, render_card
from hubtool.release.finished import Release
from hubtool.release.folder import FolderDestination
from hubtool.release.holdings import Change, Holdings
from hubtool.release.manifest import CARD_NAME, FORMAT, MANIFEST_NAME, FileRecord, Manifest, Verification
from hubtool.runtime.errors import first_few
from hubtool.runtime.files import write_file
from hubtool.runtime.progress import log, step
from hubtool.runtime.resources import require_disk
from hubtool.runtime.staging import staged
from hubtool.runtime.version import __version__


@dataclass(frozen=True)
class Built:
    release: Release
    report: Report
    is_new: bool = True


def build(job: Job, folder: Path, claimed: Verification | None = None) -> Built:
    """Fills the empty `folder`. With `claimed`, the gate is not run, and that record is written in its place."""
    plan, level = job.route.plan(), "none" if claimed else job.options.verify
    recipe = job.recipe
    for rule in sorted(set(plan.skipped.values())):
        log.info(f"Leaving out ({rule}): {first_few((name for name, why in plan.skipped.items() if why == rule), 2)}")
    prepare_gate(plan, level)
    tensors = plan.stored(recipe.dtype)
    size = sum(tensor.nbytes for tensor in tensors.values())
    require_disk(folder, size + sum(map(len, plan.files.values())), "The release")
    with step("Writing weights", size) as advance:
        hashes = write_weights(folder, tensors, recipe.max_shard_size, advance)

    def add(name: str, content: bytes) -> None:
        write_file(folder, name, content)
        hashes[name] = hashlib.sha256(content).hexdigest()

    for name, content in plan.files.items():
        add(name, content)
    report = run_gate(plan, folder, level, job.fetcher.scratch, is_ours=True)
    verification, sources = claimed or recorded(report), job.sources()
    add(CARD_NAME, render_card(plan.card, recipe, sources, verification, plan.reproducible).encode())
    manifest = Manifest(
        format=FORMAT,
        hubtool=__version__,
        family=plan.family,
        recipe=recipe.stated(),
        inferred=plan.inferred,
        sources=sources,
        skipped=Counter(plan.skipped.values()),
        license=card_metadata(plan.card, recipe).get("license"),
        reproducible=plan.reproducible,
        verification=verification,
        loader=plan.loader,
        files={name: FileRecord(size=(folder / name).stat().st_size, sha256=sha) for name, sha in hashes.items()},
    )
    write_file(folder, MANIFEST_NAME, manifest.to_bytes())
    return Built(Release(folder, manifest), report)


def is_up_to_date(job: Job, holdings: Holdings) -> bool:
    manifest = holdings.manifest
    return bool(manifest and job.would_build(manifest) and all(holdings.has(*item) for item in manifest.files.items()))


def as_found(folder: Path, manifest: Manifest) -> Built:
    return Built(Release(folder, manifest), unmeasured(manifest.verification), is_new=False)


def build_in_place(
    job: Job, target: Path, *, force: bool, rebuild: bool = False, dry_run: bool = False
) -> tuple[Built, list[Change]]:
    """Builds beside `target` and swaps it in, unless `target` already is this release."""
    with staged(target) as stage:
        destination = FolderDestination(stage, force=force)
        destination.changes({})
        job.require_extras()
        job.refuse_to_overwrite_sources(stage.target)
        if not rebuild and is_up_to_date(job, destination.holdings):
            log.info("The last build is up to date")
            return as_found(stage.target, destination.holdings.require_manifest()), []
        built = build(job, stage.folder)
        changes = destination.changes(built.release.files)
        if not dry_run:
            destination.commit(changes)
        return Built(Release(stage.target, built.release.manifest), built.report), changes
