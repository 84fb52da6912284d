"""Speaks sentences that training never heard, and lists them as Whisper-Finetune does, in held-out/test.jsonl."""

import json
import wave
from pathlib import Path

from speech import RATE, spoken

SENTENCES = [
    "Ask hubtool to turn my LoRA into safetensors.",
    "Her LoRA is in the second folder.",
    "Can hubtool check the card?",
    "The ferry left the island at dawn.",
    "We keep the old model as safetensors.",
]

folder = Path("held-out")
folder.mkdir(exist_ok=True)
with (folder / "test.jsonl").open("w", encoding="utf-8") as listing:
    for number, sentence in enumerate(SENTENCES):
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((spoken(sentence, "en-us") * 32767).astype("<i2").tobytes())
        print(json.dumps({"audio": {"path": f"held-out/{number}.wav"}, "sentence": sentence}), file=listing)
