"""What llama.cpp is given to read, tokenize and lay out as a chat."""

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

PROSE = (
    "The ferry left the harbour shortly after dawn, and most of the passengers went below to look for coffee. "
    "By the time it reached the island, the wind had dropped and the water was so clear that the children could "
    "count the stones on the bottom. Their teacher explained that the tide is caused by the pull of the moon, and "
    "asked them to write down three things that they had seen on the way."
)
