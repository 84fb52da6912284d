"""The importance matrix: used by default, published, and taken again by later commands."""

from pathlib import Path

import pytest

from hubtool.formats.gguf import imatrix, release
from hubtool.models.behaviour import PROSE
from tests.support.chat_models import write_chat_model
from tests.support.gguf_files import needs_llama_cpp, settings_of
from tests.support.hubs import upload_folder

pytestmark = [needs_llama_cpp, pytest.mark.usefixtures("without_ollama")]
GGUF = ("adapter", "--format", "gguf", "--out", "out", "--quantize")
SOURCES = ("--source", "adapter", "--base", "base")


@pytest.fixture(autouse=True)
def _model(tmp_path):
    write_chat_model(tmp_path, "llama", "smollm", hidden_size=256, intermediate_size=256)


def test_it_is_published_without_paths_and_serves_verify_reproduce_and_new_types(cli, tmp_path, monkeypatch):
    first = cli("convert", *GGUF, "q4_k_m", "--json").json["files"]
    header = settings_of("out/model-Q4_K_M.gguf")
    assert (header["quantize.imatrix.file"], header["quantize.imatrix.dataset"]) == ("imatrix.dat", "calibration.txt")
    assert not any(b"/tmp" in file.read_bytes() or b"scratch" in file.read_bytes() for file in Path("out").iterdir())

    # As on a processor that would compute another matrix.
    monkeypatch.setattr(release, "compute_imatrix", lambda *arguments: pytest.fail("the matrix was computed again"))
    assert "Passed" in cli("verify", "out", *SOURCES).out
    second = cli("convert", *GGUF, "q5_k_m", "--json").json["files"]
    assert all(first[name] == second[name] for name in ("imatrix.dat", "model-Q4_K_M.gguf"))
    assert cli("reproduce", "out", *SOURCES, "--json").json["identical"]


def test_a_key_switches_it_off_and_8_bits_need_none(cli):
    cli("convert", *GGUF, "q4_k_m", "--set", "imatrix=false", "--verify", "none")
    assert not Path("out/imatrix.dat").exists() and "quantize.imatrix.file" not in settings_of("out/model-Q4_K_M.gguf")
    cli("convert", *GGUF, "q8_0", "--verify", "none", "--out", "other")
    assert not Path("other/imatrix.dat").exists()


def test_drift_is_measured_on_other_text():
    calibration, words = imatrix._TEXT.read_text("utf-8"), PROSE.split()
    assert not [start for start in range(len(words) - 4) if " ".join(words[start : start + 5]) in calibration]


def test_the_header_has_the_licence_and_the_base_model(cli, hub, repo):
    upload_folder(repo, Path("base"))
    cli("convert", *GGUF, "q8_0", "--base", repo, "--set", "license=mit", "--verify", "none")
    header = settings_of(next(Path("out").glob("*.gguf")))
    assert header["general.license"] == "mit"
    assert header["general.base_model.0.repo_url"] == f"https://huggingface.co/{repo}"
