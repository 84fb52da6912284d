"""Fits a build into its disk budget, and says what it needs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from hubtool.formats.base import Format
from hubtool.formats.safetensors import Safetensors
from hubtool.gate.prove import Gate, memory_to_verify
from hubtool.gate.rounding import sampled_rows
from hubtool.pipeline.further_files import further_files
from hubtool.pipeline.job import Job, pins_of
from hubtool.pipeline.options import Options
from hubtool.recipes.schema import Recipe
from hubtool.recipes.sources import Fetcher
from hubtool.recipes.streams import Streams, streams_within
from hubtool.release.card.render import render_card
from hubtool.release.destination import Destination
from hubtool.release.holdings import Change
from hubtool.release.manifest import LoaderRecord
from hubtool.release.outlet import Outlet
from hubtool.release.verification import Verification
from hubtool.routes.base import Plan, Route
from hubtool.runtime.budget import as_flag
from hubtool.runtime.errors import InputError
from hubtool.runtime.progress import log
from hubtool.runtime.text import format_size, parse_size

# The writer's blocks, and Xet's buffers as `hub.xet` bounds them.
_WORKING_BYTES = 900_000_000
_MOST_DOWNLOADS = 3
_CARD_AND_MANIFEST_BYTES, _INDEX_BYTES_PER_TENSOR = 50_000, 200


@dataclass(frozen=True)
class Needs:
    """In bytes. Memory is an estimate; the others are bounds."""

    streams: bool
    disk: int
    memory: int
    download_at_least: int
    download_at_most: int
    upload: int


@dataclass
class NotBuilt(Exception):
    """Ends the dry run of a streamed build, which would take all of its traffic and leave nothing to reuse."""

    needs: Needs
    changes: list[Change]
    loader: LoaderRecord


@contextmanager
def within_budget(fetcher: Fetcher, options: Options) -> Iterator[Fetcher]:
    try:
        limit = None if options.max_disk is None else parse_size(str(options.max_disk))
    except ValueError as error:
        raise InputError(f"--max-disk: {error}.") from None
    with streams_within(limit, fetcher.scratch) as streams:
        yield replace(fetcher, streams=streams)


def expect_release(fetcher: Fetcher, recipe: Recipe, *, is_written: bool = True) -> None:
    """Tells the fetcher how much room to leave beside a source's weights, before their type is known."""
    if streams := fetcher.streams:
        growth = 2 if recipe.dtype == "float32" else 1
        streams.growth = (growth if is_written else 0) if recipe.format == "safetensors" else None


def make_room(job: Job, route: Route, output: Format, destination: Destination) -> Needs | None:
    """Sets the output and the destination to stream if they must, or refuses."""
    if (streams := job.fetcher.streams) is None:
        return None
    streams.charge_for_scratch()
    budget, plan = streams.budget, output.plan
    described = _CARD_AND_MANIFEST_BYTES + sum(
        path.stat().st_size for path in further_files(job, route, plan.files).values()
    )
    on_disk = output.size + described
    shards = output.shard_sizes() if isinstance(output, Safetensors) else {}
    must_stream = bool(shards) and on_disk + streams.size > budget.left
    if must_stream and isinstance(output, Safetensors) and isinstance(destination, Outlet):
        index = _INDEX_BYTES_PER_TENSOR * len(plan.tensors)
        small, largest = described + index + sum(map(len, plan.files.values())), max(shards.values())
        spare = budget.left - streams.least_room - small
        way_out = "" if job.fetcher.from_manifest else _smaller_shards(output, spare)
        budget.require(streams.least_room + small + largest, "Streaming this release", way_out)
        overlapping = len(shards) > 1 and 2 * largest <= spare
        on_disk = small + (2 * largest if overlapping else largest)
        output.stream(room=on_disk, for_the_gate=job.options.verify != "none")
        draft = render_card(output.card, job.recipe, pins_of(route), Verification("none"), plan.reproducible)
        destination.stream(shards, draft, overlapping=overlapping)
    else:
        must_stream = False
        on_disk += output.scratch_size(job.options.verify)
        budget.require(streams.least_room + on_disk, "This build")
    room = min(budget.left - on_disk, streams.size)
    streams.share_out(room)
    needs = Needs(
        streams=must_stream or bool(streams.windows),
        disk=budget.spent + room + on_disk,
        memory=_WORKING_BYTES + memory_to_verify(job.options.verify, output.plan.truth),
        download_at_least=streams.downloaded + streams.size,
        download_at_most=streams.downloaded + streams.size * (1 if room == streams.size else _MOST_DOWNLOADS),
        upload=output.size if isinstance(destination, Outlet) else 0,
    )
    if needs.streams:
        log.info(f"Sources and release do not fit together, so they are streamed through {format_size(needs.disk)}")
    if must_stream and isinstance(destination, Outlet) and destination.dry_run:
        sizes = shards | {name: len(content) for name, content in output.plan.files.items()}
        present = destination.holdings.sizes
        changes = [Change("change" if name in present else "add", name, sizes[name]) for name in sorted(sizes)]
        raise NotBuilt(needs, changes, output.loader_record)
    return needs


def _smaller_shards(output: Safetensors, spare: int) -> str:
    """A shard is larger than its limit by its header, and a tensor that is over the limit gets a shard of its own."""
    limit = spare - spare // 50
    while limit > 0 and max(output.shard_sizes(parse_size(as_flag(limit))).values()) > spare:
        limit -= spare // 10 + 1
    return f"write smaller shards with --max-shard-size {as_flag(limit)}" if limit > 0 else ""


@contextmanager
def sharing_downloads(streams: Streams | None, plan: Plan, gate: Gate) -> Iterator[None]:
    """Around the writing of a release, whose source the truth reads at the same time."""
    read = {source for tensor in plan.tensors.values() for source in tensor.sources}
    with ExitStack() as stack:
        for window in streams.windows if streams else ():
            window.keep_first(_sample_of(plan))
            stack.enter_context(window.read_in_step(read, lambda: bool(gate.running and not gate.running.done())))
        yield
    if streams:
        streams.check_the_rest()


@contextmanager
def reading_only(streams: Streams | None, plan: Plan | None = None) -> Iterator[None]:
    """Around a check of a release, which writes nothing."""
    if streams:
        streams.charge_for_scratch()
        streams.budget.require(streams.least_room, "Streaming these weights, one shard at a time,")
        streams.share_out(streams.budget.left)
        for window in streams.windows:
            window.keep_first(_sample_of(plan) if plan else {})
    yield
    if streams:
        streams.check_the_rest()


def _sample_of(plan: Plan) -> dict[str, int]:
    """How many of each source tensor's first bytes are read again at the end, to measure what rounding lost."""
    return {
        source: rows * plan.before[name].width * plan.before[name].dtype.itemsize
        for name, rows in sampled_rows(plan.before).items()
        for source in plan.before[name].sources
    }
