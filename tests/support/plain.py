"""Helpers that need no framework, so that the core's tests run with the core install."""

import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.sounds import write_wav

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
UNVERIFIED = ("--verify", "none")


def fixed_values(name, *shape, scale=0.25):
    """The same float32 values on every machine and with every numpy."""
    raw = hashlib.shake_128(name.encode()).digest(4 * int(np.prod(shape)))
    return (np.frombuffer(raw, "<i4") / 2**31 * scale).astype(np.float32).reshape(shape)


def write_adapter(folder, seed="a", width=32, rank=4, **config):
    """A one-layer Llama in `folder/base`, and a LoRA for it in the returned folder."""
    base, adapter, layer = folder / "base", folder / "adapter", "model.layers.0"
    square = [f"{layer}.self_attn.{x}_proj" for x in "qkvo"] + [f"{layer}.mlp.{x}_proj" for x in ("gate", "up", "down")]
    shapes = {f"{name}.weight": (width, width) for name in square}
    shapes |= {"model.embed_tokens.weight": (50, width), "lm_head.weight": (50, width), "model.norm.weight": (width,)}
    shapes |= {f"{layer}.{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 2, "num_hidden_layers": 1}
    write_json(
        base / "config.json",
        architectures=["LlamaForCausalLM"],
        model_type="llama",
        vocab_size=50,
        tie_word_embeddings=False,
        **sizes,
    )
    save_file({name: fixed_values(name, *shape) for name, shape in shapes.items()}, base / "model.safetensors")
    (base / "README.md").write_bytes(b"---\nlicense: mit\nlanguage: [en, no]\n---\n")
    (base / "vocab.json").write_bytes(b'{"a": 0}')

    parts = {"lora_A.weight": (rank, width), "lora_B.weight": (width, rank)}
    parts |= {"lora_magnitude_vector": (width,)} if config.get("use_dora") else {}
    names = {f"base_model.model.{layer}.self_attn.{x}_proj.{part}": parts[part] for x in "qv" for part in parts}
    stated = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": "../base", "r": rank}
    write_json(
        adapter / "adapter_config.json", **stated | {"lora_alpha": 7, "target_modules": ["q_proj", "v_proj"]} | config
    )
    tensors = {name: fixed_values(seed + name, *shape) for name, shape in names.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    return adapter


def read_json(path):
    return json.loads(Path(path).read_bytes())


def write_json(path, **values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(json.dumps(values).encode())


def edit_json(path, **changes):
    write_json(Path(path), **read_json(path) | changes)


@contextmanager
def editing_tensors(path):
    tensors = load_file(path)
    yield tensors
    save_file({name: np.array(value, order="C") for name, value in tensors.items()}, path, {"format": "pt"})


def hashes(folder):
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file() and path.name != ".gitattributes")
    return {path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def flip_last_byte(path):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def tf_case(name, target="checkpoint"):
    return Path(shutil.copytree(DATA / "tf" / name, target, ignore=shutil.ignore_patterns("expected.*")))


def command(*arguments):
    return [sys.executable, "-m", "hubtool", *map(str, arguments)]


def in_new_process(*arguments, code=0, cwd=None, **environment):
    done = subprocess.run(
        command(*arguments),
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


def at_a_terminal(answer, *arguments):
    """Runs an unverified command at a terminal where `answer` has been typed. Returns its exit code and its output."""
    if sys.platform == "win32":
        pytest.skip("Windows has no pseudo-terminals")
    ours, theirs = os.openpty()
    os.write(ours, answer)
    process = subprocess.Popen(command(*arguments, *UNVERIFIED), stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # reading fails once the process has closed the terminal
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    return process.wait(), shown.decode()


def advised_setting(message):
    """The `--set` that a message ends one of its lines with, as a shell would split it."""
    return shlex.split(re.search(r"--set \S+$", message, re.M)[0])


def run_snippets(card, place=None):
    """Runs each Python block of a card. `place` stands in for the marked variable. Returns their namespaces."""
    namespaces, text = [], Path(card).read_text(encoding="utf-8")
    if "photo.jpg" in text and not Path("photo.jpg").exists():
        from PIL import Image

        Image.radial_gradient("L").convert("RGB").resize((640, 480)).save("photo.jpg")
    if "speech.wav" in text and not Path("speech.wav").exists():
        write_wav("speech.wav", np.sin(np.arange(16_000) ** 1.2 / 9))
    for snippet in re.findall(r"^```python\n(.*?)^```", text, re.S | re.M):
        namespaces.append({})
        exec(snippet.replace('"PATH_OR_HUB_ID"', repr(str(place))), namespaces[-1])
    assert namespaces
    return namespaces


@contextmanager
def serving(folder):
    """Yields the URL of a file server on loopback, and the headers of each request that it gets."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *args):
            requests.append(dict(self.headers))

        def log_error(self, *args):
            pass

    with ThreadingTCPServer(("127.0.0.1", 0), functools.partial(Handler, directory=Path(folder).resolve())) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", requests
        finally:
            server.shutdown()


def commit_everything(folder, tag):
    who = ("-c", "user.name=tests", "-c", "user.email=tests@localhost", "-c", "commit.gpgsign=false")
    for arguments in (("init", "-q"), ("add", "-A"), ("commit", "-qm", "Everything"), ("tag", tag)):
        subprocess.run(["git", *who, *arguments], cwd=folder, check=True)


def clone_of_the_source(folder):
    """A git repo of the files as they are now, committed or not."""
    Path(folder).mkdir()
    for name in ("hubtool", "model_cards", "pyproject.toml", "README.md", ".gitignore"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copyfile)(ROOT / name, Path(folder, name))
    commit_everything(folder, "v0")


def write_weights(folder, tensors, max_shard_bytes, advance=int):
    """Writes lazy tensors as hubtool does. Returns each file's sha256."""
    from hubtool.formats.safetensors.exporter import weight_files

    files = weight_files(tensors, max_shard_bytes)
    return {file.name: file.write(folder / file.name, advance).record.sha256 for file in files}
