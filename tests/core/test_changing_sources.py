"""A source that is rewritten during a build must not be recorded under its old hash."""

import os
from pathlib import Path

import pytest

from hubtool.common import files
from hubtool.pipeline import verdict
from tests.support.plain import UNVERIFIED, flip_last_byte, hashes, read_json


@pytest.mark.parametrize("file", ["adapter/adapter_model.safetensors", "base/model.safetensors", "base/vocab.json"])
@pytest.mark.parametrize("clock", ["fine", "coarse"])
def test_source_that_changes_during_the_build(clock, file, adapter, cli, monkeypatch):
    path, start_verifier = adapter.parent / file, verdict.start_verifier
    if clock == "coarse":
        monkeypatch.setattr(files, "stamp_of", lambda path: files.Stamp((), is_recent=True))
    else:
        os.utime(path, (0, 0))

    def rewrite_before_writing(*args):
        patch.undo()
        flip_last_byte(path)
        if clock == "fine":
            os.utime(path, (0, 0))  # as `cp -p` and rsync do
        return start_verifier(*args)

    cli("convert", adapter, "--out", "out", "--dtype", "float16", *UNVERIFIED)
    before = hashes("out")
    for out in ("out", "new"):
        with monkeypatch.context() as patch:
            patch.setattr(verdict, "start_verifier", rewrite_before_writing)
            assert f"{Path(file)} changed" in cli("convert", adapter, "--out", out, *UNVERIFIED, code=1).err
    assert hashes("out") == before and not Path("new").exists()
    cli("convert", adapter, "--out", "out", *UNVERIFIED)
    role, name = file.replace("adapter/", "source/").split("/")
    assert read_json("out/hubtool.json")["sources"][role]["files"][name] == hashes(adapter.parent)[file]
