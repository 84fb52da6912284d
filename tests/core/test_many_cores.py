"""What hubtool does side by side on a large machine gives what one thread gives."""

import hashlib
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from hubtool.common import cores, hashing
from hubtool.formats.safetensors import exporter as safetensors
from hubtool.formats.safetensors import writer as safetensors_writer
from hubtool.tensors.lazy import from_array
from tests.support.plain import UNVERIFIED, editing_tensors, flip_last_byte, hashes, read_json, write_adapter

SHARDED = (*UNVERIFIED, "--max-shard-size", "20kB", "--dtype", "bfloat16")


@pytest.fixture
def use_cores(monkeypatch):
    def use(count):
        pool = ThreadPoolExecutor(max(1, count - 1))
        monkeypatch.setattr(cores, "core_count", lambda: count)
        monkeypatch.setattr(cores, "_pool", lambda: pool)

    return use


@pytest.mark.parametrize("use_dora", [False, True])
def test_bytes_do_not_depend_on_the_number_of_cores(use_dora, use_cores, cli, tmp_path, monkeypatch):
    adapter = write_adapter(tmp_path, width=96, use_dora=use_dora)
    use_cores(1)
    cli("convert", adapter, "--out", "one", *SHARDED)
    use_cores(16)
    monkeypatch.setattr("hubtool.tensors.lazy.BLOCK_ELEMENTS", 200)
    cli("convert", adapter, "--out", "many", *SHARDED)
    assert hashes("many") == hashes("one") and len(list(Path("many").glob("*.safetensors"))) > 4


def test_shards_are_written_at_the_same_time(use_cores, cli, tmp_path, monkeypatch):
    use_cores(8)
    both_started, write_shard = threading.Barrier(2), safetensors.write_shard

    def write_with_the_other(path, *rest):
        if path.name.startswith(("model-00001", "model-00002")):
            both_started.wait(60)
        return write_shard(path, *rest)

    monkeypatch.setattr(safetensors, "write_shard", write_with_the_other)
    cli("convert", write_adapter(tmp_path, width=96), "--out", "out", *SHARDED)
    cli("verify", "out", *UNVERIFIED)


def test_a_fault_in_one_shard_leaves_nothing(use_cores, cli, tmp_path):
    adapter = write_adapter(tmp_path, width=96)
    with editing_tensors(tmp_path / "base/model.safetensors") as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"] = np.full((96, 96), 1e6, np.float32)
    use_cores(16)
    Path("dist").mkdir()
    error = cli("convert", adapter, "--out", "dist/out", *SHARDED, "--dtype", "float16", code=2).err
    assert "up_proj.weight holds 1e+06" in error and not list(Path("dist").iterdir())


def test_threads_that_need_one_result_make_it_once():
    made, all_asking = [], threading.Barrier(8)
    cached = cores.cached_for_threads(per_file=2)(lambda key: made.append(key) or key.upper())

    def ask(key):
        all_asking.wait(60)
        return cached(key)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, "abababab")) == list("ABABABAB")
    assert sorted(made) == ["a", "b"]


def test_only_an_unchanged_base_is_not_hashed_again(adapter, cli, monkeypatch):
    base, trained = adapter.parent / "base/model.safetensors", adapter / "adapter_model.safetensors"
    hashed, hash_of = [], hashing.sha256_of
    monkeypatch.setattr(hashing, "_WORTH_REMEMBERING_BYTES", 0)
    monkeypatch.setattr(hashing, "sha256_of", lambda path, advance: hashed.append(path.resolve()) or hash_of(path))

    def files_hashed_by_build(out):
        hashed.clear()
        cli("convert", adapter, "--out", out, *UNVERIFIED)
        recorded = read_json(f"{out}/hubtool.json")["sources"]["base"]["files"][base.name]
        assert recorded == hashlib.sha256(base.read_bytes()).hexdigest()
        return {base, trained} & set(hashed)

    for path in (base, trained):
        os.utime(path, (0, 0))
    assert files_hashed_by_build("first") == {base, trained}
    assert files_hashed_by_build("second") == {trained}
    flip_last_byte(base)
    os.utime(base, (0, 0))  # as `cp -p` would leave it
    assert files_hashed_by_build("third") == {base, trained}


def test_each_item_runs_once_and_may_spread_work_of_its_own(use_cores):
    use_cores(2)
    done, all_running = [], threading.Barrier(2)

    def job(outer):
        all_running.wait(60)
        cores.for_each(lambda inner: done.extend(cores.on_every_core(f"{outer}{inner}".__add__, "xy")), "12")

    cores.for_each(job, "abcd")
    assert sorted(done) == [a + b + c for a in "abcd" for b in "12" for c in "xy"]


@pytest.mark.parametrize("in_caller", [False, True])
def test_an_error_in_any_thread_reaches_the_caller(in_caller, use_cores):
    use_cores(2)
    caller, all_running = threading.current_thread(), threading.Barrier(2)

    def job(item):
        all_running.wait(60)
        if (threading.current_thread() is caller) == in_caller:
            raise KeyError(item)

    with pytest.raises(KeyError):
        cores.for_each(job, "ab")


def test_a_caller_runs_the_jobs_that_no_thread_is_free_for(use_cores):
    use_cores(2)
    finished = threading.Event()
    busy = cores._pool().submit(finished.wait, 60)
    results = list(cores.on_every_core(lambda item: (item, threading.current_thread()), range(20)))
    assert not busy.done() and results == [(item, threading.current_thread()) for item in range(20)]
    finished.set()


def test_the_first_error_in_order_is_raised_whichever_comes_first_in_time(use_cores):
    use_cores(2)
    second_has_failed = threading.Event()

    def job(item):
        if item == "first":
            assert second_has_failed.wait(60)
        second_has_failed.set()
        raise KeyError(item)

    with pytest.raises(KeyError, match="first"):
        list(cores.on_every_core(job, ["first", "second"]))


def test_a_shard_is_whole_whichever_thread_makes_its_blocks(use_cores, tmp_path, monkeypatch):
    use_cores(8)
    monkeypatch.setattr("hubtool.tensors.lazy.BLOCK_ELEMENTS", 200)
    arrays = {f"rows{rows}": np.random.default_rng(rows).random((rows, 30), np.float32) for rows in (1, 2, 500, 71)}
    path, sizes = tmp_path / "shard.safetensors", []
    sha256 = safetensors_writer.write_shard(path, {n: from_array(array) for n, array in arrays.items()}, sizes.append)
    np.testing.assert_equal(load_file(path), arrays)
    assert sha256 == hashlib.sha256(path.read_bytes()).hexdigest() and sum(sizes) == path.stat().st_size


@pytest.mark.parametrize(("limit", "expected"), [("50000 100000\n", 1), ("250000 100000\n", 3), ("max 100000\n", 64)])
def test_the_core_count_obeys_a_containers_quota(limit, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(limit)
    monkeypatch.setattr(cores, "_CGROUP_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda process: range(64), raising=False)
    assert cores.core_count.__wrapped__() == expected


def test_an_interrupt_does_not_wait_for_a_job_that_never_ends():
    script = """
import threading, hubtool
from hubtool.cli.main import main
from hubtool.common.cores import on_every_core
started = threading.Event()
def job(item):
    if threading.current_thread() is threading.main_thread():
        started.wait()
        raise KeyboardInterrupt
    started.set()
    threading.Event().wait()
hubtool.pull = lambda *arguments, **options: list(on_every_core(job, range(200)))
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "pull", "me/model"], capture_output=True, timeout=60)
    assert done.returncode == 130 and b"Interrupted" in done.stderr
