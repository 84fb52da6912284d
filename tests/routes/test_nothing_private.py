"""Nothing private reaches a release, from the folders that people really have."""

import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import transformers as T

from hubtool.models.tokenizer_files import FILES_BY_CLASS
from tests.support import trained_runs
from tests.support.chat_models import write_chat_model
from tests.support.gguf_files import needs_llama_cpp
from tests.support.plain import DATA, edit_json

TOKEN = "hf_MARKER" + "t" * 30
STRAY = (
    "dictation_transcripts.txt",
    "build_vocab.py",
    "my_vocab.txt",
    "tokenizer_notes.json",
    "vocab.txt",
    "train.py",
    "secrets.py",
    "LICENSE_keys.txt",
)
TRAINERS_README = """---
tags: [generated_from_trainer]
datasets: [/data/MARKER1/train.jsonl]
---
This model is a fine-tuned version of [/home/MARKER2/b](https://huggingface.co//home/MARKER2/b).
It was trained on the /mnt/MARKER3/set dataset.

```yaml
datasets:
  - path: data/MARKER4.jsonl
output_dir: MARKER5
base_model: C:\\Users\\MARKER6\\base
```
"""


def plant(folder, outside):
    for number, name in enumerate(STRAY):
        (folder / name).write_text('{"note": "MARKER"}' if name.endswith(".json") else f"# MARKER {number}")
    if (folder / "tokenizer_config.json").exists():
        private = {
            "name_or_path": "runs/MARKER",
            "tokenizer_file": "/home/MARKER/t.json",
            "token": TOKEN,
            "cache_dir": "MARKER",
        }
        edit_json(folder / "tokenizer_config.json", **private)
    if (folder / "config.json").exists():
        edit_json(
            folder / "config.json",
            _name_or_path="/home/MARKER/base",
            data=["/data/MARKER/a.csv"],
            extra={"api_key": "MARKER"},
        )
    (outside / "id_rsa").write_text("MARKER key")
    (folder / "LICENSE").symlink_to(outside / "id_rsa")


def assert_clean(release, *more):
    for path in filter(Path.is_file, Path(release).rglob("*")):
        assert not [text for text in ("MARKER", str(Path.cwd()), *more) if text.encode() in path.read_bytes()], path


def same_ids(first, second):
    return (
        len(
            {
                str(T.AutoTokenizer.from_pretrained(folder)("the film was a joy 12").input_ids)
                for folder in (first, second)
            }
        )
        == 1
    )


@pytest.mark.parametrize("format", ["safetensors", pytest.param("gguf", marks=needs_llama_cpp)])
@pytest.mark.parametrize("source", ["base", "adapter"])
def test_a_checkpoint_and_an_adapter(source, format, cli, tmp_path):
    write_chat_model(tmp_path, "llama", "gpt-2")
    T.AutoTokenizer.from_pretrained("base").save_pretrained("adapter")
    shutil.copytree("base", "clean")
    for folder in (Path("base"), Path("adapter")):
        plant(folder, tmp_path)
        (folder / "README.md").write_text(TRAINERS_README)
    flags = ["--set", "include_adapter=true"] if (source, format) == ("adapter", "safetensors") else []
    result = cli("convert", source, "--format", format, *flags, "--out", "out")
    assert_clean("out")
    assert "dictation_transcripts.txt" in result.err and "LICENSE" in result.err
    if format == "safetensors":
        assert same_ids("out", "clean") and T.AutoModelForCausalLM.from_pretrained("out")


def test_whisper_for_faster_whisper(cli, tmp_path):
    shutil.copytree(DATA / "whisper", "run")
    for folder in (Path("run/base"), Path("run/adapter")):
        plant(folder, tmp_path)
    Path("run/adapter/vocab.txt").unlink()  # alone, it would be the tokenizer that training saved
    cli("convert", "run/adapter", "--base", "run/base", "--format", "ctranslate2", "--out", "out")
    assert_clean("out")


def test_an_embedding_model(cli, tmp_path):
    import sentence_transformers

    output = trained_runs.sentence_transformers_run(tmp_path)
    assert trained_runs.SENTENCES[0] in (output / "README.md").read_text()
    plant(output, tmp_path)
    (output / "1_Pooling" / "notes.txt").write_text("MARKER")
    cli("convert", output, "--out", "out")
    assert_clean("out", *trained_runs.SENTENCES)
    assert same_ids("out", "base") and sentence_transformers.SentenceTransformer("out").encode("a day").size
    cli("convert", output, "--out", "asked", "--set", "card.samples=true")
    assert trained_runs.SENTENCES[0] in Path("asked/README.md").read_text()


def test_only_the_code_that_auto_map_needs(cli, tmp_path):
    write_chat_model(tmp_path, "llama", "gpt-2")
    plant(Path("base"), tmp_path)
    Path("base/modeling_own.py").write_text("import secrets\nfrom .layers import Parent\nclass Own(Parent): ...\n")
    Path("base/layers.py").write_text("from transformers import LlamaForCausalLM as Parent\n")
    edit_json("base/config.json", architectures=["Own"], auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    cli("convert", "base", "--trust-remote-code", "--out", "out")
    assert sorted(path.name for path in Path("out").glob("*.py")) == ["layers.py", "modeling_own.py"]
    assert_clean("out")


def test_the_table_of_tokenizer_files_is_what_the_classes_say():
    asked = 0
    for name in (name for name in dir(T) if name.endswith("Tokenizer")):
        with suppress(ImportError, AttributeError):  # it needs a library that is not here, or reads no file
            files = set(getattr(T, name).vocab_files_names.values()) - {"tokenizer.json", "tokenizer_config.json"}
            listed = FILES_BY_CLASS.get(name.removesuffix("Tokenizer"))
            assert (
                files <= set(listed)
                if listed is not None
                else files <= {file for each in FILES_BY_CLASS.values() for file in each}
            ), name
            asked += 1
    assert asked > 80
