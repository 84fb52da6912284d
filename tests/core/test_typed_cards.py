"""What a person typed into a card comes back character for character."""

import random
import re
from pathlib import Path

import pytest

from hubtool.cards.document import END, START
from tests.support.plain import UNVERIFIED

TYPED = (
    "# checked with legal\n",
    "version: 1.10\n",
    "code:   0123   # keep the zero\n",
    "starts: 12:30\n",
    "note: 'single'\n",
    'quoted: "a # b"\n',
    "nested:\n    deep:\n        -   1.50\n        -   no\n",
    "flow: {a: 1,b: [x,y]}\n",
    "long: |\n  one # line\n\n  two\n",
    "empty:\n",
    "when: 2024-01-05\n",
    "名前: 値\n",
)
TEXTS = ("Two  spaces, and a break.  ", "*My* `own` <b>words</b>", "\tIndented")
CHANGES = (
    "license=apache-2.0",
    "tags=new,2025",
    "language=fr",
    "datasets=me/set",
    "card.summary=Other.",
    "dtype=float16",
)


def edit(card, generator):
    """Returns the card with random edits, and the texts that were typed."""
    head, body = card.removeprefix("---\n").split("---\n", 1)
    parts, typed = re.split(r"(?m)^(?=[a-z])", head), generator.sample(TYPED, 4)
    for text in typed:
        parts.insert(generator.randint(0, len(parts)), text)
    head = "".join(parts)
    for old, new in (
        ("- hubtool\n", "- hubtool\n- 1.10  # the release\n- 2024\n"),
        ("license: mit\n", "license: mit  # asked\n"),
    ):
        if generator.random() < 0.6:
            head = head.replace(old, new)
            typed.append(new.removeprefix(old).removeprefix("license: mit"))
    for text, place in zip(TEXTS, generator.sample([START, END, "## Use\n"], 3), strict=True):
        if place == "## Use\n":
            body = body.replace(place, f"{text}\n\n{place}")
            typed.append(f"\n{text}\n")
        else:
            body = body.replace(
                place, f"{text} {place}" if place == START and generator.random() < 0.5 else f"{place} {text}"
            )
            typed.append(text.strip())
    return f"---\n{head}---\n{body}", typed


@pytest.mark.parametrize("seed", range(25))
def test_random_edits_survive_or_stop_the_publish(seed, adapter, release, cli):
    generator, card = random.Random(seed), release / "README.md"
    edited, typed = edit(card.read_text(encoding="utf-8"), generator)
    card.write_text(edited, encoding="utf-8")
    changes = [flag for change in generator.sample(CHANGES, 3) for flag in ("--set", change)]
    result = cli("publish", adapter, "--to", release, *changes, *UNVERIFIED, code=None)
    now = card.read_text(encoding="utf-8")
    assert [text for text in typed if text not in now] == []
    if result.code:
        assert now == edited and "+++ this release" in result.err
    else:
        assert ("tags=new,2025" in changes) == ("- new\n- '2025'\n" in now)
        cli("verify", release, *UNVERIFIED)


def test_a_repeated_key_is_named(adapter, release, cli):
    card = release / "README.md"
    card.write_text(card.read_text().replace("---\n", "---\nlicense: gpl\n", 1))
    assert (
        'duplicate key "license"'
        in cli("publish", adapter, "--to", release, "--dtype", "float16", *UNVERIFIED, code=2).err
    )


def test_the_checkpoints_own_metadata_is_kept_as_typed(adapter, cli):
    (adapter / "README.md").write_text(
        f"---\n{''.join(TYPED)}tags: [1.10,  mine]  # two\n---\nMine.\n", encoding="utf-8"
    )
    cli("convert", adapter, "--out", "out", *UNVERIFIED)
    assert f"{''.join(TYPED)}tags: [1.10,  mine, hubtool]  # two\n" in Path("out/README.md").read_text(encoding="utf-8")
