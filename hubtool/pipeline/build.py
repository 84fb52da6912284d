"""The build, from a resolved recipe to one commit: open the sources, plan, write, prove, describe and commit."""

from dataclasses import dataclass
from pathlib import Path

from hubtool.formats.base import Format
from hubtool.gate.prove import Gate, open_gate
from hubtool.pipeline.describe import check_description, describe
from hubtool.pipeline.job import Job, fetch, paths_of, require_tools
from hubtool.pipeline.keep_edits import commit_with_edits, would_change_card
from hubtool.pipeline.reuse import earlier_build, is_up_to_date, remember_build, was_built_here
from hubtool.pipeline.room import Needs, expect_release, make_room, sharing_downloads
from hubtool.release.destination import Destination, Landing
from hubtool.release.finished import Release
from hubtool.release.manifest import FileRecord, Manifest
from hubtool.release.outlet import InScratch
from hubtool.release.verification import Level, Verification
from hubtool.routes.base import Plan, Route
from hubtool.runtime.errors import first_few
from hubtool.runtime.progress import log
from hubtool.runtime.resources import require_disk


@dataclass(frozen=True)
class Delivered:
    manifest: Manifest
    verification: Verification
    landing: Landing
    built: bool = False
    needs: Needs | None = None


def build(job: Job, destination: Destination, *, reuse: bool = True, claimed: Verification | None = None) -> Delivered:
    """`job` is the resolved recipe. With `claimed`, the gate is not run, and that record is written in its place."""
    level = "none" if claimed else job.options.verify

    route = _open_sources(job, destination)
    if reuse and (delivered := _without_building(job, route, destination)):
        return delivered

    plan = route.plan()
    _say_what_is_left_out(plan)
    output = job.format(plan, job.recipe, job.fetcher.scratch)
    check_description(job, route, output, destination)
    needs = make_room(job, route, output, destination)

    folder = destination.begin(output.room)
    _require_scratch(output, level, folder)
    gate = open_gate(level, plan.truth, plan.tensors, plan.before)
    with sharing_downloads(job.fetcher.streams, plan, gate):
        files = _write(output, folder, destination, gate)

    verification = claimed or output.prove(gate, folder)

    release = describe(job, route, output, folder, files, verification)
    if not claimed:
        remember_build(release)

    landing = commit_with_edits(release, destination, verification, job.name)
    return Delivered(release.manifest, verification, landing, built=True, needs=needs)


def deliver(release: Release, destination: Destination, name: str = "") -> Delivered:
    """The last step alone, for a release that is finished."""
    verification = release.manifest.verification
    return Delivered(release.manifest, verification, commit_with_edits(release, destination, verification, name))


def build_in_scratch(job: Job, claimed: Verification | None = None) -> Release:
    """For commands that only read the release."""
    destination = InScratch(job.fetcher.scratch / "release")
    return Release(destination.folder, build(job, destination, reuse=False, claimed=claimed).manifest)


def _open_sources(job: Job, destination: Destination) -> Route:
    """What can be refused without them is refused first, since they may be a large download."""
    destination.refuse_to_lose_work()
    require_tools(job)
    expect_release(job.fetcher, job.recipe)
    route = fetch(job)
    destination.refuse_to_hold(paths_of(route))
    return route


def _without_building(job: Job, route: Route, destination: Destination) -> Delivered | None:
    """None unless the destination, or a folder that was built earlier, already holds this release."""
    is_believed = destination.guards_its_manifest or was_built_here(destination.holdings)
    if is_believed and is_up_to_date(job, route, destination.holdings):
        manifest = destination.holdings.require_manifest()
        if not would_change_card(manifest, destination, job.name):
            log.info("The last build is up to date")
            return Delivered(manifest, manifest.verification, destination.leave_as_it_is())
    if earlier := earlier_build(job, route, destination.earlier_builds(job.name)):
        return deliver(earlier, destination, job.name)
    return None


def _write(output: Format, folder: Path, destination: Destination, gate: Gate) -> dict[str, FileRecord]:
    files = {}
    for name, record in output.write(folder):
        files[name] = record
        gate.raise_if_source_failed()  # then the rest need not be written
        destination.put(name, record)
    return files


def _require_scratch(output: Format, level: Level, folder: Path) -> None:
    if size := output.scratch_size(level):
        shares_disk = folder.stat().st_dev == output.scratch.stat().st_dev
        require_disk(output.scratch, size + (output.size if shares_disk else 0), "This format, with its float32 copy,")


def _say_what_is_left_out(plan: Plan) -> None:
    for rule in sorted(set(plan.skipped.values())):
        log.info(f"Leaving out ({rule}): {first_few((name for name, why in plan.skipped.items() if why == rule), 2)}")
