"""Releases of what transformers 5 saved, loaded in the real transformers 4.57."""

import json
from pathlib import Path

import pytest
import torch
import transformers as T
from safetensors.torch import save_file

from hubtool.models.older_readers import TESTED_IN_OLDEST
from tests.routes.test_gguf import LLAMA3_ROPE, YARN
from tests.routes.test_gguf_models import MODELS
from tests.support.chat_models import write_chat_model
from tests.support.older_transformers import run_in_transformers
from tests.support.peft_cases import BASES
from tests.support.plain import UNVERIFIED, read_json
from tests.support.trained_runs import SENTENCES, save_base, word_tokenizer

TEXT = "It's 12 o'clock <|im_end|> in the harbour"
THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 123.0}}
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "vocab_size": 640,
    "initializer_range": 0.3,
}
DECODERS = {
    "llama": ("llama", "llama-bpe", {"rope_parameters": LLAMA3_ROPE}),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "qwen2", THETA),
    "gpt2": ("gpt2", "gpt-2", {}),
    **{
        name: MODELS[name]
        for name in ("mistral", "mixtral", "smollm3", "qwen2_moe", "qwen3_moe", "phi3", "phi4-mini", "gemma2", "gemma3")
    },
}
LOCAL_AND_GLOBAL = {
    "full_attention": THETA["rope_parameters"],
    "sliding_attention": {"rope_type": "default", "rope_theta": 7.0},
}


def untied_t5():
    """As transformers 5 holds flan-t5."""
    model = BASES["t5"]()
    model.config.scale_decoder_outputs, model.lm_head.weight = False, torch.nn.Parameter(torch.randn(64, 16))
    return model


OTHERS = {
    "gpt_neox": lambda: T.GPTNeoXForCausalLM(
        T.GPTNeoXConfig(**SMALL, rope_parameters=THETA["rope_parameters"] | {"partial_rotary_factor": 0.5})
    ),
    "roberta": lambda: T.RobertaForSequenceClassification(T.RobertaConfig(**SMALL)),
    "modernbert": lambda: T.ModernBertForMaskedLM(
        T.ModernBertConfig(**SMALL, pad_token_id=0, rope_parameters=LOCAL_AND_GLOBAL)
    ),
    "untied t5": untied_t5,
    "gemma3 with vision": lambda: T.Gemma3ForConditionalGeneration(
        T.Gemma3Config(
            text_config=T.Gemma3TextConfig(
                **SMALL | {"num_hidden_layers": 6}, num_key_value_heads=1, head_dim=16, rope_parameters=LOCAL_AND_GLOBAL
            ),
            vision_config=T.SiglipVisionConfig(**SMALL, image_size=8, patch_size=4),
            mm_tokens_per_image=4,
        )
    ),
    **{name: BASES[name] for name in ("bert-cls", "t5", "whisper", "vit")},
}
LOAD_EACH = """
import json, pathlib, torch, transformers as T
from safetensors.torch import load_file
found = {}
for folder in pathlib.Path(sys.argv[1]).glob("*/out"):
    inputs = load_file(folder.parent / "trained.safetensors")
    wanted, name = inputs.pop("logits"), json.loads((folder / "config.json").read_text())["architectures"][0]
    try:
        with torch.no_grad():
            logits = getattr(T, name).from_pretrained(folder, attn_implementation="eager")(**inputs).logits
        has_tokenizer = (folder / "tokenizer.json").exists()
        ids = T.AutoTokenizer.from_pretrained(folder)(sys.argv[2]).input_ids if has_tokenizer else None
        if has_tokenizer:
            prompt = T.AutoTokenizer.from_pretrained(folder)(sys.argv[2], return_tensors="pt")
            getattr(T, name).from_pretrained(folder).generate(**prompt, max_new_tokens=1)
        found[folder.parent.name] = float((logits - wanted).abs().max() / wanted.abs().max()), ids
    except Exception as error:
        found[folder.parent.name] = repr(error), None
print(json.dumps(found))
"""


def saved(name, folder):
    if name in OTHERS:
        torch.manual_seed(0)
        OTHERS[name]().save_pretrained(folder / "base")
        return
    model_type, style, config = DECODERS[name]
    write_chat_model(folder, model_type, style, **config)
    tokenizer = T.AutoTokenizer.from_pretrained(folder / "base")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_end|>"]})
    tokenizer.save_pretrained(folder / "base")


def test_the_families_that_people_fine_tune(cli, tmp_path):
    ids, types = {}, set()
    for name in (*DECODERS, *OTHERS):
        folder = tmp_path / name
        saved(name, folder)
        config = read_json(folder / "base/config.json")
        model = getattr(T, config["architectures"][0]).from_pretrained(folder / "base", attn_implementation="eager")
        shapes = {"pixel_values": (1, 3, 8, 8), "input_features": (1, 8, 20)}
        kind, tokens = model.main_input_name, torch.arange(4, 22)[None]
        inputs = {kind: torch.randn(shapes[kind]) if kind in shapes else tokens}
        inputs |= {"decoder_input_ids": tokens.clone()} if model.config.is_encoder_decoder else {}
        save_file(inputs | {"logits": model(**inputs).logits.detach().contiguous()}, folder / "trained.safetensors")
        cli("convert", folder / "base", "--out", folder / "out")
        assert "transformers 4.57 or later" in (folder / "out/README.md").read_text("utf-8")
        ids[name] = T.AutoTokenizer.from_pretrained(folder / "base")(TEXT).input_ids if name in DECODERS else None
        types.add(config["model_type"])
    found = json.loads(run_in_transformers("4.57", LOAD_EACH, tmp_path, TEXT))
    assert {name: error for name, (error, _) in found.items() if isinstance(error, str) or error > 1e-4} == {}
    assert {name: found[name][1] for name in ids} == ids and types == set(TESTED_IN_OLDEST)


def test_another_architecture_claims_only_the_version_that_checked_it(cli):
    BASES["gpt-oss"]().save_pretrained("model")
    cli("convert", "model", "--out", "out", *UNVERIFIED)
    assert "transformers 5.27 or later" in Path("out/README.md").read_text("utf-8")


IN_VERSION_5 = """
import json, sentence_transformers as S
assert S.__version__.startswith("5.")
texts = json.loads(sys.argv[1])
print(json.dumps({
    "cls": S.SentenceTransformer("cls-out").encode(texts).tolist(),
    "dense": S.SentenceTransformer("dense-out").encode_query(texts).tolist(),
    "reranker": S.CrossEncoder("reranker-out").predict([(text, texts[0]) for text in texts]).tolist(),
}))
"""


def test_sentence_transformers_5_gives_the_same_vectors_and_scores(cli, tmp_path):
    import sentence_transformers as S
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    base, texts = save_base(tmp_path / "base", T.BertModel, word_tokenizer()), [*SENTENCES[:2], " ".join(SENTENCES)]
    scorer = save_base(tmp_path / "scorer", T.BertForSequenceClassification, word_tokenizer(), num_labels=1)
    joined = [Transformer(base, max_seq_length=12), Pooling(16, ("max", "mean")), Dense(32, 8), Normalize()]
    models = {
        "cls": S.SentenceTransformer(modules=[Transformer(base), Pooling(16, "cls")], device="cpu"),
        "dense": S.SentenceTransformer(modules=joined, prompts={"query": "the "}, device="cpu"),
        "reranker": S.CrossEncoder(scorer, activation_fn=torch.nn.Identity(), device="cpu"),
    }
    for name, model in models.items():
        model.save(name)
        cli("convert", name, "--out", f"{name}-out")
    wanted = {
        "cls": models["cls"].encode(texts),
        "dense": models["dense"].encode_query(texts),
        "reranker": models["reranker"].predict([(text, texts[0]) for text in texts]),
    }
    found = json.loads(run_in_transformers("4.57", IN_VERSION_5, json.dumps(texts)))
    for name, values in wanted.items():
        assert torch.tensor(found[name]).numpy() == pytest.approx(values, abs=1e-5), name
    embedder, reranker = (Path(f"{name}-out/README.md").read_text("utf-8") for name in ("cls", "reranker"))
    assert "# Sentence embedding model" in embedder and "# Reranker" in reranker and "LABEL_0" not in reranker
