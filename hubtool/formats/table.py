"""The formats of a release, by the recipe's name for each."""

from hubtool.formats.base import Format
from hubtool.formats.safetensors import Safetensors

FORMATS: dict[str, type[Format]] = {"safetensors": Safetensors}
