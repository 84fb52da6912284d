"""Each kind of adapter, built with peft, against the live unmerged model."""

import re

import peft
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file

from tests.support.peft_cases import adalora, lora, make_case
from tests.support.plain import UNVERIFIED, edit_json, editing_tensors, read_json, write_json

EMBEDDINGS = ["embed_tokens", "lm_head"]
NO_EMBEDDINGS = {"save_embedding_layers": False}
THREE_LABELS = {"load_as": T.BertForSequenceClassification, "num_labels": 3}
STREAMED = {
    "lora": ("llama", lora(), {}),
    "all-linear": ("llama-tied", lora(target_modules="all-linear", task_type="CAUSAL_LM"), {}),
    "rslora": ("llama", lora(use_rslora=True), {}),
    "patterns": (
        "llama",
        lora(rank_pattern={r"layers\.0\..*q_proj": 2, "proj": 1}, alpha_pattern={"v_proj": 12, r"0\..*": 2}),
        {},
    ),
    "some layers": ("llama", lora(layers_to_transform=[1], layers_pattern="layers"), {}),
    "excluded": ("llama", lora(target_modules=r".*_proj", exclude_modules=["k_proj"]), {}),
    "dora": ("whisper", lora("q_proj", "fc1", use_dora=True), {}),
    "dora on an embedding": ("llama", lora("embed_tokens", use_dora=True), {}),
    "dora on Conv1D": ("gpt2", lora("c_attn", "c_proj", use_dora=True, use_rslora=True), {}),
    "dora on Conv1d": ("whisper", lora("conv1", "conv2", use_dora=True), {}),
    "dora on a tied head": ("llama-tied", lora("lm_head", use_dora=True), {}),
    "adalora": ("whisper", adalora("q_proj", "fc2", use_rslora=True), {}),
    "adalora pruned": ("whisper", adalora("q_proj", "k_proj", "fc2"), {"prune": True}),
    "adalora on Conv1D": ("gpt2", adalora("c_attn", "c_proj"), {}),
    "Conv1D": ("gpt2", lora("c_attn", "c_proj", "c_fc"), {}),
    "Conv1D and its tied head": ("gpt2", lora("c_proj", "lm_head", "wpe"), {}),
    "Conv1d": ("whisper", lora("conv1", "conv2"), {}),
    "Conv2d": ("resnet", lora("convolution"), {}),
    "batch norm saved": ("resnet", lora("convolution", modules_to_save=["normalization", "classifier"]), {}),
    "raw audio": ("wav2vec2", lora(), {}),
    "embedding": ("llama", lora("embed_tokens", "q_proj"), {}),
    "scaled embedding": ("gemma", lora("embed_tokens", "q_proj"), {}),
    "all biases": ("whisper", lora(bias="all"), {}),
    "all biases, one of them tied": ("bert-mlm", lora("query", bias="all"), {}),
    "the targets' biases": ("whisper", lora("q_proj", "k_proj", bias="lora_only"), {}),
    "lora_bias": ("whisper", lora(lora_bias=True, bias="lora_only"), {}),
    "tokens": ("llama", lora(trainable_token_indices=[9, 3, 40]), {}),
    "tokens, tied": ("llama-tied", lora(trainable_token_indices=[9, 3, 40]), {}),
    "tokens by layer": ("llama", lora(trainable_token_indices={"embed_tokens": [5, 1], "lm_head": [7]}), {}),
    "tokens in a larger vocabulary": ("llama-tied", lora(trainable_token_indices=[66, 64]), {"resize": 68}),
    "tokens in T5": ("t5", lora("q", trainable_token_indices={"shared": [9, 3]}), {}),
    "saved modules": ("llama", lora(modules_to_save=[*EMBEDDINGS, "norm"]), {}),
    "saved head, tied": ("llama-tied", lora(modules_to_save=["lm_head"]), {}),
    "saved embedding, tied": ("llama-tied", lora(modules_to_save=["embed_tokens"]), {}),
    "saved and trained apart": ("llama-tied", lora(modules_to_save=EMBEDDINGS), {}),
    "saved and kept tied": ("llama-tied", lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True), {}),
    "saved T5 head": ("t5", lora("q", modules_to_save=["lm_head"]), {}),
    "tied head": ("llama-tied", lora("lm_head"), {}),
    "tied head, base layer unsaved": ("llama-tied", lora("lm_head"), {"save": NO_EMBEDDINGS}),
    "tied embedding": ("llama-tied", lora("embed_tokens"), {}),
    "tied and shared": ("llama-tied", lora("embed_tokens", ensure_weight_tying=True), {}),
    "tied T5 head": ("t5", lora("q", "lm_head"), {}),
    "tied T5 embeddings": ("t5", lora("embed_tokens"), {}),
    "tied Whisper head": ("whisper", lora("proj_out"), {}),
    "tied BART head": ("bart", lora("lm_head"), {}),
    "tied BERT decoder": ("bert-mlm", lora("decoder"), {}),
    "larger vocabulary": ("llama", lora(modules_to_save=EMBEDDINGS), {"resize": 68}),
    "larger, with LoRA on top": ("llama", lora(*EMBEDDINGS), {"resize": 68}),
    "larger and tied": ("llama-tied", lora(), {"resize": 68}),
    "larger, with the head saved": ("llama-tied", lora(modules_to_save=["lm_head"]), {"resize": 68}),
    "larger Whisper": ("whisper", lora(), {"resize": 68}),
    "larger BART": ("bart", lora(), {"resize": 68}),
    "larger T5": ("t5", lora("q"), {"resize": 68}),
    "smaller vocabulary": ("llama", lora(modules_to_save=EMBEDDINGS), {"resize": 60}),
    "smaller and unsaved": ("llama", lora(*EMBEDDINGS), {"resize": 60, "save": NO_EMBEDDINGS}),
    "retrained classifier": ("bert-cls", lora("query", task_type="SEQ_CLS"), {}),
    "new classifier": ("bert", lora("query", task_type="SEQ_CLS"), THREE_LABELS),
    "other labels": ("bert-cls", lora("query", task_type="SEQ_CLS"), THREE_LABELS | {"ignore_mismatched_sizes": True}),
    "new token classifier": (
        "bert-mlm",
        lora("query", task_type="TOKEN_CLS"),
        {"load_as": T.BertForTokenClassification, "num_labels": 5},
    ),
    "classifier on a decoder": (
        "gpt2",
        lora("c_attn", task_type="SEQ_CLS"),
        {"load_as": T.GPT2ForSequenceClassification},
    ),
    "encoder alone": ("bert", lora("query", task_type="FEATURE_EXTRACTION"), {"load_as": T.BertModel}),
    "sharded base": ("llama", lora(), {"shard": "5KB"}),
    "renamed head": ("neox", lora("lm_head", "dense"), {}),
    "renamed modules": ("vit", lora(modules_to_save=["classifier"]), {}),
    "fused experts": ("mixtral", lora(target_parameters=["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]), {}),
    "experts stored fused and transposed": ("gpt-oss", lora(target_parameters=["gate_up_proj", "down_proj"]), {}),
    "one layer's experts, with a rank of their own": (
        "mixtral",
        lora(target_modules=[], target_parameters=["1.mlp.experts.down_proj"], rank_pattern={"down_proj": 2}),
        {},
    ),
    "attention beside fused experts": ("mixtral", lora(), {}),
}
THROUGH_PEFT = {
    "IA3": ("whisper", peft.IA3Config(target_modules=["k_proj", "fc2"], feedforward_modules=["fc2"]), {}),
    "LoHa": ("llama", peft.LoHaConfig(r=2, target_modules=["q_proj"]), {}),
    "LoKr on a tied head": ("llama-tied", peft.LoKrConfig(r=2, target_modules=["q_proj", "lm_head"]), {}),
    "LoHa on T5's tied head": ("t5", peft.LoHaConfig(r=2, target_modules=["lm_head"]), {}),
    "VeRA": ("llama", peft.VeraConfig(r=4, target_modules=["q_proj"]), {}),
    "tokens alone": ("llama-tied", peft.TrainableTokensConfig(token_indices=[3, 9]), {}),
    "PiSSA": ("llama", lora(init_lora_weights="pissa"), {}),
    "OLoRA": ("llama", lora(init_lora_weights="olora"), {}),
    "replicated layers": ("llama", lora(layer_replication=[[0, 2], [0, 1]]), {}),
}


@pytest.mark.parametrize("kind", [*STREAMED, *THROUGH_PEFT])
def test_merge_equals_the_unmerged_model(kind, cli, tmp_path):
    base, config, options = (STREAMED | THROUGH_PEFT)[kind]
    case = make_case(tmp_path, base, config, **options)
    result = cli("convert", case.adapter, "--out", "out")
    assert case.error_of("out") < 2e-5
    assert read_json("out/hubtool.json")["reproducible"] == (kind in STREAMED)
    assert ("may differ in the last bits" in result.err) == (kind in THROUGH_PEFT)


@pytest.mark.parametrize(("kind", "tied"), [("tied head", False), ("tied and shared", True), ("tokens, tied", True)])
def test_weights_are_untied_only_when_they_differ(kind, tied, cli, tmp_path):
    cli("convert", make_case(tmp_path, *STREAMED[kind][:2]).adapter, "--out", "out", *UNVERIFIED)
    assert read_json("out/config.json")["tie_word_embeddings"] is tied
    assert ("lm_head.weight" not in load_file("out/model.safetensors")) is tied


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_base_is_rounded_once(dtype, cli, tmp_path):
    case = make_case(tmp_path, "llama", lora(modules_to_save=["norm"]), dtype=dtype)
    cli("convert", case.adapter, "--out", "half")
    cli("convert", case.adapter, "--out", "full", "--dtype", "float32")
    assert case.error_of("full") < 2e-5
    half, full = (load_file(f"{name}/model.safetensors") for name in ("half", "full"))
    for name, exact in full.items():
        steps_from_nearest = (half[name].view(torch.int16) - exact.to(dtype).view(torch.int16)).abs().max()
        assert half[name].dtype == dtype and steps_from_nearest <= any(
            part in name for part in ("q_proj", "v_proj", "norm")
        )
    assert read_json("full/config.json")["dtype"] == "float32"


def test_pickled_base_and_adapter(cli, tmp_path):
    case = make_case(tmp_path, "llama-tied", lora("lm_head", "q_proj"), save={"safe_serialization": False})
    state = load_file(case.base / "model.safetensors")
    torch.save(state | {"lm_head.weight": state["model.embed_tokens.weight"]}, case.base / "pytorch_model.bin")
    (case.base / "model.safetensors").unlink()
    cli("convert", case.adapter, "--out", "out")
    assert case.error_of("out") < 2e-5


def test_t5_whose_stored_head_is_its_own(cli, tmp_path):
    """As in flan-t5: transformers 5 says that it is tied, and the files say otherwise."""
    base = make_case(tmp_path / "first", "t5", lora("q")).base
    edit_json(base / "config.json", tie_word_embeddings=False, scale_decoder_outputs=False)
    state = load_file(base / "model.safetensors")
    save_file(state | {"lm_head.weight": torch.randn(64, 16)}, base / "model.safetensors")
    case = make_case(tmp_path, base, lora("q", "lm_head"), load_as=T.T5ForConditionalGeneration)
    cli("convert", case.adapter, "--out", "out")
    assert case.error_of("out") < 2e-5


def rename(path, pattern, replacement):
    with editing_tensors(path) as tensors:
        for name in list(tensors):
            tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)


@pytest.mark.parametrize(
    ("kind", "file", "pattern", "replacement"),
    [
        ("Conv1D", "base", r"^transformer\.", ""),
        ("Conv1D and its tied head", "base", r"^transformer\.", ""),
        ("classifier on a decoder", "base", r"^transformer\.", ""),
        ("all biases, one of them tied", "base", r"LayerNorm\.bias", "LayerNorm.beta"),
        ("new classifier", "base", r"LayerNorm\.weight", "LayerNorm.gamma"),
        ("lora", "adapter", r"^", "base_model.model."),
        ("lora", "adapter", r"^", "_orig_mod."),
        ("lora", "adapter", r"\.weight", ".default.weight"),
        ("dora", "adapter", r"vector$", "vector.weight"),
        ("retrained classifier", "adapter", r"classifier\.", "classifier.modules_to_save.default."),
    ],
)
def test_older_key_spellings(kind, file, pattern, replacement, cli, tmp_path):
    base, config, options = STREAMED[kind]
    case = make_case(tmp_path, base, config, **options)
    rename(next(getattr(case, file).glob("*.safetensors")), pattern, replacement)
    cli("convert", case.adapter, "--out", "out")
    assert case.error_of("out") < 2e-5


@pytest.mark.parametrize("saved", [None, ["classifier"]])
def test_adapter_saved_before_transformers_renamed_the_modules(saved, cli, tmp_path):
    config = lora(
        "q_proj", rank_pattern={r"0\.attention\.q_proj": 2}, alpha_pattern={"q_proj": 9}, modules_to_save=saved
    )
    case = make_case(tmp_path, "vit", config)
    rename(
        case.adapter / "adapter_model.safetensors",
        r"layers\.(\d)\.attention\.q_proj",
        r"encoder.layer.\1.attention.attention.query",
    )
    patterns = {"rank_pattern": {"0.attention.attention.query": 2}, "alpha_pattern": {"query": 9}}
    edit_json(case.adapter / "adapter_config.json", target_modules=["query"], **patterns)
    cli("convert", case.adapter, "--out", "out")
    assert case.error_of("out") < 2e-5
    edit_json(case.adapter / "adapter_config.json", target_modules=["query", "value"])
    assert "partial" in cli("convert", case.adapter, "--out", "out", code=2).err


@pytest.mark.parametrize("kind", ["lora", "adalora", "Conv1D"])
def test_older_and_newer_configs(kind, cli, tmp_path):
    case = make_case(tmp_path, *STREAMED[kind][:2])
    kept = ("peft_type", "base_model_name_or_path", "r", "init_r", "lora_alpha", "target_modules")
    old = {key: value for key, value in read_json(case.adapter / "adapter_config.json").items() if key in kept}
    write_json(
        case.adapter / "adapter_config.json",
        **old,
        enable_lora=None,
        merge_weights=False,
        fan_in_fan_out=False,
        future=None,
    )
    cli("convert", case.adapter, "--out", "out")
    assert case.error_of("out") < 2e-5


def test_labels_of_a_new_head(cli, tmp_path):
    case = make_case(tmp_path, "bert", lora("query", task_type="SEQ_CLS"), **THREE_LABELS)
    assert "3 classes" in cli("convert", case.adapter, "--set", "labels=a,b", code=2).err
    cli("convert", case.adapter, "--out", "out", "--set", "labels=bad,fair,good")
    assert T.AutoConfig.from_pretrained("out").id2label == {0: "bad", 1: "fair", 2: "good"}
    assert not any(name.startswith("cls.") for name in load_file("out/model.safetensors"))


def test_conv1d_table_matches_transformers():
    from pathlib import Path

    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

    from hubtool.routes.adapter.merging.layout import CONV1D_LAYERS, CONV1D_MODEL_TYPES

    layers = {
        path.parent.name: set(found)
        for path in (Path(T.__file__).parent / "models").glob("*/modeling_*.py")
        if (found := re.findall(r"self\.(\w+) = Conv1D\(", path.read_text(encoding="utf-8")))
    }
    types = {name for name in CONFIG_MAPPING_NAMES if model_type_to_module_name(name) in layers}
    assert types == CONV1D_MODEL_TYPES
    assert set().union(*layers.values()) == set(CONV1D_LAYERS)
