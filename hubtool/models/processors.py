"""Keeps a processor whole where training saved some of its parts, and the base gives the others."""

from collections.abc import Mapping
from pathlib import Path

from hubtool.models.side_files import tokenizer_template
from hubtool.runtime.files import json_bytes, read_json

_WHOLE = "processor_config.json"
# Each part's key in that file, which overrules the part's own file.
_PARTS = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}


def processor_files(carried: Mapping[str, Path], own: Mapping[str, Path]) -> dict[str, bytes]:
    """Those that the release needs in place of the carried ones, or beside them."""
    files = {}
    if _WHOLE in carried and _WHOLE not in own:
        settings = read_json(carried[_WHOLE])
        saved = [part for part, name in _PARTS.items() if part in settings and name in own]
        # Pictures and sounds share a file's name, and the file says which it is for.
        replaced = [part for part in saved if f"{part}_type" in read_json(own[_PARTS[part]])] or saved
        if replaced:
            kept = {key: value for key, value in settings.items() if key not in replaced}
            files[_WHOLE] = json_bytes(kept, sort_keys=False)
    is_processor = any(name.endswith(_WHOLE) for name in carried)
    has_template_file = bool(carried.keys() & {"chat_template.jinja", "chat_template.json"})
    if is_processor and not has_template_file and isinstance(template := tokenizer_template(own), str):
        files["chat_template.jinja"] = template.encode()  # a processor does not look in the tokenizer's settings
    return files
