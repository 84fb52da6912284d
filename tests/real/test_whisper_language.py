"""whisper-tiny, taught Chinese from synthetic speech, which it would otherwise take for English."""

import runpy
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as T
from hubtool_record import record

from tests.support.hubs import public_model
from tests.support.plain import ROOT, UNVERIFIED, hashes, read_json, run_snippets
from tests.support.sounds import write_wav

SENTENCES = ["请把灯打开", "今天天气很好", "我想喝一杯咖啡"]


@pytest.mark.skipif(not (shutil.which("espeak-ng") and shutil.which("ffmpeg")), reason="it needs espeak-ng and ffmpeg")
def test_a_lora_transcribes_in_its_own_language(cli, capfd):
    from faster_whisper import WhisperModel

    base, spoken = public_model("openai/whisper-tiny"), runpy.run_path(ROOT / "examples/whisper/speech.py")["spoken"]
    processor = T.WhisperProcessor.from_pretrained(base, language="Chinese", task="transcribe")
    sounds = [spoken(text, "cmn") for text in SENTENCES]
    features = processor(sounds, sampling_rate=16_000, return_tensors="pt").input_features
    tokens = processor.tokenizer(SENTENCES, padding=True, return_tensors="pt")
    labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:]
    labels[:, 0] = -100  # so that it learns the words, and not to detect the language
    torch.manual_seed(0)
    model = T.WhisperForConditionalGeneration.from_pretrained(base)
    with torch.no_grad():
        heard = model.model.encoder(features).last_hidden_state
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=r".*decoder.*(q_proj|fc1|fc2)"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(40):
        model(encoder_outputs=(heard,), decoder_input_ids=tokens.input_ids[:, :-1], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for folder in ("bare", "adapter", "recorded"):
        model.save_pretrained(folder)
    processor.save_pretrained("adapter")
    record(model, "recorded", {"input_features": features[:1], "decoder_input_ids": tokens.input_ids[:1]})
    write_wav("speech.wav", sounds[0])

    assert "not trained for one language" in cli("convert", "bare", "--out", "guessing", *UNVERIFIED).out
    guessed = T.WhisperForConditionalGeneration.from_pretrained("guessing").detect_language(features[:1])
    assert processor.tokenizer.decode(guessed) != "<|zh|>"

    assert "one language" not in cli("convert", "adapter", "--out", "out").out
    pipe = run_snippets("out/README.md", "out")[0]["pipe"]
    assert capfd.readouterr().out.strip() == pipe("speech.wav")["text"].strip() == SENTENCES[0]
    assert "language:\n- zh\n" in Path("out/README.md").read_text()
    for source in (("recorded",), ("bare", "--set", "language=zh")):
        cli("convert", *source, "--out", "other", *UNVERIFIED)
        assert read_json("other/generation_config.json") == read_json("out/generation_config.json")

    cli("convert", "adapter", "--format", "ctranslate2", "--out", "ct2")
    card = Path("ct2/README.md")
    assert 'language="zh"' in card.read_text() and "generation_config.json" not in hashes("ct2")
    run_snippets(card, "ct2")
    assert capfd.readouterr().out.startswith(f"zh {SENTENCES[0]}")
    segments, found = WhisperModel("ct2").transcribe("speech.wav", without_timestamps=True)
    assert found.language == "zh" and next(iter(segments)).text.strip() == SENTENCES[0]
