"""The texts and chats that llama.cpp is tested on and, in a worker, what the source's tokenizer makes of them."""

from contextlib import suppress
from pathlib import Path

import jinja2
import numpy as np

from hubtool.models.behaviour import CONVERSATIONS, load_tokenizer
from hubtool.runtime.errors import InputError
from hubtool.runtime.frameworks import transformers

# Each is cut differently by some pair of pre-tokenizers. All are in Unicode's composed form, since llama.cpp does
# not compose accents.
AWKWARD_TEXTS = (
    "It's 1234567 o'clock; I'LL pay $3.50, WE'VE got  42 and   7x in 2024-01-05T09:30.",
    "def f(x):\n\tif x:\n        return {'a': [1, 22, 333]}  # ok?!\n\n\n    pass  \r\n\r\nend \n",
    "Naïve café, Straße, ÉCOLE: привет мир! 你好，世界。日本語のテキスト 한국어 مرحبا ٣٤٥ ½ ²",
    'Emoji 🙂👍🏽 and a family 👨\u200d👩\u200d👧, a no-break\u00a0space ... --> (quoted) "words" .dot /path/\n/to',
    "camelCaseWord HTTPServer snake_case https://example.org/a?b=1&c=%20 trailing   ",
)

# llama.cpp sets these for every template, so transformers is given the same.
TEMPLATE_VARIABLES = {"date_string": "01 Jan 2025", "enable_thinking": True}

_SAMPLED_TOKENS, _TOKENS_IN_A_TEXT = 1000, 10


class SourceTokenizer:
    def __init__(self, folder: Path) -> None:
        self._stock = load_tokenizer(folder, None, trust_remote_code=False)
        if self._stock is None:
            raise InputError("The source has no tokenizer to compare the file's with. Save it beside the weights.")
        self.added: dict[int, str] = {index: each.content for index, each in self._stock.added_tokens_decoder.items()}
        self._encoder = self._stock
        if (folder / "tokenizer.json").is_file():  # some classes put their own pre-tokenizer in place of the file's
            self._encoder = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
            known = self._encoder.get_added_vocab()
            added = sorted(self._stock.added_tokens_decoder.items())
            self._encoder.add_tokens([token for _, token in added if token.content not in known])

    def ids(self, text: str) -> list[int]:
        return list(self._encoder(text)["input_ids"])

    def texts(self) -> tuple[str, ...]:
        """Returns awkward texts, then the added tokens, then a sample of the vocabulary, which covers rare merges."""
        added = [text for _, text in sorted(self.added.items())]
        drawn = np.random.default_rng(0).integers(0, len(self._encoder), _SAMPLED_TOKENS).tolist()
        words = [self._encoder.decode([index]) for index in drawn if index not in self.added]
        # llama.cpp makes special tokens of some that only look it, such as </s>.
        words = [word for word in words if word.isascii() and word.isprintable() and not {"<", "["} & set(word)]
        texts = [*AWKWARD_TEXTS]
        for pieces in (added, words):
            starts = range(0, len(pieces), _TOKENS_IN_A_TEXT)
            texts += ["A" + "".join(pieces[start : start + _TOKENS_IN_A_TEXT]) for start in starts]
        if "Ġ" in self._encoder.get_vocab():  # after an added token, SentencePiece's own ports disagree about a space
            texts += [f"A {token}\n b {token} c" for token in added[:_SAMPLED_TOKENS]]
        return tuple(texts)

    def chats(self) -> dict[str, str]:
        """Returns each chat that the template accepts, rendered, without the start token if tokenizing adds that."""
        template = self._stock.chat_template
        if not template or (isinstance(template, dict) and "default" not in template):
            return {}
        start = self._stock.bos_token if self.ids("A")[0] == self._stock.bos_token_id else ""
        rendered = {}
        for name, messages in CONVERSATIONS.items():
            with suppress(jinja2.TemplateError):
                options = {"tokenize": False, "add_generation_prompt": True, **TEMPLATE_VARIABLES}
                rendered[name] = self._stock.apply_chat_template(messages, **options).removeprefix(start)
        return rendered
