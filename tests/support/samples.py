"""Samples to score on, and the scores that stock libraries give for them."""

import json
from pathlib import Path

MARKER = "zq-private-marker"
QUESTIONS = [
    ("Where does the ferry go?", "To the island, at dawn."),
    (f'Who said "{MARKER}", and why?', f"NA. {MARKER}, 今天天气很好"),
    ("Count to three.\nThen stop.", "1, 2, 3"),
    ("Is it safe?", "None"),
]
PAIRS = [{"prompt": question, "completion": f" {answer}"} for question, answer in QUESTIONS]
CHATS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in QUESTIONS
]


def write_jsonl(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def scores_in(result, metric=None):
    scores = result.json["scores"]
    return {score["model"]: score["value"] for score in scores if score["metric"] == (metric or scores[0]["metric"])}


def loss_in_trl(model, tokenizer, rows):
    """One batch of all the rows, so that each token counts the same."""
    import datasets
    import trl

    data = datasets.Dataset.from_list(rows)
    settings = trl.SFTConfig("trl-output", per_device_eval_batch_size=len(rows), use_cpu=True, bf16=False, report_to=[])
    trainer = trl.SFTTrainer(model, settings, train_dataset=data, eval_dataset=data, processing_class=tokenizer)
    return trainer.evaluate()["eval_loss"]


def as_prompt_and_completion(chats):
    return [{"prompt": chat["messages"][:-1], "completion": chat["messages"][-1:]} for chat in chats]


def assert_nothing_private_in(*folders, names=()):
    for file in (path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
        for text in (MARKER, "ferry go", *names):
            assert text.encode() not in file.read_bytes(), (file, text)
