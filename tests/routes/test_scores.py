"""Scores of tiny language models: the forms of samples, the files that hold them, and what is published of them."""

import csv
import json
import shutil
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers as T
from huggingface_hub import ModelCard

from hubtool.common.progress import Display
from hubtool.release.scores import Score, score_table, smallest_that_keeps_the_gain
from tests.support.chat_models import write_chat_model
from tests.support.hubs import commits, put
from tests.support.samples import (
    CHATS,
    MARKER,
    PAIRS,
    as_prompt_and_completion,
    assert_nothing_private_in,
    loss_in_trl,
    scores_in,
    write_jsonl,
)

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed")


def base_of(adapter):
    return T.AutoModelForCausalLM.from_pretrained(adapter.parent / "base")


def tokenizer_of(adapter):
    return T.AutoTokenizer.from_pretrained(adapter.parent / "base")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A LoRA that has learned the chats by heart."""
    adapter = write_chat_model(tmp_path_factory.mktemp("trained"), "llama", "gpt-2")
    model, tokenizer = (
        peft.PeftModel.from_pretrained(base_of(adapter), adapter, is_trainable=True),
        tokenizer_of(adapter),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    for chat in CHATS * 15:
        ids = tokenizer.apply_chat_template(chat["messages"], return_tensors="pt")["input_ids"]
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(adapter)
    return adapter


@pytest.fixture
def scored(cli, trained):
    return lambda samples, *flags, out="out", **options: cli(
        "convert", trained, "--samples", samples, "--out", out, *flags, **options
    )


@pytest.mark.parametrize("form", ["text", "prompt and completion", "messages"])
def test_the_loss_is_the_one_that_trl_computes(form, scored, trained):
    rows = {"text": [{"text": pair["prompt"]} for pair in PAIRS], "prompt and completion": PAIRS, "messages": CHATS}[
        form
    ]
    scores = scores_in(scored(write_jsonl("held-out.jsonl", rows), "--json"))
    rows, tokenizer = as_prompt_and_completion(rows) if form == "messages" else rows, tokenizer_of(trained)
    models = {
        "base": base_of(trained),
        "trained": peft.PeftModel.from_pretrained(base_of(trained), trained).merge_and_unload(),
        "release": T.AutoModelForCausalLM.from_pretrained("out"),
    }
    assert scores == pytest.approx({name: loss_in_trl(m, tokenizer, rows) for name, m in models.items()}, rel=1e-4)


def test_every_answer_of_a_long_chat_counts_and_nothing_else(scored, trained):
    messages = [{"role": "system", "content": "Be brief."}, *CHATS[0]["messages"], *CHATS[2]["messages"]]
    marked = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>\n{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
    )
    chat = tokenizer_of(trained).apply_chat_template(
        messages, chat_template=marked, return_assistant_tokens_mask=True, return_tensors="pt"
    )
    wanted = base_of(trained)(chat.input_ids, labels=chat.input_ids.masked_fill(chat.assistant_masks == 0, -100)).loss
    scores = scores_in(scored(write_jsonl("chat.jsonl", [{"messages": messages}]), "--json"))
    assert scores["base"] == pytest.approx(wanted.item(), rel=1e-4)


@needs_llama_cpp
def test_each_format_gives_its_row_and_no_sample_is_published(scored, cli, trained, without_ollama):
    pytest.importorskip("mlx_lm")
    flags = ("--format", "safetensors,gguf,mlx", "--quantize", "f32,q4_0")
    result = scored(write_jsonl("secret-name.jsonl", CHATS), *flags, "--json")
    rows = {(score["model"], score["runtime"]): score for score in result.json["scores"]}
    exact = rows["trained", "peft"]["value"]
    assert rows["model-F32.gguf", "llama.cpp"]["value"] == pytest.approx(exact, rel=1e-4)
    assert rows["release", "mlx-lm"]["value"] == pytest.approx(exact, rel=1e-2)
    rough, base = rows["model-Q4_0.gguf", "llama.cpp"], rows["base", "transformers"]["value"]
    assert rough["value"] != pytest.approx(exact, rel=1e-3)
    assert rough["share_of_gain"] == pytest.approx((base - rough["value"]) / (base - exact))
    assert_nothing_private_in("out", "out-GGUF", "out-MLX", names=["secret-name"])
    card = Path("out-GGUF/README.md").read_text()
    assert "on 4 samples" in card and f"{rough['value']:.3f}" in card and "model-index" not in card

    answer = result.json["differing_answers"][0]
    prompt = tokenizer_of(trained).apply_chat_template(
        CHATS[answer["row"] - 1]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    said = T.AutoModelForCausalLM.from_pretrained("out").generate(**prompt, do_sample=False, max_new_tokens=40)
    wanted = tokenizer_of(trained).decode(said[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    assert (answer["model"], answer["trained_answer"]) == ("model-Q4_0.gguf", wanted.strip())

    assert cli("reproduce", "out-GGUF", "--source", trained, "--json").json["identical"]
    again = cli("evaluate", "out-GGUF", "--source", trained, "--samples", "secret-name.jsonl").out
    assert f"{rough['value']:.3f}" in again and "Where model-Q4_0.gguf differs most" in again
    assert "The smallest that keeps 95% of the gain or more is model-" in again


@needs_llama_cpp
def test_adding_a_type_keeps_the_earlier_file_and_its_score(scored, without_ollama):
    write_jsonl("chats.jsonl", CHATS)
    first = scores_in(scored("chats.jsonl", "--format", "gguf", "--quantize", "q8_0", "--json"))
    second = scored("chats.jsonl", "--format", "gguf", "--quantize", "q4_0", "--json")
    assert "Scoring model-Q8_0.gguf" not in second.err
    assert list(scores_in(second)) == ["base", "trained", "model-Q8_0.gguf", "model-Q4_0.gguf"]
    assert scores_in(second)["model-Q8_0.gguf"] == round(first["model-Q8_0.gguf"], 3)


def write_csv(name, header, rows, *, encoding="utf-8", **dialect):
    with Path(name).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return name


def test_files_as_people_save_them_give_the_same_release(scored):
    assert scored(write_jsonl("clean.jsonl", PAIRS), "--json").json["built"]
    lines = "\r\n\r\n".join(json.dumps(pair, ensure_ascii=False) for pair in PAIRS)
    Path("notepad [1].jsonl").write_text(lines, encoding="utf-8-sig", newline="")
    Path("list.json").write_text(json.dumps(PAIRS, indent=2))
    cells = [list(pair.values()) for pair in PAIRS]
    write_csv("excel.CSV", ["Prompt", "Completion "], [*cells, ["", ""]], encoding="utf-8-sig")
    write_csv("europe.csv", ["prompt", "completion"], cells, delimiter=";")
    write_csv("tabs.tsv", ["prompt", "completion"], cells, delimiter="\t")
    datasets.Dataset.from_list(PAIRS).to_parquet("table.parquet")
    datasets.DatasetDict(train=datasets.Dataset.from_list(CHATS), test=datasets.Dataset.from_list(PAIRS)).save_to_disk(
        "saved"
    )
    for name in ("notepad [1].jsonl", "list.json", "excel.CSV", "europe.csv", "tabs.tsv", "table.parquet", "./saved"):
        result = scored(name, "--json").json
        assert not result["built"] and len(result["scores"]) == 3, name  # so the rows had the same hash
    assert scored(write_jsonl("other.jsonl", PAIRS[:3]), "--json").json["built"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (
            "a.jsonl",
            b'{"question": "a", "reply": "b"}',
            "are: question, reply. For this model, hubtool needs one of these: prompt and completion; messages; text",
        ),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}', "Row 2 of"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "has no answer"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "one object on each line"),
        ("a.jsonl", b"", "has no rows"),
        ("a.csv", b"text\nHello, world\n", "quotes around any text with a comma"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("a.xlsx", b"PK", ".jsonl, .csv or .parquet"),
        ("data/absent.jsonl", None, "does not exist"),
    ],
)
def test_bad_samples_are_refused_before_any_work(name, content, words, scored):
    if content is not None:
        Path(name).write_bytes(content)
    error = scored(name, code=2).err
    assert words in error and "Writing" not in error and not Path("out").exists()


def test_a_seeded_choice_is_taken_and_long_samples_are_cut(scored):
    rows = [{"prompt": f"Number {number}", "completion": " is short"} for number in range(300)]
    result = scored(write_jsonl("many.jsonl", rows), "--json")
    assert "Scoring 100 samples of 300" in result.err and result.json["samples"]["count"] == 100
    assert not scored("many.jsonl", "--json").json["built"]
    assert scored("many.jsonl", "--max-samples", 120, "--json").json["samples"]["count"] == 120
    long = [{"prompt": "ferry " * 2000, "completion": " yes"}, {"prompt": "Go", "completion": " on" * 2000}, rows[0]]
    assert "Scores on 3 samples, of which 2 had to be cut short" in scored(write_jsonl("long.jsonl", long)).out
    assert "It cut 2 of them short" in Path("out/README.md").read_text()


def test_scores_are_not_dropped_unasked(scored, cli, trained):
    scored(write_jsonl("chats.jsonl", CHATS))
    assert "--samples FILE" in cli("publish", trained, "--to", "./out", code=2).err
    assert not cli("publish", trained, "--to", "./out", "--force", "--json").json["scores"]
    assert "Scores" not in Path("out/README.md").read_text()


def test_a_model_no_better_than_its_base_is_published_only_on_request(cli, trained, hub, repo, monkeypatch):
    adapter = Path(shutil.copytree(trained, "adapter"))
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": -config["lora_alpha"]}))
    command = ("publish", adapter, "--samples", write_jsonl("chats.jsonl", CHATS), "--to", repo, "--private")
    with monkeypatch.context() as patch:
        patch.setattr(Display, "agrees", lambda self, facts, question: "anyway" not in question)
        error = cli(*command, code=2).err
    assert all(words in error for words in ("no better than its base", "template", "overfitted", "--yes")), error
    assert commits(hub, repo) == 0
    assert "no better than its base" in cli(*command, "--yes").err
    assert commits(hub, repo) == 1


@pytest.mark.parametrize("is_private", [False, True])
def test_only_a_public_data_set_is_named_in_the_model_index(is_private, scored, hub, repo):
    for split, rows in (("train", CHATS[:1]), ("test", CHATS)):
        put(repo, f"{split}.jsonl", Path(write_jsonl("upload.jsonl", rows)).read_bytes())
    hub.repos[repo].private = is_private
    scores = scores_in(scored(repo, "--json"))
    assert scores == scores_in(scored(write_jsonl("chats.jsonl", CHATS), "--json", out="local"))
    assert_nothing_private_in("out", names=[repo] if is_private else [])
    results = ModelCard.load("out/README.md").data.eval_results or []
    found = [(each.dataset_type, each.dataset_split, each.metric_type, each.metric_value) for each in results]
    assert found == ([] if is_private else [(repo, "test", "loss", round(scores["release"], 3))])


def test_a_full_checkpoint_has_a_base_row_only_with_its_base(scored, cli, trained):
    wanted = scores_in(scored(write_jsonl("chats.jsonl", CHATS), "--json"))
    peft.PeftModel.from_pretrained(base_of(trained), trained).merge_and_unload().save_pretrained("full")
    tokenizer_of(trained).save_pretrained("full")
    command = ("convert", "full", "--samples", "chats.jsonl", "--json")
    assert list(scores_in(cli(*command, "--out", "alone"))) == ["trained", "release"]
    assert scores_in(cli(*command, "--base", trained.parent / "base")) == pytest.approx(wanted, rel=1e-4)


def test_evaluate_without_the_source_scores_the_release_alone(scored, cli):
    wanted = scores_in(scored(write_jsonl("chats.jsonl", CHATS), "--json"))
    assert scores_in(cli("evaluate", "out", "--samples", "chats.jsonl", "--json")) == {"release": wanted["release"]}
    assert "--samples" in cli("evaluate", "out", code=2).err


def test_a_recipe_names_samples_from_its_own_folder(cli, trained):
    Path("recipes").mkdir()
    write_jsonl(f"{MARKER}.jsonl", CHATS)
    recipe = f'family = "adapter"\nsamples = "../{MARKER}.jsonl"\nmax_samples = 2\n'
    Path("recipes/poet.toml").write_text(f"{recipe}[source]\npath = {json.dumps(str(trained))}")
    assert cli("convert", "poet", "--json").json["samples"]["count"] == 2
    assert_nothing_private_in("dist")
    (listed,) = (each for each in cli("list", "--json").json["recipes"] if each["name"] == "poet")
    assert listed["extra"] == "adapter,samples"


def test_lazy_weights_give_the_same_scores_and_answers(trained, monkeypatch):
    from hubtool.checkpoints.weights import read_folder
    from hubtool.models.stock import StockClass
    from hubtool.runtimes.transformers import TransformersRuntime
    from hubtool.scoring import in_torch
    from hubtool.scoring.base import SideFiles, Tokens
    from hubtool.verification.base import Artifact

    base, loads = trained.parent / "base", []
    artifact, runtime = Artifact(base, read_folder(base)), TransformersRuntime(StockClass("LlamaForCausalLM"))

    def load(*, whole):
        loads.append(whole)
        return runtime.load(artifact, whole=whole)

    predictor = in_torch.InTorch(load, artifact.tensors, SideFiles(base, False))
    texts = [Tokens([9, 20, 31], [1, 2]), Tokens([7, 8, 9, 10, 11], [4])]
    losses, answers = list(predictor.losses(texts)), list(predictor.answers(texts, [2]))
    monkeypatch.setattr(in_torch, "_SMALL_MODEL_PARAMETERS", 0)
    assert list(predictor.losses(texts)) == pytest.approx(losses, rel=1e-5)
    assert list(predictor.answers(texts, [2])) == answers
    assert loads == [True, True, False, False]


def test_a_file_that_the_table_shows_at_95_percent_is_recommended():
    scores = [Score("large", "wer", 0.1, "x", 900, share_of_gain=1), Score("small", "wer", 0.2, "x", 300, 0.947)]
    assert score_table(scores)[-1][-1] == "95%" and smallest_that_keeps_the_gain(scores).model == "small"
