"""Folders as trainers really leave them give the model that was trained, or a refusal whose advice works."""

import re
import shlex
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as T

from tests.support.peft_cases import BASES, lora, make_case, save_base
from tests.support.plain import UNVERIFIED, advised_setting, edit_json, hashes, read_json, write_json
from tests.support.tokenizers import CHAT_TEMPLATE, word_tokenizer

LINEAR = {"rope_type": "linear", "factor": 4.0}
THETA = 500.0


def write(path, text="{}"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def moved(folder, target):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.move(folder, target))


LEFT_BEHIND = {
    "ms-swift": {
        "additional_config.json": '{"lora_dtype": null, "lorap_lr_ratio": null, "lorap_emb_lr": 1e-06}',
        "args.json": '{"model_type": "llama", "learning_rate": 0.1, "rope_scaling": null, "new_special_tokens": []}',
        "converted/default/adapter_config.json": "{}",
    },
    "LLaMA-Factory": {
        "training_args.yaml": "learning_rate: 5.0e-05\nrope_scaling: none\n",
        "llamaboard_config.yaml": "top.rope_scaling: none\n",
        "pissa_init/adapter_model.safetensors": "",
        "pissa_converted/adapter_config.json": "{}",
    },
    "axolotl": {"snapshot.pickle": "", "tokens_state.json": "{}", "merged/config.json": "{}"},
    "Ollama": {"Modelfile": "FROM ."},
    "a script": {
        "lora_config.json": '{"r": 4, "lora_alpha": 7}',
        "config_used.json": '{"learning_rate": 0.1, "model_type": "llama"}',
        "train.log.1": "",
        "job.o4512": "",
    },
    "copying": {"adapter_config.json.sagemaker-uploaded": "", "adapter_config.json.bak": "{}"},
}


@pytest.mark.parametrize("trainer", LEFT_BEHIND)
def test_what_is_left_behind_changes_nothing(trainer, adapter, cli):
    cli("convert", adapter, "--out", "clean", *UNVERIFIED)
    for name, text in LEFT_BEHIND[trainer].items():
        write(adapter / name, text)
    cli("convert", adapter, "--out", "out", *UNVERIFIED)
    assert hashes("out") == hashes("clean")


def test_a_second_copy_of_the_tokenizer_is_harmless_and_the_only_copy_is_not(cli):
    case = make_case("case", "llama", lora())
    word_tokenizer().save_pretrained(case.adapter / "tokenizer")
    assert "tokenizer/" in cli("convert", case.adapter, *UNVERIFIED, code=2).err
    word_tokenizer().save_pretrained(case.adapter)
    cli("convert", case.adapter, *UNVERIFIED)


@pytest.mark.parametrize("name", ["adapter/adapter_model.safetensors", "final_projector/model.safetensors"])
def test_a_part_of_the_model_in_a_folder_with_a_harmless_name(name, adapter, cli):
    write(adapter / name)
    assert name in cli("convert", adapter, *UNVERIFIED, code=2).err


def test_pointing_at_the_adapters_file_sees_the_folders_beside_it(adapter, cli):
    write(adapter / "projector" / "model.safetensors")
    assert "projector/" in cli("convert", adapter / "adapter_model.safetensors", *UNVERIFIED, code=2).err


@pytest.mark.parametrize("inside", ["checkpoint-4", "checkpoint-4/adapter_model", "named"])
def test_config_and_tokenizer_that_lie_in_the_runs_folder(inside, cli):
    """axolotl saves both before it trains, and Trainer saves a named adapter below its tokenizer."""
    case = make_case("case", "llama", lora(), rope_parameters=LINEAR | {"rope_theta": THETA})
    word_tokenizer().save_pretrained(case.base)
    cli("convert", case.adapter, "--out", "alone", *UNVERIFIED)
    checkpoint = moved(case.adapter, f"run/{inside}")
    case.model.config.save_pretrained("run")
    word_tokenizer(eos_token="<end>", chat_template=CHAT_TEMPLATE).save_pretrained("run")
    if inside == "named":
        torch.save({}, "run/training_args.bin")

    warning = cli("convert", checkpoint, "--out", "out").err
    cli("convert", checkpoint, "--out", "ignored", *advised_setting(warning), *UNVERIFIED)
    assert hashes("ignored")["config.json"] == hashes("alone")["config.json"]
    assert T.AutoTokenizer.from_pretrained("ignored").chat_template is None
    assert case.error_of("out") < 2e-5 < 1e-3 < case.error_of("alone")
    assert T.AutoTokenizer.from_pretrained("out").chat_template == CHAT_TEMPLATE
    assert T.GenerationConfig.from_pretrained("out").eos_token_id == [3, 2]
    cli("reproduce", "out", "--source", checkpoint)
    cli("reproduce", "alone", "--source", checkpoint)  # its pins name none of those files
    Path("alone/hubtool.json").unlink()
    assert "rope_parameters" in cli("verify", "alone", "--source", checkpoint, code=1).err


def test_a_folder_that_is_no_run_lends_nothing(adapter, cli):
    cli("convert", adapter, "--out", "clean", *UNVERIFIED)
    word_tokenizer().save_pretrained(adapter.parent)
    cli("convert", adapter, "--out", "out", *UNVERIFIED)
    checkpoint = moved(adapter, "project/checkpoint-4")
    write_json(Path("project/config.json"), hidden_act="relu")
    write(Path("project/vocab.txt"), "a\n")
    cli("convert", checkpoint, "--base", adapter.parent / "base", "--out", "moved", *UNVERIFIED)
    assert hashes("out") == hashes("moved") == hashes("clean")


def llama_with_theta(version):
    """The same base, with its config as each version of transformers spells it."""
    save_base(Path("base"), "llama")
    config = read_json("base/config.json")
    del config["rope_parameters"]
    rope = {4: {"rope_theta": THETA}, 5: {"rope_parameters": {"rope_type": "default", "rope_theta": THETA}}}
    write_json(Path("base/config.json"), **config, **rope[version])
    return Path("base").absolute()


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize(
    ("settings", "trained"),
    [
        (["rope_scaling.type=linear", "rope_scaling.factor=4.0"], LINEAR | {"rope_theta": THETA}),
        (["rope_parameters.rope_type=linear", "rope_parameters.factor=4.0"], LINEAR | {"rope_theta": THETA}),
        (["rope_theta=20.0"], {"rope_type": "default", "rope_theta": 20.0}),
    ],
    ids=["rope_scaling", "rope_parameters", "rope_theta"],
)
def test_rope_in_either_versions_spelling(version, settings, trained, cli):
    case = make_case(
        "case", llama_with_theta(version), lora(), load_as=T.LlamaForCausalLM, rope_parameters=dict(trained)
    )
    cli("convert", case.adapter, "--out", "out", *UNVERIFIED, *(f"--set=config.{each}" for each in settings))
    assert case.error_of("out") < 2e-5


def test_a_scripts_own_settings_saved_as_config_json_stay_out_of_the_models(adapter, cli):
    cli("convert", adapter, "--out", "clean", *UNVERIFIED)
    write_json(adapter / "config.json", lr=0.001, max_length=7, hidden_act=None, output_dir="/home/me")
    cli("convert", adapter, "--out", "out", *UNVERIFIED)
    assert read_json("out/config.json") == read_json("clean/config.json")


def test_rope_scaling_that_only_the_trainers_arguments_hold(cli):
    trained = LINEAR | {"rope_theta": THETA}
    case = make_case("case", llama_with_theta(5), lora(), load_as=T.LlamaForCausalLM, rope_parameters=trained)
    write_json(case.adapter / "args.json", learning_rate=0.1, rope_scaling={"type": "linear", "factor": 4.0})
    error = cli("convert", case.adapter, *UNVERIFIED, code=2).err
    cli("convert", case.adapter, "--out", "out", *shlex.split(re.search(r"--set config.*", error)[0]))
    assert case.error_of("out") < 2e-5

    (case.adapter / "args.json").unlink()
    write(case.adapter / "training_args.yaml", "learning_rate: 5.0e-05\nrope_scaling: linear\n")
    assert "training_args.yaml" in cli("convert", case.adapter, *UNVERIFIED, code=2).err
    edit_json(case.base / "config.json", rope_parameters=trained)
    write_json(case.adapter / "args.json", rope_scaling={"type": "linear", "factor": 4.0})
    cli("convert", case.adapter, "--set", "ignore=training_args.yaml", *UNVERIFIED)  # the base scales that way itself


def test_tokens_that_only_the_trainers_arguments_hold(cli):
    case = make_case("case", "llama", lora())
    (tokenizer := word_tokenizer(size=60)).save_pretrained(case.base)
    write_json(case.adapter / "args.json", new_special_tokens=["<tool>"])
    assert "<tool>" in cli("convert", case.adapter, *UNVERIFIED, code=2).err
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    tokenizer.save_pretrained(case.adapter)
    cli("convert", case.adapter, "--out", "out")
    assert T.AutoTokenizer.from_pretrained("out").encode("<tool>") == [60]


def test_problem_type_that_only_the_trainers_arguments_hold(cli):
    case = make_case("case", "bert-cls", lora("query", task_type="SEQ_CLS"))
    write_json(case.adapter / "args.json", problem_type="multi_label_classification")
    error = cli("convert", case.adapter, *UNVERIFIED, code=2).err
    cli("convert", case.adapter, "--out", "out", *UNVERIFIED, *advised_setting(error))
    assert read_json("out/config.json")["problem_type"] == "multi_label_classification"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("label_mapping.json", '{"id2label": {"0": "spam", "1": "ham"}}'),
        ("label2id.json", '{"ham": 1, "spam": 0}'),
        ("labels.txt", "spam\nham\n"),
    ],
)
def test_labels_beside_the_adapter_are_not_overruled_by_the_bases(name, text, cli):
    case = make_case("case", "bert-cls", lora("query", task_type="SEQ_CLS"))
    write(case.adapter / name, text)
    edit_json(case.base / "config.json", id2label={"0": "spam", "1": "ham"})
    cli("convert", case.adapter, *UNVERIFIED)
    edit_json(case.base / "config.json", id2label={"0": "ham", "1": "spam"})
    error = cli("convert", case.adapter, *UNVERIFIED, code=2).err
    cli("convert", case.adapter, "--out", "out", *UNVERIFIED, *advised_setting(error))
    assert read_json("out/config.json")["id2label"] == {"0": "spam", "1": "ham"}


def test_right_merge_by_peft_passes_whatever_notes_and_defaults_were_saved(cli):
    case = make_case("case", "llama", lora())
    case.model.config.save_pretrained(case.adapter)
    edit_json(case.adapter / "config.json", unsloth_version="1", model_name="/home/me/base", max_seq_length=64)
    merged = peft.PeftModel.from_pretrained(T.LlamaForCausalLM.from_pretrained(case.base), case.adapter)
    merged.merge_and_unload().save_pretrained("merged")
    edit_json("merged/generation_config.json", do_sample=False, num_beams=1)
    cli("verify", "merged", "--source", case.adapter)
    edit_json("merged/generation_config.json", num_beams=2)
    assert "num_beams" in cli("verify", "merged", "--source", case.adapter, code=1).err


class Doubling(T.LlamaForCausalLM):
    def forward(self, *arguments, **options):
        result = super().forward(*arguments, **options)
        result.logits *= 2
        return result


def test_adapter_of_a_class_that_the_script_defined(cli):
    save_base(Path("base"), "llama")
    case = make_case("case", Path("base").absolute(), lora(), load_as=Doubling)
    error = cli("convert", case.adapter, code=2).err
    assert "Doubling" in error
    cli("convert", case.adapter, "--out", "out", *advised_setting(error))
    assert read_json("out/config.json")["architectures"] == ["LlamaForCausalLM"]


def test_pissa_that_is_saved_as_if_it_were_lora(cli):
    """LLaMA-Factory's way: the backup's config hides that the base was changed."""
    case = make_case("case", "llama", lora(init_lora_weights="pissa"))
    backup = shutil.copytree(case.adapter, case.adapter / "pissa_backup")
    edit_json(backup / "adapter_config.json", init_lora_weights=True)
    assert "PiSSA" in cli("convert", backup, code=2).err
    cli("convert", case.adapter, "--out", "out")
    assert case.error_of("out") < 1e-4


def test_named_adapters_suggest_the_one_that_was_trained(cli):
    save_base(Path("base"), "llama")
    model = peft.get_peft_model(T.LlamaForCausalLM.from_pretrained("base"), lora(), adapter_name="policy")
    model.add_adapter("reference", lora())
    model.save_pretrained("run")
    assert cli("convert", "run", *UNVERIFIED, code=2).err.rstrip().endswith("policy")


def test_generation_settings_that_training_put_in_the_config(cli):
    case = make_case("case", "bart", lora())
    case.model.config.save_pretrained(case.adapter)
    edit_json(case.adapter / "config.json", decoder_start_token_id=7, forced_bos_token_id=9)
    cli("convert", case.adapter, "--out", "out")
    model = T.AutoModelForSeq2SeqLM.from_pretrained("out")
    assert model.generate(torch.tensor([[5, 6]]), max_new_tokens=4)[0, :2].tolist() == [7, 9]


def test_target_language_that_only_the_tokenizer_knows(cli):
    case = make_case("case", "bart", lora())
    word_tokenizer(tgt_lang="w5").save_pretrained(case.adapter)
    assert "will start with w5" in cli("convert", case.adapter, "--out", "out").err
    assert T.GenerationConfig.from_pretrained("out").forced_bos_token_id == 9


def test_a_new_vocabulary_leaves_none_of_the_bases_behind(cli):
    case = make_case("case", "llama", lora())
    old = word_tokenizer(size=40)
    old.save_pretrained(case.base)
    write_json(case.base / "vocab.json", **old.get_vocab())
    edit_json(case.base / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")  # which reads that file
    old.save_pretrained(case.adapter)
    cli("convert", case.adapter, "--out", "same", *UNVERIFIED)
    word_tokenizer().save_pretrained(case.adapter)
    cli("convert", case.adapter, "--out", "new", *UNVERIFIED)
    assert Path("same/vocab.json").exists() and not Path("new/vocab.json").exists()


@pytest.fixture
def llava():
    vision = T.CLIPVisionConfig(
        hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = T.LlavaConfig(vision_config=vision, text_config=BASES["llama"]().config, image_token_index=5)
    T.LlavaForConditionalGeneration(config).save_pretrained("base")
    pictures = T.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    tokenizer = word_tokenizer(chat_template="for text")
    T.LlavaProcessor(pictures, tokenizer, patch_size=4, image_token="w1").save_pretrained("base")
    write(Path("base/chat_template.jinja"), "for text")
    write_json(Path("base/chat_template.json"), chat_template="for pictures")
    load_as = T.LlavaForConditionalGeneration
    return make_case("case", Path("base").absolute(), lora(target_modules=".*language.*q_proj"), load_as=load_as)


def test_saving_only_the_image_processor_keeps_the_rest_of_the_processor(llava, cli):
    T.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8, image_mean=[0.1] * 3).save_pretrained(llava.adapter)
    cli("convert", llava.adapter, "--out", "out")
    processor = T.AutoProcessor.from_pretrained("out")
    assert (list(processor.image_processor.image_mean), processor.patch_size) == ([0.1] * 3, 4)


def test_saving_only_the_tokenizer_keeps_the_processors_template(llava, cli):
    T.AutoTokenizer.from_pretrained("base").save_pretrained(llava.adapter)
    cli("convert", llava.adapter, "--out", "out")
    assert T.AutoProcessor.from_pretrained("out").chat_template == "for pictures"


def test_a_new_template_in_the_old_place_reaches_the_processor(llava, cli):
    word_tokenizer().save_pretrained(llava.adapter)
    edit_json(llava.adapter / "tokenizer_config.json", chat_template="trained")
    cli("convert", llava.adapter, "--out", "out")
    assert T.AutoProcessor.from_pretrained("out").chat_template == "trained"


def test_setting_of_the_language_model_inside_a_larger_one(llava, cli):
    settings = ("max_position_embeddings=256", "rope_theta=20.0")
    cli("convert", llava.adapter, "--out", "out", *(f"--set=config.{each}" for each in settings))
    text = T.AutoConfig.from_pretrained("out").text_config
    assert (text.max_position_embeddings, text.rope_parameters["rope_theta"]) == (256, 20.0)


def test_another_template_for_the_processor_fails(llava, cli):
    cli("convert", llava.adapter, "--out", "out", *UNVERIFIED)
    Path("out/hubtool.json").unlink()
    write_json(Path("out/chat_template.json"), chat_template="another")
    assert "processor's chat template" in cli("verify", "out", "--source", llava.adapter, code=1).err


def test_whole_checkpoint_whose_tokenizer_lies_in_the_runs_folder(cli):
    save_base(Path("base"), "llama")
    word_tokenizer().save_pretrained("base")
    save_base(Path("run/checkpoint-4"), "llama")
    word_tokenizer(eos_token="<end>").save_pretrained("run")
    cli("convert", "run/checkpoint-4", "--base", "base", "--out", "out")
    assert T.AutoTokenizer.from_pretrained("out").eos_token == "<end>"


def test_a_single_file_that_an_earlier_save_left_beside_the_shards(cli):
    """Saving in shards does not remove it, and loaders prefer it."""
    model = save_base(Path("run"), "llama").from_pretrained("run")
    model.lm_head.weight.data += 1
    model.save_pretrained("run", max_shard_size="10kB")
    error = cli("convert", "run", *UNVERIFIED, code=2).err
    cli("convert", re.search(r"\S+/model.safetensors.index.json", error)[0], "--out", "out", *UNVERIFIED)
    assert torch.equal(T.LlamaForCausalLM.from_pretrained("out").lm_head.weight, model.lm_head.weight)


def test_further_weights_named_like_a_copy_of_the_model(cli):
    save_base(Path("run"), "llama")
    shutil.copyfile("run/model.safetensors", "run/model.fp16.safetensors")
    cli("convert", "run", *UNVERIFIED)
    torch.save({"weight": torch.ones(2, 16)}, "run/model-head.bin")
    assert "model-head.bin" in cli("convert", "run", *UNVERIFIED, code=2).err
