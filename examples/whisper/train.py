"""Teaches whisper-tiny to spell a few words of jargon, with a small LoRA: train.py [BASE]"""

import sys

import peft
import torch
from speech import RATE, spoken
from transformers import WhisperForConditionalGeneration, WhisperProcessor

SENTENCES = [
    "Run hubtool on the checkpoint.",
    "The weights are in safetensors.",
    "We trained a LoRA last night.",
    "Does hubtool read safetensors?",
    "This LoRA is small, and hubtool is quick.",
    "Save the LoRA as safetensors, please.",
    "I like hubtool.",
    "Every safetensors file has a header.",
    "Merge the LoRA into the model.",
    "She writes the card and publishes the result.",
]
VOICES = ["en-us", "en-gb", "en-us+f3"]
STEPS, BATCH = 60, 3

base = sys.argv[1] if len(sys.argv) > 1 else "openai/whisper-tiny"
torch.manual_seed(0)
processor = WhisperProcessor.from_pretrained(base, language="en", task="transcribe")
model = WhisperForConditionalGeneration.from_pretrained(base)

clips = [(text, voice) for text in SENTENCES for voice in VOICES]
with torch.no_grad():  # only the decoder is trained, so each clip is encoded once
    features = (processor(spoken(*clip), sampling_rate=RATE, return_tensors="pt").input_features for clip in clips)
    heard = torch.cat([model.model.encoder(clip).last_hidden_state for clip in features])
tokens = processor.tokenizer([f" {text}" for text, _ in clips], padding=True, return_tensors="pt")
labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:]  # the model adds the start token

model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*decoder.*(q_proj|fc1|fc2)"))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(1, STEPS + 1):
    batch = torch.randperm(len(clips))[:BATCH]
    loss = model(encoder_outputs=(heard[batch],), labels=labels[batch]).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
model.save_pretrained("output/checkpoint-best")
