"""What a source's URL tells, and what of it may be written down."""

import re
from urllib.parse import unquote, urlsplit


def file_name(url: str) -> str:
    return re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path.rpartition("/")[2])).strip(".") or "download"


def public_url(url: str) -> str:
    """Without a password or query, which may hold credentials."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def hash_in_name(url: str) -> str:
    """torch's convention: `NAME-0676ba61.pth` starts with the first digits of its sha256."""
    match = re.search(r"-([0-9a-f]{8,64})\.pth$", file_name(url))
    return match[1] if match else ""
