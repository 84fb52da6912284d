"""The inputs of the jobs that need a tokenizer, and the check that two GGUF builds have the same bytes."""

import json
import random
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.measure import Command
from tests.support.plain import write_json


def _write_base(base: Path, vocabulary_size: int, folder: Path) -> None:
    """The same weights, and a tokenizer with as many tokens as Llama 3's and, like it, about two merges for each."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    for file in base.iterdir():
        (folder / file.name).hardlink_to(file)
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens, merges = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())], []
    words = list(letters)
    for start in words:  # the list grows as it is read, shortest words first
        for letter in letters[: vocabulary_size - len(tokens)]:
            words.append(start + letter)
            tokens.append(start + letter)
            merges += dict.fromkeys([(start, letter), (start[0], start[1:] + letter)])
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", eos_token="<|end|>")
    write_json(folder / "generation_config.json", eos_token_id=0)


def llama(size: str) -> tuple[Path, Path]:
    """The adapter, and its base with the tokenizer that a GGUF file needs."""
    adapter, bare = inputs.llama(size)
    return adapter, inputs._kept(f"{bare.name}-tokenizer", partial(_write_base, bare, inputs.LLAMAS[size][3]))


def samples(base: Path, count: int) -> Path:
    """Returns a file of made-up texts, each of about 100 tokens."""
    from tokenizers import Tokenizer

    tokenizer, generator = Tokenizer.from_file(str(base / "tokenizer.json")), random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnopqrstuvwxyz", k=3)) for _ in range(100 * count)]
    ids = tokenizer.encode(" ".join(words)).ids
    texts = [tokenizer.decode(ids[start : start + 100]) for start in range(0, 100 * count, 100)]
    path = inputs.FOLDER / f"samples-{count}.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def require_same_bytes(build: Command, rebuild: Command, out: Path) -> None:
    print("Building a GGUF file twice, to compare bytes", file=sys.stderr)
    shutil.rmtree(out, ignore_errors=True)
    for command in (build, rebuild):
        subprocess.run(command, check=True)
