"""The formats of a release, by the recipe's name for each."""

from hubtool.formats.base import Format
from hubtool.formats.ctranslate2 import CTranslate2
from hubtool.formats.gguf.format import Gguf
from hubtool.formats.safetensors import Safetensors

FORMATS: dict[str, type[Format]] = {"safetensors": Safetensors, "gguf": Gguf, "ctranslate2": CTranslate2}
