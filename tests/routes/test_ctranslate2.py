"""Releases of a tiny random Whisper, in the real faster-whisper."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from hubtool.formats.ctranslate2.exporter import CTranslate2Exporter
from tests.support.hubs import commits, remote_hashes
from tests.support.sounds import write_wav

CT2 = ("--format", "ctranslate2")
LORA = ("source/adapter", "--base", "source/base")
SPECIAL = ["startoftranscript", "en", "translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """With 128 mel bins, as large-v3 has, so faster-whisper's default of 80 is wrong."""
    import peft
    import torch
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    folder = tmp_path_factory.mktemp("whisper")
    vocabulary = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens([f"<|{name}|>" for name in SPECIAL], special_tokens=True)
    extractor = transformers.WhisperFeatureExtractor(feature_size=128)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder / "base")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer) + 1501,
        num_mel_bins=128,
        d_model=16,
        init_std=0.1,
        decoder_start_token_id=257,
        begin_suppress_tokens=[256],
        suppress_tokens=[1],
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 256),
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    model.save_pretrained(folder / "base")
    lora = peft.LoraConfig(r=2, lora_alpha=1, target_modules=["q_proj", "fc1"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(folder / "adapter")
    return folder


@pytest.fixture(autouse=True)
def _source(made, _own_folder):
    shutil.copytree(made, "source")


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_bytes()) | changes))


def test_publish_pull_verify_reproduce_and_run_the_card(cli, hub, repo):
    import tokenizers

    as_after_training = tokenizers.Tokenizer.from_file("source/base/tokenizer.json")
    as_after_training.enable_truncation(4)
    as_after_training.save("source/base/tokenizer.json")
    report = cli("publish", *LORA, *CT2, "--to", repo, "--json").json["verification"]
    assert report["loaders"] == ["faster-whisper"]
    assert max(measure["error"] for measure in report["measures"]) < report["tolerance"] / 5
    small = {
        "config.json",
        "vocabulary.json",
        "tokenizer.json",
        "preprocessor_config.json",
        "README.md",
        "hubtool.json",
    }
    assert commits(hub, repo) == 1 and remote_hashes(hub, repo).keys() == {"model.bin", *small}
    cli("pull", repo, "--out", "pulled")
    assert Path("pulled/model.bin").stat().st_size < 0.6 * Path("source/base/model.safetensors").stat().st_size
    cli("verify", "pulled", "--source", *LORA)
    cli("reproduce", repo, "--source", *LORA)
    [snippet] = re.findall(r"```python\n(.*?)```", Path("pulled/README.md").read_text("utf-8"), re.S)
    write_wav("speech.wav", np.zeros(16_000))
    exec(snippet.replace("transcribe(audio)", "transcribe(audio, temperature=0, max_new_tokens=4)"), names := {})
    assert names["model"].feature_extractor.mel_filters.shape[0] == 128


def test_what_the_converter_gets_wrong_is_rejected(cli):
    edit("source/base/config.json", activation_function="relu")  # it takes GELU for granted
    assert "faster-whisper logits" in cli("convert", *LORA, *CT2, "--out", "out", code=1).err
    assert not Path("out").exists()


@pytest.mark.parametrize("fault", ["weight", "tokenizer", "preprocessor"])
def test_a_damaged_file_is_rejected(cli, monkeypatch, fault):
    honest = CTranslate2Exporter.verify

    def damaged(self, verifier, stored):
        folder = stored.folder
        if fault == "weight":
            content = bytearray((folder / "model.bin").read_bytes())
            content[content.index(b"decoder/position_encodings/encodings") + 10_000] ^= 0x10  # far past any input
            (folder / "model.bin").write_bytes(content)
        elif fault == "tokenizer":
            edit(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
        else:
            edit(folder / "preprocessor_config.json", n_fft=512)
        return honest(self, verifier, stored)

    monkeypatch.setattr(CTranslate2Exporter, "verify", damaged)
    error = cli("convert", *LORA, *CT2, "--out", "out", code=1).err
    assert {"weight": "position_encodings", "tokenizer": "token ids", "preprocessor": "features"}[fault] in error


def test_tokenizer_in_older_files_becomes_a_tokenizer_json(cli):
    stored = json.loads(Path("source/base/tokenizer.json").read_bytes())
    Path("source/base/tokenizer.json").unlink()
    Path("source/base/vocab.json").write_text(json.dumps(stored["model"]["vocab"]))
    Path("source/base/merges.txt").write_text("#version: 0.2\n")
    edit("source/base/tokenizer_config.json", added_tokens_decoder={t.pop("id"): t for t in stored["added_tokens"]})
    cli("convert", *LORA, *CT2, "--out", "out")
    assert "<|notimestamps|>" in Path("out/tokenizer.json").read_text("utf-8")


@pytest.mark.parametrize(("lost", "named"), [("tokenizer*", "tokenizer"), ("*processor*", "feature extractor")])
def test_what_faster_whisper_would_guess_is_refused(cli, lost, named):
    for path in Path("source/base").glob(lost):
        path.unlink()
    assert f"has no {named}" in cli("convert", *LORA, *CT2, "--verify", "none", "--out", "out", code=2).err


def test_int8_and_other_models_are_refused(cli, adapter):
    assert 'compute_type="int8"' in cli("convert", *LORA, *CT2, "--quantize", "int8", code=2).err
    assert "ct2-transformers-converter" in cli("convert", adapter, *CT2, "--verify", "none", code=2).err
