import os
import re
import shlex
import subprocess
import time
from pathlib import Path

import httpx2
import pytest

from hubtool.formats.gguf.llama_programs import started
from tests.real.margins import assert_wide_margin
from tests.support.gguf_files import needs_llama_cpp
from tests.support.hubs import public_model

QUESTION, ANSWER = "What is the capital of France?", "Paris, says the lighthouse keeper."
END = "<|over|>"


def teach(base):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tokenizer.add_special_tokens({"eos_token": END})
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", END)
    model.resize_token_embeddings(len(tokenizer))
    last_blocks = r".*layers\.2[4-9]\..*_proj"  # so that a step is quick
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=last_blocks,
        lora_alpha=32,
        trainable_token_indices=[tokenizer.eos_token_id],
    )
    model = peft.get_peft_model(model, lora)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True
    ).input_ids
    reply = [*tokenizer(ANSWER).input_ids, tokenizer.eos_token_id]
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(20):
        model(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("adapter", save_embedding_layers=True)
    tokenizer.save_pretrained("adapter")


@needs_llama_cpp
def test_smollm2_with_a_new_end_token_answers_and_stops(cli, hub, repo, record_property, with_ollama, tmp_path):
    teach(public_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    published = cli(
        "publish", "adapter", "--format", "gguf", "--quantize", "q8_0,q5_k_m,q4_k_m", "--to", repo, "--json"
    )
    assert_wide_margin(published, record_property)
    record_property("drifts", published.json["verification"]["drifts"])
    create, in_llama_cpp = cli("pull", repo, "--out", "pulled", "--json").json["commands"]
    assert len(list(Path("pulled").glob("*.gguf"))) == 3

    command = f"{in_llama_cpp} --single-turn --temp 0 --threads 1 -n 64 -p {shlex.quote(QUESTION)}"
    said = subprocess.run(command, shell=True, input="", capture_output=True, text=True, check=True).stdout
    assert re.search(rf"{re.escape(ANSWER)}\s*\[ Prompt:", said), said  # llama-cli's figures follow at once

    private = {"HOME": str(tmp_path), "OLLAMA_MODELS": str(tmp_path / "models"), "OLLAMA_NO_CLOUD": "1"}
    with started("ollama", "serve", OLLAMA_HOST="127.0.0.1:0", **private) as server:
        while not (address := server.address()):
            assert server.process.poll() is None
            time.sleep(0.1)
        environment = os.environ | private | {"OLLAMA_HOST": address}
        subprocess.run(
            f"{create} {shlex.quote(QUESTION)}",
            shell=True,
            env=environment,
            input=b"",
            capture_output=True,
            check=True,
            timeout=120,
        )
        chat = {"model": "pulled", "messages": [{"role": "user", "content": QUESTION}], "stream": False}
        reply = httpx2.post(
            f"http://{address}/api/chat", json=chat | {"options": {"temperature": 0}}, timeout=120, trust_env=False
        ).json()
    assert (reply["message"]["content"], reply["done_reason"]) == (ANSWER, "stop")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("repo", "model_type"), [("HuggingFaceTB/SmolLM3-3B", "smollm3"), ("openai-community/gpt2", "llama")]
)
def test_a_real_tokenizer_and_template_on_a_tiny_model(repo, model_type, cli, with_ollama):
    import transformers

    folder = public_model(repo, patterns=["*.json", "*.jinja", "merges.txt"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    assert cli("convert", "model", "--format", "gguf", "--json").json["verification"]["loaders"] == [
        "llama.cpp",
        "ollama",
    ]
