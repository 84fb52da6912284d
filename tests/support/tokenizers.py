"""Tiny tokenizers, saved by transformers."""

import transformers as T
from tokenizers import Tokenizer, models, pre_tokenizers

CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"


def word_tokenizer(size=64, **settings):
    """`</s>` is 2, as in the tiny bases' configs, and `<end>` is 3."""
    words = ["<pad>", "<unk>", "</s>", "<end>", *(f"w{number}" for number in range(size - 4))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(words[:4])
    return T.PreTrainedTokenizerFast(tokenizer_object=backend, **{"eos_token": "</s>", "unk_token": "<unk>"} | settings)
