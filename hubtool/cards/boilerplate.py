"""Removes from a README the boilerplate of Trainer, peft, trl, sentence-transformers and hubtool."""

import re

from hubtool.cards.document import SECTION, Card, without_section
from hubtool.cards.facts import Prose
from hubtool.cards.markdown import Section, chapters_of, code_and_prose, paragraphs, sections_of, split_title
from hubtool.cards.metadata import words
from hubtool.hub.names import is_name, is_repo_id, spelled_as_path

# peft replaces the tags of a README that it finds, so `generated_from_trainer` is not always there.
_SIGNS_OF_A_TEMPLATE = re.compile(
    r"More Information Needed\]|^More information needed$|^The following hyperparameters were used during training:"
    r"|^It has been trained using \[TRL\]|^This is a \[[\w -]+\]\(https://www\.(SBERT|sbert)\.net",
    re.M,
)
_STOCK_LINES = (
    r"(- \*\*[^*\n]+:\*\* |\*\*\w+:\*\*\s+)?\[?More [Ii]nformation [Nn]eeded\]?",
    r"Users \(both direct and downstream\) should .* for further recommendations\.",
    r"Use the code below to get started with the model\.",
    r"Carbon emissions can be estimated using the .*1910\.09700\)\.",
    r"This is the model card of a . transformers model .* automatically generated\.",
    r"This model was trained from scratch on (an unknown|the None) dataset\.",
    r"This model is a fine-tuned version of \[None\]\(https://huggingface\.co/None\)\.",
    r"- \*\*[\w ]+:\*\* \[[\w -]+ (Documentation|on GitHub|on Hugging Face)\]\(\S*(sbert|sentence-tr)\S*\)",
    r"- \[[^\]\n]*(Embedding|Sentence Transformers)[^\]\n]*\]\(https://huggingface\.co/blog/\S+\): .*",
    r"First install the Sentence Transformers library:",
    r"Then you can load this model and run inference\.",
)
_STOCK_LINE = re.compile(rf"^({'|'.join(_STOCK_LINES)})[ \t]*$\n?", re.M)
_COMMENT = re.compile(r"^[ \t]*<!--(?:(?!-->).)*-->[ \t]*$\n?|[ \t]*<!--(?:(?!-->).)*-->", re.S | re.M)
# These load a placeholder, or the adapter's repo. The card gets a snippet that loads the release.
_STOCK_CODE = re.compile(
    r'If you had a time machine|model="None"|# Download from the . Hub'
    r"|\A```bash\npip install -U sentence-transformers\n```"
)
_STOCK_TITLE = re.compile(r"# (Model Card for .*|(SentenceTransformer|CrossEncoder|SparseEncoder)( based on .*)?|\S+)")
_LINK_TO_BASE = re.compile(
    r"(version of|finetuned from|\*\*Base model:\*\*) \[([^\]\n]*)\]\(https://huggingface\.co/\2\)"
)
_DETAILS = re.compile(r"training|evaluation|results|citation|framework", re.I)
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


def is_generated(readme: Card) -> bool:
    tags = words(readme.metadata.get("tags"))
    return "generated_from_trainer" in tags or bool(_SIGNS_OF_A_TEMPLATE.search(readme.text))


def without_samples(text: str) -> str:
    """Removes sentence-transformers' tables of training samples, whose cells may hold line breaks."""
    return re.sub(r"^[*-] Samples:[ \t]*\n.*?(?=^[*-] Loss: |\Z)", "", text, flags=re.M | re.S)


def prose_of(readme: Card, base: str | None) -> Prose:
    """Returns the README's text without boilerplate. A README that no library generated is kept whole."""
    if readme.sections or "\nConverted by hubtool " in readme.text:
        return _prose_of_release(readme.text)
    text = without_section(readme.text)
    if not is_generated(readme):
        return Prose(*split_title(text))
    pieces = [_clean_code(piece) if is_code else _clean_prose(piece, base) for is_code, piece in code_and_prose(text)]
    title, text = split_title("".join(pieces))
    sections = _without_empty_sections(sections_of(text))
    if all(section.name == "Framework versions" for section in sections):
        sections = []
    first_detail = next((at for at, section in enumerate(sections) if _is_detail(section)), len(sections))
    opening, details = ("".join(map(str, part)) for part in (sections[:first_detail], sections[first_detail:]))
    return Prose("" if _STOCK_TITLE.fullmatch(title) else title, opening, details)


def _prose_of_release(text: str) -> Prose:
    """Returns the text of a release that is converted again, without its old name, snippet and checks."""
    section = SECTION.search(text)
    parts = (text[: section.start()], text[section.end() :]) if section else (without_old_claims(text, None), "")
    opening, details = (
        "".join(str(chapter) for chapter in chapters_of(without_section(part)) if not _is_our_snippet(chapter))
        for part in parts
    )
    title, opening = split_title(opening)
    return Prose("" if _STOCK_TITLE.fullmatch(title) else title, opening, details)


def _is_our_snippet(chapter: Section) -> bool:
    return chapter.name == "Use" and '\nrepo = "' in chapter.body


def _is_detail(section: Section) -> bool:
    return section.level == 2 and bool(_DETAILS.match(section.name))


def _clean_code(block: str) -> str:
    return "" if _STOCK_CODE.search(block) else block


def _clean_prose(text: str, base: str | None) -> str:
    def link(match: re.Match[str]) -> str:
        """Replaces the link to a base that was loaded from a folder, which is named by its path or as None."""
        named = match[2]
        if named != "None" and not spelled_as_path(named) and (is_repo_id(named) or is_name(named)):
            return match[0]
        return f"{match[1]} [{base}](https://huggingface.co/{base})" if base else f"{match[1]} a local model"

    text = _LINK_TO_BASE.sub(link, _STOCK_LINE.sub("", _COMMENT.sub("", text)))
    text = re.sub(r" on (an unknown|the None) dataset\.$", ".", text, flags=re.M)
    text = text.replace("This model was trained from scratch on", "It was trained on")  # said of any local base
    return re.sub(r"\n(?:[ \t]*\n){2,}", "\n\n", text)


def _without_empty_sections(sections: list[Section]) -> list[Section]:
    """Returns the sections, without headings that have nothing under them."""
    kept: list[Section] = []
    for section in reversed(sections):
        below = kept[-1] if kept else None
        is_parent = below and 0 < section.level < below.level and below.name != "Framework versions"
        if section.body.strip() or is_parent:
            kept.append(section)
    return kept[::-1]


def without_old_claims(text: str, checks: list[str] | None) -> str:
    """Removes what 0.1.0 wrote about a release. If the manifest's `checks` are None, their whole section goes."""
    lines = [*_OLD_CLAIMS, *(re.escape(f"- {check}") for check in checks or [])]
    chapters = chapters_of(re.sub(rf"^({'|'.join(lines)})[ \t]*$\n*", "", text, flags=re.M))
    if checks is None:
        chapters = [chapter for chapter in chapters if chapter.name != "What was checked"]
    return paragraphs(*(str(c) for c in chapters if c.body.strip() or c.name not in _OLD_HEADINGS))
