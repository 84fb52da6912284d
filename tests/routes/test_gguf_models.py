"""Each GGUF architecture and tokenizer in the real llama.cpp, and a planted fault for each way in which it differs."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as T
from safetensors.torch import save_file

from hubtool.formats.gguf import mapping, model, vocabulary
from hubtool.formats.gguf.architectures import ARCHITECTURES, Decoder
from hubtool.formats.gguf.llama_server import serving
from tests.support.chat_models import merged, write_chat_model
from tests.support.gguf_files import needs_llama_cpp
from tests.support.qlora import advised

pytestmark = needs_llama_cpp
GGUF = ("--format", "gguf", "--out", "out")
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.0, 1.3, 1.9, 2.5], "long_factor": [1.1, 3.0, 9.0, 20.0]}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 512}
SCALED = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODELS = {
    "llama2": ("llama", "model-alone", {"template": None}),
    "mistral": ("mistral", "llama2", {"sliding_window": 24}),
    "nemo": ("mistral", "tekken", {"sliding_window": None, "head_dim": 32}),
    "mixtral": ("mixtral", "llama2", {"num_local_experts": 4}),
    "smollm3": ("smollm3", "llama-bpe", {"num_hidden_layers": 5}),
    "qwen2_moe": ("qwen2_moe", "qwen2", EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3_moe": ("qwen3_moe", "qwen2", EXPERTS | {"norm_topk_prob": True}),
    "phi3": ("phi3", "phi3", {"sliding_window": 2047}),
    "phi4-mini": (
        "phi3",
        "gpt-4o",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 1024, "tie_word_embeddings": True},
    ),
    "gemma2": (
        "gemma2",
        "gemma",
        GEMMA | {"num_hidden_layers": 3, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3-short": ("gemma3_text", "gemma", GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "gemma3": ("gemma3_text", "gemma", GEMMA | {"num_hidden_layers": 7, "rope_parameters": SCALED}),
}


def made(name, **changes):
    model_type, style, config = MODELS[name]
    return write_chat_model(Path.cwd(), model_type, style, **config | changes)


def error_in_llama_cpp(live, path):
    """Runs the whole published file, which verification does not."""
    ids = torch.randint(0, 600, (1, 20), generator=torch.Generator().manual_seed(0))
    live.set_attn_implementation("eager")
    wanted = live(ids).logits[0, -1].log_softmax(-1).detach().numpy()
    with serving(path) as server:
        return abs(server.log_probabilities(ids[0].tolist()) - wanted).max() / (wanted.max() - wanted.min())


def the_file():
    [path] = Path("out").glob("*.gguf")
    return path


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_transformers(name, cli, record_property, without_ollama):
    adapter = made(name)
    report = cli("convert", adapter, *GGUF, "--json").json["verification"]
    record_property("error", report["measures"][0]["error"])
    assert report["measures"][0]["error"] < report["tolerance"] / 3
    assert error_in_llama_cpp(merged(adapter), the_file()) < report["tolerance"]
    card = Path("out/README.md").read_text("utf-8")
    assert ("sliding window of" in card) == (name in ("mistral", "phi3"))
    assert ("puts a space before" in card) == (name in ("llama2", "mistral", "mixtral", "phi3"))


def test_long_rope_factors(cli):
    adapter = made("phi4-mini", original_max_position_embeddings=16)
    cli("convert", adapter, *GGUF)
    assert error_in_llama_cpp(merged(adapter), the_file()) < 5e-5


def test_gemma_27b_is_known_by_its_layers(cli):
    adapter = made("gemma2", num_hidden_layers=46, head_dim=32, query_pre_attn_scalar=16, initializer_range=0.02)
    cli("convert", adapter, *GGUF)
    assert error_in_llama_cpp(merged(adapter), the_file()) < 5e-3


def test_gemma_3_with_no_processor_gives_its_text_model_if_asked(cli):
    text = T.AutoConfig.from_pretrained(made("gemma3").parent / "base")
    vision = T.SiglipVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
    )
    tokens = {"mm_tokens_per_image": 4, "image_token_index": 639, "boi_token_index": 637, "eoi_token_index": 638}
    whole = T.Gemma3ForConditionalGeneration(
        T.Gemma3Config(text_config=text, vision_config=vision, eos_token_id=2, **tokens)
    )
    whole.save_pretrained("base")
    cli("convert", "base", *GGUF, *advised(cli("convert", "base", *GGUF, code=2).err, "--set vision"))
    assert "only its text model" in Path("out/README.md").read_text("utf-8")
    assert error_in_llama_cpp(whole.eval(), the_file()) < 1.5e-3


def test_experts_that_were_saved_fused(cli):
    live = merged(made("qwen3_moe"))
    save_file(live.state_dict(), "base/model.safetensors", {"format": "pt"})
    cli("convert", "base", *GGUF)
    assert error_in_llama_cpp(live, the_file()) < 5e-5


def row_with(model_type, **changes):
    return lambda patch: patch.setitem(ARCHITECTURES, model_type, replace(ARCHITECTURES[model_type], **changes))


def header_with(method, value):
    import gguf

    honest = getattr(gguf.GGUFWriter, method)
    return lambda patch: patch.setattr(gguf.GGUFWriter, method, lambda writer, _: honest(writer, value))


def in_one_layer(patch):
    honest = mapping._transformed
    patch.setattr(
        mapping,
        "_transformed",
        lambda name, tensor, decoder: tensor if name == "blk.4.attn_k.weight" else honest(name, tensor, decoder),
    )


def experts_reversed(patch):
    honest = vars(mapping.ops)
    reversing = {"joined_rows": lambda parts: honest["joined_rows"](parts[::-1])}
    patch.setattr(mapping, "ops", SimpleNamespace(**honest | reversing))


FAULTS = {
    "norms without the one": ("gemma2", row_with("gemma2", adds_one_to_norms=False)),
    "no query scale": ("gemma3", lambda patch: patch.setattr(Decoder, "query_scale", 1.0)),
    "another cap on attention": ("gemma2", header_with("add_attn_logit_softcapping", 50.0)),
    "another cap on logits": ("gemma2", header_with("add_final_logit_softcapping", 30.0)),
    "another local theta": ("gemma3", header_with("add_rope_freq_base_swa", 1e4)),
    "another window": ("gemma3", header_with("add_sliding_window", 1024)),
    "another epsilon": ("gemma3", header_with("add_layer_norm_rms_eps", 1e-3)),
    "no permutation": ("smollm3", row_with("smollm3", rotates_neighbours=False)),
    "no permutation in a later layer": ("smollm3", in_one_layer),
    "experts in another order": ("qwen2_moe", experts_reversed),
    "gate and up swapped": (
        "mixtral",
        lambda patch: patch.setattr(mapping, "_MIXTRAL_PARTS", {"w1": "up_proj", "w2": "down_proj", "w3": "gate_proj"}),
    ),
    "fewer experts used": ("qwen3_moe", header_with("add_expert_used_count", 1)),
    "no attention factor": ("phi4-mini", header_with("add_rope_scaling_attn_factors", 1.0)),
    "a context past the window": ("mistral", header_with("add_context_length", 2048)),
    "no space before a text": ("mistral", header_with("add_add_space_prefix", False)),
    "scores in another order": (
        "mistral",
        lambda patch: patch.setattr(vocabulary, "scores_of", lambda _, pieces: list(map(float, range(len(pieces))))),
    ),
    "not named for Phi-3's tokenizer": (
        "phi3",
        lambda patch: patch.setattr(model, "name_for_tokenizer", lambda name, _: name),
    ),
    "another pre-tokenizer": ("nemo", header_with("add_tokenizer_pre", "llama-bpe")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, cli, monkeypatch, record_property):
    name, plant = FAULTS[fault]
    made(name)
    plant(monkeypatch)
    error = cli("convert", "base", *GGUF, "--quantize", "q8_0", code=1).err
    record_property("error", error.partition("error:")[2][:90])
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("smollm3", {"no_rope_layers": [1, 1, 1, 0, 0]}, "do not repeat every 4"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
    ],
)
def test_what_llama_cpp_has_built_in_is_refused_by_name(name, changes, reason, cli):
    assert reason in cli("convert", made(name, **changes), *GGUF, "--verify", "none", code=2).err


def test_a_shared_experts_gate_is_quantized(cli):
    assert "Q5_K_M" in cli("convert", made("qwen2_moe"), *GGUF, "--quantize", "q5_k_m").out
