"""Seeded combinations of method, targets, ranks, patterns, dtype and block size."""

import random

import pytest
import torch

from tests.support.peft_cases import adalora, lora, make_case
from tests.support.plain import UNVERIFIED, hashes

LINEAR = {
    "llama": ["q_proj", "v_proj", "down_proj", "lm_head"],
    "llama-tied": ["k_proj", "up_proj", "lm_head"],
    "gpt2": ["c_attn", "c_proj", "c_fc", "lm_head"],
    "whisper": ["q_proj", "out_proj", "fc1", "proj_out"],
    "t5": ["q", "v", "wo", "lm_head"],
}
OTHER = {"llama": ["embed_tokens"], "llama-tied": ["embed_tokens"], "gpt2": ["wte"], "whisper": ["conv1"], "t5": []}


@pytest.mark.parametrize("seed", range(60))
def test_any_combination_agrees_with_the_unmerged_model(seed, cli, tmp_path, monkeypatch):
    draw = random.Random(seed)
    base, method = draw.choice(sorted(LINEAR)), draw.choice(["lora", "rslora", "dora", "adalora"])
    targets = draw.sample(LINEAR[base] + OTHER[base] * (method != "adalora"), draw.randint(1, 3))
    if method == "adalora":
        config = adalora(*targets, init_r=draw.randint(4, 9), lora_alpha=draw.randint(1, 20))
    else:
        config = lora(
            *targets,
            r=draw.randint(1, 20),
            lora_alpha=draw.choice([1, 2.5, 8]),
            use_rslora=method == "rslora",
            use_dora=method == "dora",
            rank_pattern={draw.choice(targets): draw.randint(1, 8)},
            alpha_pattern={pattern: draw.randint(1, 5) for pattern in draw.sample([*targets, r"0\..*"], 2)},
        )
    dtype = draw.choice([torch.float32, torch.float16, torch.bfloat16])
    prune = method == "adalora" and len(targets) > 1 and draw.random() < 0.5
    case = make_case(tmp_path, base, config, dtype=dtype, prune=prune, strength=0.1)

    cli("convert", case.adapter, "--out", "whole", "--dtype", "float32", *UNVERIFIED)
    assert case.error_of("whole") < 5e-5
    monkeypatch.setattr("hubtool.tensors.lazy.BLOCK_ELEMENTS", draw.choice([1, 40, 100, 333]))
    cli("convert", case.adapter, "--out", "in-blocks", "--dtype", "float32", *UNVERIFIED)
    assert hashes("in-blocks") == hashes("whole")
