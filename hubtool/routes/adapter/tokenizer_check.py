"""In a worker: the release's tokenizer against the one that was saved with the adapter."""

from pathlib import Path
from typing import Any

from hubtool.gate.skeleton import read_config
from hubtool.gate.stock import StockClass
from hubtool.runtime.errors import CheckFailed
from hubtool.runtime.frameworks import transformers


def compare_tokenizers(trained: Path, release: Path, stock: StockClass) -> bool:
    """Returns whether there was one to compare. The release mixes two folders' files, so equal files are no proof."""
    options = {"config": read_config(release, stock), "trust_remote_code": stock.trust_remote_code}
    try:
        expected = _facts(transformers.AutoTokenizer.from_pretrained(trained, **options))
    except (OSError, ValueError, TypeError, ImportError):  # it leans on the base's files, or on a library not here
        return False
    actual = _facts(transformers.AutoTokenizer.from_pretrained(release, **options))
    for fact, value in expected.items():
        if value and actual[fact] != value:
            raise CheckFailed(
                f"The release's tokenizer differs from the adapter's in its {fact}, because a file of the base "
                "overrules it. Pass a copy of the base without its tokenizer files, with --base."
            )
    return True


def _facts(tokenizer: Any) -> dict[str, object]:
    roles = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
    return {
        "vocabulary": tokenizer.get_vocab(),
        "chat template": tokenizer.chat_template,
        **{f"{role} token": getattr(tokenizer, f"{role}_token") for role in roles},
    }
