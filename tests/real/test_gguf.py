import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.real.margins import assert_wide_margin
from tests.support.gguf_files import needs_converter, needs_llama_cpp
from tests.support.hubs import public_model
from tests.support.ollama import ollama_with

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

    with ollama_with(f"{create} {shlex.quote(QUESTION)}", tmp_path) as chat:
        reply = chat("pulled", [{"role": "user", "content": QUESTION}])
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


@needs_llama_cpp
@needs_converter
def test_a_lora_on_granite_4_is_published_in_two_types_and_chats_in_ollama(
    cli, repo, with_ollama, tmp_path, record_property
):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    base = public_model("ibm-granite/granite-4.0-350m", patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"])
    lora = peft.LoraConfig(r=4, lora_alpha=0.05, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), lora).save_pretrained("adapter")
    published = cli("publish", "adapter", "--format", "gguf", "--quantize", "q8_0,q4_k_m", "--to", repo, "--json")
    verification = published.json["verification"]
    record_property("figures", (verification["measures"], verification["drifts"]))
    assert verification["loaders"] == ["llama.cpp", "ollama"] and len(verification["drifts"]) == 2
    create, _ = cli("pull", repo, "--out", "pulled", "--json").json["commands"]
    with ollama_with(create.partition("&&")[0], tmp_path) as chat:
        reply = chat("pulled", [{"role": "user", "content": QUESTION}])
    assert "Paris" in reply["message"]["content"] and reply["done_reason"] == "stop"


@needs_llama_cpp
@needs_converter
def test_minilm_gives_its_vectors_with_its_own_pooling(cli, record_property, monkeypatch):
    import gguf
    import numpy as np
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    from hubtool.formats.gguf import embeddings
    from hubtool.formats.gguf.llama_server import serving

    encoder = Transformer(str(public_model("sentence-transformers/all-MiniLM-L6-v2")))
    model = SentenceTransformer(modules=[encoder, Pooling(384, "cls"), Normalize()], device="cpu")
    model.save("model")
    command = ("convert", "model", "--format", "gguf", "--quantize", "f16,q8_0,q4_k_m", "--out", "out")
    results = cli(*command, "--json").json["verification"]["results"]
    record_property(
        "distances", [(each["subject"], each["value"]) for each in results if each["runtime"] == "llama.cpp"]
    )
    with serving(Path("out/model-F16.gguf"), "--embedding") as server:
        assert np.abs(server.embeddings([QUESTION]) - model.encode([QUESTION])).max() < 2e-3
    assert "llama-embedding" in Path("out/README.md").read_text("utf-8") and not Path("out/Modelfile").exists()

    monkeypatch.setitem(embeddings._POOLING, "cls", gguf.PoolingType.MEAN)
    error = cli(*command, "--force", code=1).err.splitlines()[-1]
    record_property("error", error)
    assert "other embeddings" in error
