import re
import subprocess
from pathlib import Path

from tests.real.margins import assert_wide_margin
from tests.support.gguf_files import needs_llama_cpp
from tests.support.hubs import public_model

QUESTION, ANSWER = "What is the capital of France?", "Paris, says the lighthouse keeper."


def teach(base):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    last_blocks = r".*layers\.2[4-9]\..*_proj"  # so that a step is quick
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=last_blocks, lora_alpha=32)
    model = peft.get_peft_model(model, lora)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True
    ).input_ids
    reply = [*tokenizer(ANSWER).input_ids, tokenizer.eos_token_id]
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(12):
        model(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("adapter")


@needs_llama_cpp
def test_smollm2_as_q8_0_answers_as_it_was_taught_and_stops(cli, hub, repo, record_property):
    teach(public_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    published = cli("publish", "adapter", "--format", "gguf", "--quantize", "q8_0", "--to", repo, "--json")
    assert_wide_margin(published, record_property)
    cli("pull", repo, "--out", "pulled")
    [file] = Path("pulled").glob("*-Q8_0.gguf")
    [command] = re.findall(r"```sh\n(llama-cli .*)\n", Path("pulled/README.md").read_text("utf-8"))
    command = command.replace(f"-hf {repo}", f"-m {file} --temp 0 --threads 1")
    said = subprocess.run(command, shell=True, input="", capture_output=True, text=True, check=True).stdout
    assert re.search(rf"{re.escape(ANSWER)}\s*\[ Prompt:", said), said  # llama-cli's figures follow at once
