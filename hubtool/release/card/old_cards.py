"""hubtool 0.1.0 marked no section, so its part of a card is known by its wording."""

import re

from hubtool.release.card.markdown import chapters_of, paragraphs

# What 0.1.0 said about its checks and sources, which would be false of a later release.
_OLD_CLAIMS = (
    r"> \*\*Unverified\.\*\* Nobody has compared .* still be wrong\.",
    r"Level `(forward|load|none)`: .*(tolerance of \S+|is unverified\.)",
    r"- The checks show that this release computes .* quality or safety\.",
    r"- No licence is known for these weights\. .* use them\.",
    r"- (Source|Base): (\[.*\) at commit `\w+`|<\S+>|the publisher's own files)",
    r"Converted by hubtool \S+ `hubtool\.json` holds .* every file here\.",
    r"`hubtool reproduce` rebuilds the same bytes from it and those sources\.",
    r"peft merged these weights in memory, .* last bits\.",
)
_OLD_HEADINGS = ("What was checked", "Limits", "Origin")


def without_old_claims(text: str, checks: list[str] | None) -> str:
    """`checks` are the manifest's. If they are not known, all that is under their heading goes."""
    lines = [*_OLD_CLAIMS, *(re.escape(f"- {check}") for check in checks or [])]
    chapters = chapters_of(re.sub(rf"^({'|'.join(lines)})[ \t]*$\n*", "", text, flags=re.M))
    if checks is None:
        chapters = [chapter for chapter in chapters if chapter.name != "What was checked"]
    return paragraphs(*(str(c) for c in chapters if c.body.strip() or c.name not in _OLD_HEADINGS))
