"""Sources behind a URL."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.plain import UNVERIFIED, flip_last_byte, hashes, serving


@pytest.fixture
def served(adapter, tmp_path):
    shutil.make_archive(str(tmp_path / "www" / tmp_path.name), "zip", adapter.parent, "adapter")
    with serving("www") as (url, requests):
        Path("recipes").mkdir()
        source = f"[source]\nurl = '{url}/{tmp_path.name}.zip?key=secret'\n[base]\npath = '../sources/base'\n"
        Path("recipes/tuned.toml").write_text(source)
        yield tmp_path / "www" / f"{tmp_path.name}.zip", requests


def test_download_is_cached_checked_and_equal_to_a_local_copy(served, adapter, cli):
    archive, requests = served
    cli("convert", "tuned", "--out", "a", *UNVERIFIED)
    cli("convert", "tuned", "--out", "b", "--offline", *UNVERIFIED)
    assert len(requests) == 1 and "Authorization" not in requests[0]
    flip_last_byte(next(Path(os.environ["HUBTOOL_CACHE"]).rglob(archive.name)))
    assert "dropped" in cli("convert", "tuned", "--out", "c", *UNVERIFIED).err
    cli("lock")
    cli("convert", "tuned", "--out", "d", "--source", archive, "--locked", *UNVERIFIED)
    cli("convert", "tuned", "--out", "e", "--source", adapter, "--locked", *UNVERIFIED)
    assert len(requests) == 2 and all(hashes(folder) == hashes("a") for folder in "bcde")
    assert not any(b"secret" in path.read_bytes() for path in [*Path("a").iterdir(), Path("hubtool.lock")])


def test_dead_link_says_how_to_pass_the_file(served, cli):
    archive, _ = served
    archive.unlink()
    error = cli("convert", "tuned", *UNVERIFIED, code=3).err
    assert "404" in error and f"--source path/to/{archive.name}" in error and "secret" not in error
    assert "tuned is not locked" in cli("lock", code=3).err


def test_download_must_match_its_hash(served, cli):
    assert "sha256" in cli("convert", "tuned", "--set", f"source.sha256={'0' * 64}", *UNVERIFIED, code=1).err
    cli("convert", "tuned", "--set", f"source.sha256={hashes('www')[served[0].name]}", *UNVERIFIED)


def test_corrupt_archive_does_not_stay_in_the_cache(served, cli):
    archive, _ = served
    whole = archive.read_bytes()
    archive.write_bytes(whole[:500])
    assert "truncated or corrupt" in cli("convert", "tuned", *UNVERIFIED, code=2).err
    archive.write_bytes(whole)
    cli("convert", "tuned", *UNVERIFIED)


def test_tarball_behind_a_url(served, adapter, cli):
    archive, _ = served
    shutil.make_archive(str(archive.with_suffix("")), "gztar", adapter.parent, "adapter")
    cli("convert", "tuned", "--out", "zipped", *UNVERIFIED)
    recipe = Path("recipes/tuned.toml")
    recipe.write_text(recipe.read_text().replace(".zip", ".tar.gz"))
    cli("convert", "tuned", "--out", "tarred", *UNVERIFIED)
    assert hashes("tarred")["model.safetensors"] == hashes("zipped")["model.safetensors"]
