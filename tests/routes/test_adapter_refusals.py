"""Adapters that cannot be merged are refused with the reason, with or without verification."""

from pathlib import Path

import peft
import pytest
import transformers as T

from tests.support.peft_cases import adalora, lora, make_case, save_base
from tests.support.plain import UNVERIFIED, edit_json, editing_tensors, read_json


def dropping(text):
    def edit(case):
        with editing_tensors(case.adapter / "adapter_model.safetensors") as tensors:
            for name in [name for name in tensors if text in name]:
                del tensors[name]

    return edit


def configured(**changes):
    return lambda case: edit_json(case.adapter / "adapter_config.json", **changes)


def wider_base(case):
    T.LlamaForCausalLM(T.LlamaConfig.from_pretrained(case.base, hidden_size=32)).save_pretrained(case.base)


UNTRAINED = {"strength": 0}
REFUSED = {
    "prompt tuning": (
        "llama",
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        {},
        None,
        "virtual tokens",
    ),
    "aLoRA": ("llama", lora(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), {}, None, "invocation tokens"),
    "random PiSSA": ("llama", lora(init_lora_weights="pissa_niter_1"), {}, None, "changed the base"),
    "LoftQ": ("llama", lora(), {}, configured(init_lora_weights="loftq"), "changed the base"),
    "unknown option": ("llama", lora(), {}, configured(use_future=True), "use_future"),
    "empty": ("llama", lora(), {}, dropping(""), "empty"),
    "half a module": ("llama", lora(), {}, dropping("0.self_attn.q_proj.lora_B"), "partial"),
    "a module missing": ("llama", lora(), {}, dropping("1.self_attn.q_proj"), "partial"),
    "a saved module missing": ("llama", lora(modules_to_save=["norm"]), {}, dropping("model.norm"), "partial"),
    "trained biases missing": ("whisper", lora(bias="all"), {}, dropping("fc1.bias"), "partial"),
    "tokens missing": ("llama", lora(trainable_token_indices=[3]), {}, dropping("tokens"), "partial"),
    "DoRA's magnitudes missing": ("llama", lora(use_dora=True), {}, dropping("magnitude"), "partial"),
    "DoRA not in the config": ("llama", lora(use_dora=True), {}, configured(use_dora=False), "does not call for"),
    "another rank": ("llama", lora(), {}, configured(r=8), "scale is unknown"),
    "another initial rank": ("llama", adalora(), {}, configured(init_r=12), "scale is unknown"),
    "untargeted weights": ("llama", lora(), {}, configured(target_modules=["q_proj"]), "does not target"),
    "untrained": ("llama", lora(), UNTRAINED, None, "untrained"),
    "untrained AdaLoRA": ("llama", adalora(), UNTRAINED, None, "untrained"),
    "untrained DoRA with extras": (
        "llama",
        lora(use_dora=True, modules_to_save=["norm"], trainable_token_indices=[2]),
        UNTRAINED,
        None,
        "untrained",
    ),
    "untrained with a new head": (
        "bert",
        lora("query", task_type="SEQ_CLS"),
        UNTRAINED | {"load_as": T.BertForSequenceClassification},
        None,
        "untrained",
    ),
    "a random pooler": (
        "bert-mlm",
        lora("query", task_type="SEQ_CLS"),
        {"load_as": T.BertForSequenceClassification},
        None,
        "neither",
    ),
    "unsaved new rows": (
        "llama",
        lora("embed_tokens"),
        {"resize": 68, "save": {"save_embedding_layers": False}},
        None,
        "neither",
    ),
    "no bias to add to": ("llama", lora(lora_bias=True), {}, None, "has none"),
    "a wider base": ("llama", lora(), {}, wider_base, "--base"),
    "another architecture": ("llama", lora(), {}, lambda case: save_base(case.base, "gpt2"), "--base"),
    "quantized": (
        "llama",
        lora(),
        {},
        lambda case: edit_json(case.base / "config.json", quantization_config={"bits": 4}),
        "full-precision",
    ),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_refused_with_the_reason(kind, cli, tmp_path):
    base, config, options, spoil, reason = REFUSED[kind]
    case = make_case(tmp_path, base, config, **options)
    if spoil:
        spoil(case)
    assert reason in cli("convert", case.adapter, *UNVERIFIED, code=2).err
    assert not Path("dist").exists()


@pytest.mark.parametrize(
    ("options", "spoil", "flags", "reason"),
    [
        ({}, None, UNVERIFIED, "needs the forward check"),
        (UNTRAINED, None, (), "no effect"),
        ({}, dropping("layers.1"), (), "partial"),
        ({}, configured(use_future=True), (), "use_future"),
        ({}, configured(peft_type="FUTURE"), (), "Upgrade peft"),
    ],
)
def test_refusals_on_the_way_through_peft(options, spoil, flags, reason, cli, tmp_path):
    case = make_case(tmp_path, "llama", peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), **options)
    if spoil:
        spoil(case)
    assert reason in cli("convert", case.adapter, *flags, code=2).err


def test_a_time_series_model_is_run(cli, tmp_path):
    case = make_case(tmp_path, "patchtst", lora())
    cli("convert", case.adapter, "--out", "out")
    assert read_json("out/hubtool.json")["verification"]["level"] == "forward"


def test_base_with_its_own_code_runs_only_on_request(cli, adapter, tmp_path):
    base, reading = adapter.parent / "base", tmp_path / "ran"
    (base / "own.py").write_text(
        f"import transformers\nopen({str(reading)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(base / "config.json", model_type="own", architectures=["Model"], auto_map=auto_map)
    assert "--trust-remote-code" in cli("convert", adapter, code=2).err
    assert not reading.exists()
    assert "trust_remote_code=True" in cli("convert", adapter, "--out", "out", "--trust-remote-code").out
    assert reading.exists() and Path("out/own.py").exists()
