"""The range cache and the disk plan alone, against files that the safetensors library wrote."""

import itertools
import random
import re
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.text import parse_size
from hubtool.hub.client import connect
from hubtool.hub.snapshot import open_snapshot
from hubtool.streaming.cached_rows import REQUESTS_FOLDER, CachedRows, take_requests
from hubtool.streaming.disk_plan import DiskLimit, SizedFile, SourceSizes, plan_disk
from hubtool.streaming.range_cache import RangeCache
from tests.support.hubs import upload_folder
from tests.support.plain import fixed_values
from tests.support.streams import bytes_under, downloaded, watching_disk

SHAPES = {"a": (128, 256), "b": (128, 256), "c": (256, 256), "norm": (64,)}
FOLDER = Path("cache")


@pytest.fixture
def source(repo, hub):
    """Four shards on the Hub, of one layer each."""
    Path("base").mkdir()
    arrays = {}
    for layer in range(4):
        shard = {f"layers.{layer}.{name}": fixed_values(f"{repo}{layer}{name}", *SHAPES[name]) for name in SHAPES}
        save_file(shard, f"base/{layer}.safetensors")
        arrays |= shard
    upload_folder(repo, "base")
    snapshot = open_snapshot(connect(), repo, None)
    hub.log.clear()
    names = [name for name in snapshot.names if name.endswith(".safetensors")]
    return SimpleNamespace(arrays=arrays, open=lambda: RangeCache(snapshot, names, FOLDER.absolute()))


def tensors_of(cache):
    return {name: tensor for tensors in cache.tensors.values() for name, tensor in tensors.items()}


def read_all(tensors):
    return {name: tensors[name].whole() for name in sorted(tensors)}


def test_reading_in_order_downloads_each_byte_once(source, hub, repo):
    with (
        watching_disk(FOLDER, 0.002) as seen,
        source.open() as cache,
        cache.shared_by_writer(source.arrays, model_is_running=lambda: False),
    ):
        np.testing.assert_equal(read_all(tensors_of(cache)), source.arrays)
    assert 0 < seen.peak <= cache.min_capacity < cache.size / 2 and downloaded(hub, repo) == (1, 1)


def test_the_writer_does_not_wait_for_a_model_that_read_its_ranges_earlier(source):
    with source.open() as cache, ProcessPoolExecutor(1, get_context("spawn")) as model, ThreadPoolExecutor(1) as writer:
        first, second = cache.tensors["0.safetensors"], cache.tensors["1.safetensors"]
        model.submit(read_all, first).result()
        with cache.shared_by_writer(first | second, model_is_running=lambda: True):
            read = writer.submit(read_all, first | second).result(timeout=60)
    np.testing.assert_equal(read, {name: source.arrays[name] for name in first | second})


def test_any_order_gives_the_right_rows_within_the_capacity(source):
    draw = random.Random(0)
    with source.open() as cache:
        for name in draw.choices(sorted(source.arrays), k=10):
            array = source.arrays[name]
            start, stop = sorted(draw.sample(range(len(array) + 1), 2))
            rows = tensors_of(cache)[name].read_rows(start, stop)
            assert np.array_equal(rows.ravel(), array[start:stop].ravel()) and bytes_under(FOLDER) <= cache.min_capacity


def test_a_cache_that_fits_everything_evicts_nothing(source, hub, repo):
    with source.open() as cache:
        cache.resize(cache.size)
        for _ in range(2):
            read_all(tensors_of(cache))
    assert downloaded(hub, repo) == (1, 1)


def test_writer_and_model_share_their_downloads(source, hub, repo):
    with source.open() as cache, ProcessPoolExecutor(1, get_context("spawn")) as worker:
        model = worker.submit(read_all, tensors := tensors_of(cache))
        with cache.shared_by_writer(tensors, lambda: not model.done()):
            np.testing.assert_equal(read_all(tensors), source.arrays)
        np.testing.assert_equal(model.result(), source.arrays)
    assert downloaded(hub, repo)[1] < 1.5


def test_requests_are_taken_in_the_order_of_reading():
    (FOLDER / REQUESTS_FOLDER).mkdir(parents=True)
    for number in (30, 4, 12):
        (FOLDER / str(number)).write_bytes(b"x")
        CachedRows(FOLDER, number, (0, 1), np.dtype(np.uint8), 1).read(0, 1)
    assert [number for number, _ in take_requests(FOLDER)] == [30, 4, 12]


def test_a_range_that_changes_after_its_eviction_is_never_read(source, hub):
    with pytest.raises(CheckFailed, match="keeps arriving corrupt"), source.open() as cache:
        read_all(tensors := tensors_of(cache))
        hub.add_fault("GET", "/resolve/", action="corrupt", count=1000)
        np.testing.assert_equal(read_all(tensors), source.arrays)


def test_a_shard_that_nobody_reads_is_still_checked(source, hub):
    with pytest.raises(CheckFailed, match=r"3\.safetensors"), source.open() as cache:
        hub.add_fault("GET", "/resolve/.*3.safetensors", action="corrupt", count=1000)
        tensors_of(cache)["layers.0.a"].whole()
        cache.check_remaining()


@pytest.mark.parametrize("refusals", [3, None])
def test_a_file_that_cannot_be_deleted_is_retried_and_then_reported(refusals, source, monkeypatch):
    unlink, attempts = Path.unlink, itertools.count()

    def locked(path, **options):
        if path.parent.name == FOLDER.name and (refusals is None or next(attempts) < refusals):
            raise PermissionError(13, "Permission denied", str(path))
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", locked)
    if refusals:
        with source.open() as cache:
            np.testing.assert_equal(read_all(tensors_of(cache)), source.arrays)
    else:
        monkeypatch.setattr("hubtool.streaming.range_cache._SECONDS_TO_DELETE", 0.05)
        with pytest.raises(PermissionError), source.open() as cache:
            read_all(tensors_of(cache))


SIZES = st.integers(0, 10**6)


@given(st.lists(st.tuples(SIZES, st.booleans()), max_size=6), SIZES, SIZES, SIZES, st.integers(1, 10**7), st.booleans())
def test_a_disk_plan_fits_its_limit_or_names_one_that_does(sizes, on_disk, remote, scratch, limit, can_stream):
    files = [SizedFile(name=str(index), size=size, can_drop=can_drop) for index, (size, can_drop) in enumerate(sizes)]
    sources = SourceSizes(on_disk=on_disk, remote=remote, min_cache=remote // 3)
    try:
        disk = plan_disk(sources, files, DiskLimit(limit, True), can_stream=can_stream, scratch=scratch)
    except InputError as refusal:
        limit = parse_size(re.search(r"--max-disk (\d[\d.]*\w+)", str(refusal))[1])
        disk = plan_disk(sources, files, DiskLimit(limit, True), can_stream=can_stream, scratch=scratch)
    held, most = [], 0
    for file in files:  # as the destination writes and drops them
        being_sent = [each for each in held if each.name in disk.dropped][-1:] if disk.sends_while_writing else []
        held = [*(each for each in held if each.name not in disk.dropped), *being_sent, file]
        most = max(most, sum(each.size for each in held))
    assert most <= disk.folder_size and sources.min_cache <= disk.cache_size <= remote
    assert on_disk + scratch + disk.folder_size + disk.cache_size == disk.total <= limit
    assert disk.dropped <= {file.name for file in files if file.can_drop and can_stream}


def test_a_source_that_fits_beside_one_shard_is_kept_whole():
    files = [SizedFile(name=name, size=4 * 10**9, can_drop=True) for name in "ab"]
    sources = SourceSizes(remote=55 * 10**8, min_cache=10**9)
    assert plan_disk(sources, files, DiskLimit(10**10, True), can_stream=True).cache_size == sources.remote
