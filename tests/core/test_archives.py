"""Zip and tar files, as people pack them and as strangers might."""

import gzip
import io
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from hubtool.checkpoints import archive
from tests.support.plain import UNVERIFIED, hashes


def pack(name, files):
    """`files` maps names to their bytes or, for a tar, to the header of a link."""
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w") as packed:
            for inner, content in files.items():
                packed.writestr(inner, content)
        return Path(name)
    with tarfile.open(name, "w" if name.endswith(".tar") else "w:gz") as packed:
        for inner, content in files.items():
            member = tarfile.TarInfo(inner)
            if isinstance(content, bytes):
                member.size = len(content)
                packed.addfile(member, io.BytesIO(content))
            else:
                member.type, member.linkname = content
                packed.addfile(member)
    return Path(name)


def unpacked(path):
    folder = archive.unpack(path, Path("out"))
    assert not any(file.is_symlink() for file in folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "A.TGZ"])
def test_archive_gives_the_release_of_its_folder(name, adapter, cli):
    files = {f"./run 10:30/{path.name}": path.read_bytes() for path in adapter.iterdir()}
    litter = ("Icon\r", "run 10:30/Icon\r", "._run 10:30", "run 10:30/runs/12:00:01/events.out.tfevents.1")
    pack(name, files | dict.fromkeys(litter, b""))
    for source, out in ((name, "packed"), (adapter, "plain")):
        cli("convert", source, "--base", adapter.parent / "base", "--out", out, *UNVERIFIED)
    assert hashes("packed") == hashes("plain")


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_what_is_unpacked(name):
    kept = {"fsdp/.metadata": b"index", "at 10:30.bin": b"weights"}
    found = unpacked(pack(name, kept | {".git/config": b"", "__MACOSX/a": b"", "Icon\r": b""}))
    assert found == {key.replace(":", "_" if sys.platform == "win32" else ":"): value for key, value in kept.items()}


def test_links_inside_a_tar_become_copies():
    links = {"best/model": (tarfile.SYMTYPE, "../blob"), "twin": (tarfile.LNKTYPE, "blob")}
    empty = {"best": (tarfile.DIRTYPE, ""), "latest": (tarfile.SYMTYPE, "best"), "pipe": (tarfile.FIFOTYPE, "")}
    found = unpacked(pack("a.tgz", links | {"blob": b"weights"} | empty))
    assert found == dict.fromkeys(("blob", "best/model", "twin"), b"weights")


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
@pytest.mark.parametrize("target", ["absolute", "../mine", "link"])
def test_link_out_of_a_tar_is_refused(kind, target, cli):
    Path("mine").write_text("private")
    pack("a.tar", {"link": (kind, str(Path("mine").absolute()) if target == "absolute" else target), "link/x": b"x"})
    assert "is not among its files" in cli("inspect", "a.tar", code=2).err and Path("mine").read_text() == "private"


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_advice_for_a_link_works(adapter, cli):
    weights = adapter / "adapter_model.safetensors"
    weights.symlink_to(shutil.move(weights, Path("blob").absolute()))
    for flags, code in (([], 2), (["--dereference"], 0)):
        subprocess.run(["tar", *flags, "-czf", "a.tgz", "-C", adapter, "."], check=True)
        assert ("tar --dereference" in cli("inspect", "a.tgz", code=code).err) == bool(code)


@pytest.mark.parametrize("kind", ["evil.zip", "evil.tar.gz"])
@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "/escaped", "..\\escaped", "C:/escaped"])
def test_archive_cannot_write_outside_its_folder(name, kind, cli):
    assert "outside its folder" in cli("inspect", pack(kind, {name: b"x"}), code=2).err
    assert not list(Path(os.environ["HUBTOOL_CACHE"]).rglob("escaped"))


def test_archive_that_unpacks_past_the_limit_is_refused_before_unpacking(cli):
    with zipfile.ZipFile("bomb.zip", "w") as packed:
        packed.writestr("model.safetensors", b"x")
        packed.infolist()[0].file_size = 3_000_000_000
    header = tarfile.TarInfo("model.safetensors")
    header.size = 3_000_000_000
    Path("bomb.tgz").write_bytes(gzip.compress(header.tobuf()))
    for name in ("bomb.zip", "bomb.tgz"):
        result = cli("inspect", name, code=2)
        assert "past the limit" in result.err and "Unpacking" not in result.err


@pytest.mark.parametrize("name", ["many.zip", "many.tar"])
def test_too_many_files_are_refused(name, cli, monkeypatch):
    monkeypatch.setattr(archive, "MAX_ENTRIES", 2)
    assert "past the limit" in cli("inspect", pack(name, dict.fromkeys("abc", b"")), code=2).err


DAMAGE = {
    "cut in a file": ("a.tar", lambda whole: whole[:700]),
    "cut between files": ("a.tar", lambda whole: whole[:1024]),
    "a damaged header": ("a.tar", lambda whole: whole[:1024] + b"?" + whole[1025:]),
    "cut gzip": ("a.tgz", lambda whole: whole[:-9]),
    "a wrong checksum": ("a.tgz", lambda whole: whole[:-8] + bytes([whole[-8] ^ 1]) + whole[-7:]),
    "a web page": ("a.tgz", lambda whole: b"<html>"),
    "empty": ("a.tar", lambda whole: b""),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_tar_is_not_taken_for_a_smaller_one(damage, cli):
    name, spoil = DAMAGE[damage]
    path = pack(name, {"first": b"1" * 500, "second": b"2" * 500})
    path.write_bytes(spoil(path.read_bytes()))
    assert "truncated or corrupt" in cli("inspect", name, code=2).err


def test_torch_pickle_called_tar_is_not_an_archive():
    shutil.copy(pack("pickle.zip", {"data.pkl": b""}), "checkpoint.tar")
    Path("old.tar").write_bytes(b"\x80\x02")
    pack("model_best.pth.tar", {"pickle": b""})
    pack("real.tar", {"PKU/model.pth": b""})
    assert [path.name for path in Path().glob("*.tar") if archive.is_archive_file(path)] == ["real.tar"]
