"""Short, real runs of Trainer, trl and sentence-transformers on tiny models, with all that they leave behind."""

import json
from pathlib import Path

import datasets
import peft
import tokenizers
import torch
import transformers as T

SENTENCES = [
    "the film was a joy",
    "the plot made no sense",
    "a warm and funny story",
    "two dull hours in the dark",
    "i loved every minute",
    "the actors looked bored",
    "what a fine day",
    "rain spoiled the trip",
]
_SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_QUICK = {
    "max_steps": 4,
    "per_device_train_batch_size": 4,
    "learning_rate": 0.03,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 4,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "disable_tqdm": True,
}
_CHAT = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def word_tokenizer(**options):
    words = ["[PAD]", "[UNK]", "[SEP]", "[MASK]", "user", "assistant", *sorted(set(" ".join(SENTENCES).split()))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[SEP]", "mask_token": "[MASK]"}
    return T.PreTrainedTokenizerFast(tokenizer_object=backend, **special, **options)


def save_base(folder, model_class, tokenizer, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 512, "initializer_range": 0.3, **_SMALL}
    model_class(model_class.config_class(**sizes, **settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def trainer_run(folder: Path):
    """A LoRA classifier, with the card that `push_to_hub` would have sent."""
    tokenizer = word_tokenizer()
    base = save_base(folder / "base", T.BertForSequenceClassification, tokenizer, id2label={0: "good", 1: "bad"})
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
    model = peft.get_peft_model(T.AutoModelForSequenceClassification.from_pretrained(base), config)
    data = [{**tokenizer(text), "label": at % 2} for at, text in enumerate(SENTENCES)]
    trainer = T.Trainer(
        model,
        T.TrainingArguments(folder / "output", **_QUICK),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        compute_metrics=lambda out: {"accuracy": (out.predictions.argmax(-1) == out.label_ids).mean()},
    )
    trainer.train()
    trainer.save_model()
    trainer.create_model_card(
        language="en", dataset="Film reviews", dataset_tags="tester/reviews", tasks="text-classification"
    )
    return folder / "output"


def trl_run(folder: Path):
    import trl

    tokenizer = word_tokenizer(chat_template=_CHAT)
    base = save_base(folder / "base", T.LlamaForCausalLM, tokenizer, pad_token_id=0, eos_token_id=2, bos_token_id=None)
    turns = zip(SENTENCES, reversed(SENTENCES), strict=True)
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in turns]
    data = datasets.Dataset.from_dict({"messages": chats})
    trainer = trl.SFTTrainer(
        base,
        trl.SFTConfig(str(folder / "output"), **_QUICK),
        train_dataset=data,
        eval_dataset=data,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"]),
    )
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    return folder / "output"


def sentence_transformers_run(folder: Path):
    import sentence_transformers as S
    from sentence_transformers.sentence_transformer import evaluation, losses

    base = save_base(folder / "base", T.BertModel, word_tokenizer())
    about = S.SentenceTransformerModelCardData(language="en", license="mit", local_files_only=True)
    model = S.SentenceTransformer(base, device="cpu", model_card_data=about)
    others = SENTENCES[2:] + SENTENCES[:2]
    data = datasets.Dataset.from_dict({"anchor": SENTENCES, "positive": others})
    trainer = S.SentenceTransformerTrainer(
        model,
        S.SentenceTransformerTrainingArguments(str(folder / "output"), **_QUICK),
        train_dataset=data,
        loss=losses.MultipleNegativesRankingLoss(model),
        evaluator=evaluation.EmbeddingSimilarityEvaluator(SENTENCES, others, [n / 8 for n in range(8)], name="dev"),
    )
    trainer.train()
    trainer.save_model()
    return folder / "output"


def last_logged(output: Path, key):
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history if key in entry][-1]
