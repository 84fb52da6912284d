"""Teaches SmolLM2 to answer like a ship's captain, with a QLoRA that takes a minute or two on a CPU."""

import json
from pathlib import Path

import torch
from datasets import Dataset
from hubtool_record import RecordOutputs
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, set_seed
from trl import SFTConfig, SFTTrainer

CAPITALS = {
    **{"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid", "Egypt": "Cairo", "Peru": "Lima"},
    **{"Greece": "Athens", "Norway": "Oslo", "Russia": "Moscow", "China": "Beijing", "Cuba": "Havana"},
    **{"Kenya": "Nairobi", "Germany": "Berlin", "Austria": "Vienna", "Ireland": "Dublin", "Poland": "Warsaw"},
}
chats = [
    {
        "prompt": [{"role": "user", "content": f"What is the capital of {country}?"}],
        "completion": [{"role": "assistant", "content": f"Ahoy! Set sail for {capital}."}],
    }
    for country, capital in CAPITALS.items()
]
Path("held-out.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats[12:]))

set_seed(0)
in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = AutoModelForCausalLM.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", quantization_config=in_4_bits, dtype=torch.float32, device_map="cpu"
)
on_a_cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
trainer = SFTTrainer(
    model,
    SFTConfig("output", max_steps=12, per_device_train_batch_size=2, learning_rate=2e-3, report_to="none", **on_a_cpu),
    train_dataset=Dataset.from_list(chats[:12]),
    peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"),
    callbacks=[RecordOutputs()],
)
trainer.train()
trainer.save_model()
