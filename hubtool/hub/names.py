"""Tells Hub ids, URLs and paths apart, without loading the Hub client."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

NAME_PATTERN = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_PUBLIC_HUB = r"(?i:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)|hf://"
_MODEL_PAGE = (
    rf"(?!(?:datasets|spaces|collections|api)/)(?P<repo>(?:{NAME_PATTERN}/)?{NAME_PATTERN}(?<!\.git))(?:\.git)?"
    r"(?:(?:/tree/|/commit/|@)(?P<revision>[^?#]+?)|/blob/main/README\.md)?/?(?:[?#].*)?"
)


def is_name(text: str) -> bool:
    return bool(re.fullmatch(NAME_PATTERN, text)) and not re.search(r"--|\.\.|\.git$", text)


def is_repo_id(text: str) -> bool:
    namespace, slash, name = text.partition("/")
    return bool(slash) and is_name(namespace) and is_name(name)


def spelled_as_path(text: str) -> bool:
    return bool(re.match(r"[./\\~]|[A-Za-z]:", text))


def without_hub_address(text: str, endpoint: str | None = None) -> str:
    """Returns `NS/NAME[@REVISION]` for the pasted address of a model's page, and any other text as it is."""
    endpoints = filter(None, (endpoint, os.environ.get("HF_ENDPOINT")))
    starts = "|".join([_PUBLIC_HUB, *(re.escape(each.rstrip("/") + "/") for each in endpoints)])
    page = re.fullmatch(f"(?:{starts}){_MODEL_PAGE}", text.strip())
    if not page:
        return text
    return page["repo"] + (f"@{unquote(page['revision'])}" if page["revision"] else "")


def split_revision(text: str) -> tuple[str, str | None]:
    repo, _, revision = text.partition("@")
    return repo, revision or None


def as_hub_id(text: str | Path, endpoint: str | None = None) -> tuple[str, str | None] | None:
    """Returns the repo and revision of `NS/NAME[@REVISION]` or of a page's address. None for anything else."""
    repo, revision = split_revision(without_hub_address(str(text), endpoint))
    return (repo, revision) if isinstance(text, str) and is_repo_id(repo) and not exists_here(text) else None


def exists_here(text: str | Path) -> bool:
    """Returns whether a local path exists, or is the prefix of a TensorFlow checkpoint's files."""
    return Path(text).expanduser().exists() or Path(f"{text}.index").expanduser().exists()


def file_name(url: str) -> str:
    return re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path.rpartition("/")[2])).strip(".") or "download"


def public_url(url: str) -> str:
    """Returns the URL without its password and query, which may hold credentials."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def hash_in_name(url: str) -> str:
    """Returns the first digits of the sha256 from a name in torch's style, `NAME-0676ba61.pth`, or else ""."""
    match = re.search(r"-([0-9a-f]{8,64})\.pth$", file_name(url))
    return match[1] if match else ""
