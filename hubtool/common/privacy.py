"""Finds what must never be published or printed: access tokens, and the paths of somebody's machine."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError

# Each starts with a fixed text, which `re` finds quickly in a large file.
_ACCESS_TOKENS = (
    r"hf_(?:(?:jwt|oauth)_[\w.-]{20,}|[A-Za-z0-9]{30,})",
    r"api_org_[A-Za-z0-9]{30,}",
    r"gh[pousr]_[A-Za-z0-9]{36,}",
    r"github_pat_\w{40,}",
    r"glpat-[\w-]{20,}",
    r"sk-(?:(?:proj|ant|svcacct)-[\w-]{32,}|[A-Za-z0-9]{32,})",
    r"AKIA[A-Z0-9]{16}\b",
    r"AIza[\w-]{35}\b",
    r"xox[abp]-\d[\w-]{20,}",
    r"wandb_v1_\w{40,}",
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----",
)
_LONGEST_START = 100
_CREDENTIAL_KEY = re.compile(r"((use_)?auth_|hf_|hub_|access_|api_)?token|\w*(api_key|password|secret)|proxies")
_PLACE_KEY = re.compile(r"_?name_or_path|cache_dir|is_local|local_files_only")
_PATH_KEY = re.compile(r"(.*_)?(file|path|dir|folder)")
# Their values are the model's own text, in which a slash means nothing.
_TEXT_KEY = re.compile(r".*(_token|_tokens|tokens_decoder|template|prompts?|label\w*|id2\w+|_modules|_pattern)")
# The address of a file, a bucket or a cluster's file system.
_STORAGE = r"(?!https?:|hf:)[a-z][a-z0-9+]{1,15}://"
_LOCAL_VALUE = re.compile(rf"(/[\w.-]|~/|\.\.?/|[A-Za-z]:[\\/]|\\\\\w|{_STORAGE}|\w+://[^/@]+@).*", re.S)
_WORD = r"""[^\s/\\"'`<>|\[\]()]"""
_PART = rf"{_WORD}+(?: (?:{_WORD}+|\({_WORD}+\))){{0,5}}"
_FOLDERS = rf"(?:{_PART}[\\/]+)"
_PATH_START = re.compile(
    rf"(?<![\w/.<*)\]}}-])(?<!\]\()(?<!src=\")(?<!href=\")(?<!:/)"
    rf"(?:{_STORAGE}/?|(?:~|\.\.?)/|/(?=[\w.@+=~-]){_FOLDERS}|[A-Za-z]:[\\/]+|\\\\(?=\w)){_FOLDERS}*(?<=[\\/])(?={_WORD}|(?<=\w[\\/]))"
)
# A name may hold spaces, so a path's last part runs to its closing mark, or to the word that a library writes next.
_LAST_PART = r"""(?:\([^()\n]*\)|(?![,.;:](?:\s|$)| (?:datasets?|on|and|for|with|using)\b| *$)[^\n"'`<>|\[\]()])*"""
_PATH_IN_TEXT = re.compile(_PATH_START.pattern + _LAST_PART, re.M)
_IN_A_HOME_FOLDER = re.compile(rf"(?=/home/|/Users/|[A-Z]:\\Users\\){_PATH_START.pattern}{_WORD}*(?<![.,;:])")
_PATH_SETTING = re.compile(
    r"""(?m)^([ \t*-]*`?\w*(?:path|_dir|_files?)`?:[ \t]+)["']?(?:[^\s"']*\w\.[a-z]\w*|[^\s"']*/)["']?$"""
)
_DIRECTORY_SETTING = re.compile(r"(?m)^([ \t*-]*`?\w+_dir`?:[ \t]+)(?!None$|null$)\S.*$")
_REMOVED = "(local path)"


def masked(text: str) -> str:
    for pattern in _ACCESS_TOKENS:
        text = re.sub(rf"(?<![A-Za-z0-9]){pattern}", lambda token: f"{token[0][:3]}***", text)
    return text


def refuse_access_tokens(name: str, chunks: Iterable[bytes]) -> None:
    """Raises, naming the file and never the token, if the content holds what looks like one."""
    text = b""
    for chunk in chunks:
        text = text[-_LONGEST_START:] + chunk
        for pattern in _ACCESS_TOKENS:
            for found in re.finditer(pattern.encode(), text):
                before = text[max(0, found.start() - 2) : found.start()]
                if not before[-1:].isalnum() or before in (b"\\n", b"\\t"):
                    raise InputError(
                        f"{name} holds what looks like an access token, so nothing was published. Remove it from that "
                        "file in the checkpoint, the recipe or the card."
                    )


def is_config(name: str) -> bool:
    return name.endswith(("config.json", "config_sentence_transformers.json"))


def without_private_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config without its credentials and local paths, at any depth."""
    return {key: _cleaned(key, value) for key, value in settings.items() if not _is_private(str(key), value)}


def _cleaned(key: str, value: Any) -> Any:
    if _TEXT_KEY.fullmatch(str(key)):
        return value
    if isinstance(value, list):
        return [_cleaned(key, item) for item in value if not _is_private("", item)]
    return without_private_values(value) if isinstance(value, dict) else value


def _is_private(key: str, value: Any) -> bool:
    if _PLACE_KEY.fullmatch(key) or (_CREDENTIAL_KEY.fullmatch(key) and value and isinstance(value, str | dict)):
        return True
    if not isinstance(value, str) or _TEXT_KEY.fullmatch(key):
        return False
    is_relative_path = _PATH_KEY.fullmatch(key) and re.search(r"[\\/]", value) and "://" not in value
    return bool(_LOCAL_VALUE.fullmatch(value) or is_relative_path)


def without_local_paths(text: str) -> str:
    """Returns a library's Markdown or YAML with each local path replaced by a note."""
    for setting in (_PATH_SETTING, _DIRECTORY_SETTING):
        text = setting.sub(rf"\1{_REMOVED}", text)
    return _PATH_IN_TEXT.sub(_REMOVED, text)


def without_home_paths(text: str) -> str:
    """Returns a person's own text without the paths that lie in a home folder, and so show a user's name."""
    return _IN_A_HOME_FOLDER.sub(_REMOVED, text)


def is_linked_outside(path: Path, folder: Path) -> bool:
    """Whether a link takes the path out of its folder. Links into the Hub's cache are its usual layout."""
    target, root = path.resolve(), folder.resolve()
    if target.is_relative_to(root):
        return False
    from huggingface_hub import constants

    caches = [parent.parent for parent in (*root.parents, *target.parents) if parent.name.startswith("models--")]
    inside = [
        target.relative_to(cache)
        for cache in (*caches, Path(constants.HF_HUB_CACHE).resolve())
        if target.is_relative_to(cache)
    ]
    return not any("blobs" in place.parts or "snapshots" in place.parts for place in inside)
