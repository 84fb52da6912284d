"""git on Windows changes the line ends of text files, and with them their hashes. This notices and prevents that."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from hubtool.common.errors import CheckFailed, first_few
from hubtool.common.files import MAX_TEXT_BYTES

GIT_ATTRIBUTES = ".gitattributes"
HAS_OTHER_LINE_ENDS = "differs only in its line ends (CRLF and LF), which git changes on Windows"
KEEP_LINE_ENDS = f"To prevent that, commit the line `* -text` in {GIT_ATTRIBUTES}, and clone again."


def differs_by_line_ends(path: Path, sha256: str) -> bool:
    """Whether the file would have this hash with the other kind of line end."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        return False
    with_lf = path.read_bytes().replace(b"\r\n", b"\n")
    return any(hashlib.sha256(text).hexdigest() == sha256 for text in (with_lf, with_lf.replace(b"\n", b"\r\n")))


def refuse_changed_line_ends(pins: Mapping[str, str], hashes: Mapping[str, str], paths: Mapping[str, Path]) -> None:
    changed = [name for name in paths if pins.get(name, hashes[name]) != hashes[name]]
    if converted := [str(paths[name]) for name in changed if differs_by_line_ends(paths[name], pins[name])]:
        raise CheckFailed(
            f"{first_few(converted)} does not match its pinned hash: it {HAS_OTHER_LINE_ENDS}. {KEEP_LINE_ENDS}"
        )


def with_rules(attributes: Path | None, rules: Sequence[str]) -> bytes | None:
    """Returns the content of a .gitattributes with these rules added, or None if it has them all."""
    content = attributes.read_bytes() if attributes else b""
    lacking = [rule.encode() for rule in rules if rule.encode() not in content.splitlines()]
    separator = b"\n" if content and not content.endswith(b"\n") else b""
    return content + separator + b"\n".join([*lacking, b""]) if lacking else None
