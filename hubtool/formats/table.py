"""The formats of a release, by the recipe's name for each."""

from pathlib import Path

from hubtool.formats.adapter import Adapter
from hubtool.formats.base import Format
from hubtool.formats.ctranslate2 import CTranslate2
from hubtool.formats.gguf.format import Gguf
from hubtool.formats.safetensors import Safetensors
from hubtool.release.manifest import Manifest

FORMATS: dict[str, type[Format]] = {
    "safetensors": Safetensors,
    "adapter": Adapter,
    "gguf": Gguf,
    "ctranslate2": CTranslate2,
}


def commands_for(manifest: Manifest | None, repo: str | None, folder: Path) -> list[str]:
    format = FORMATS.get(manifest.release_format) if manifest else None
    return format.commands(manifest.files, repo, folder) if manifest and format else []
