"""Running out of memory is one clear error, and a file past its limit is refused unread."""

import os
import subprocess
import sys

import pytest

from hubtool.common.errors import InputError
from hubtool.common.resources import OutOfMemory, memory_for
from hubtool.common.workers import TORCH
from tests.support.plain import UNVERIFIED

pytestmark = pytest.mark.slow

# Runs hubtool with 150 MB more than it holds once it has started.
_CAPPED = """
import resource, psutil
import hubtool.pipeline.convert
from hubtool.cli.main import main
cap = psutil.Process().memory_info().data + 150_000_000
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
main()
"""
_SWOLLEN = b'{"a": [' + b"[]," * 5_000_000 + b"[]]}"
_LONG_SHAPE = b'{"a": {"dtype": "F32", "data_offsets": [0, 0], "shape": [' + b"0," * 8_000_000 + b"0]}}"
FILES = {
    "vocabulary": ("vocab.json", _SWOLLEN, None, "Memory ran out while reading"),
    "header": ("adapter_model.safetensors", len(_LONG_SHAPE).to_bytes(8, "little") + _LONG_SHAPE, None, "Memory ran"),
    "vocabulary past the limit": ("vocab.json", b"{", 300_000_000, "over the limit of 100.0 MB"),
    "merges past the limit": ("merges.txt", b"a b", 300_000_000, "over the limit of 100.0 MB"),
    "header past the limit": ("adapter_model.safetensors", (2**27).to_bytes(8, "little"), 2**27 + 8, "too large"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize("kind", FILES)
def test_oversized_file_under_a_memory_cap(kind, adapter):
    name, start, size, expected = FILES[kind]
    (adapter / name).write_bytes(start)
    os.truncate(adapter / name, size or len(start))
    arguments = ("convert", adapter, *UNVERIFIED)
    done = subprocess.run([sys.executable, "-c", _CAPPED, *arguments], capture_output=True, text=True)
    assert done.returncode == 2 and expected in done.stderr and name in done.stderr, done.stderr


def test_memory_runs_out_anywhere_in_the_parent(cli, monkeypatch):
    monkeypatch.setattr("hubtool.pipeline.recipes.list_recipes", lambda: bytes(2**62))
    assert cli("list", "--json", code=2).json["error"].startswith("Memory ran out")


def test_memory_runs_out_in_a_worker():
    with pytest.raises(OutOfMemory, match="Memory ran out"):
        TORCH.call(bytes, 2**62)
    assert TORCH.call(bytes, 1) == b"\0"


def test_input_is_not_blamed_for_a_lack_of_memory():
    torch = pytest.importorskip("torch")
    with pytest.raises(OutOfMemory), memory_for("testing"):
        try:
            torch.empty(2**58)
        except RuntimeError:
            raise InputError("The checkpoint is corrupt.") from None
    with pytest.raises(RuntimeError), memory_for("testing"):
        torch.empty(-1)
