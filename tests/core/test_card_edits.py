"""People edit a card in its folder or on the Hub, and the next release keeps what they wrote."""

import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import HfApi, ModelCard, metadata_update
from hypothesis import given
from hypothesis import strategies as st

from hubtool.cards.merge import merge_texts
from tests.support.hubs import commits, put, remote_hashes, upload_folder
from tests.support.plain import DATA, UNVERIFIED, hashes, write_adapter

pytestmark = pytest.mark.slow

SUMMARY = ("--set", "card.summary=It writes short poems.")
HALF = ("--dtype", "float16")


@pytest.fixture
def send(cli, adapter, repo):
    return lambda *flags, code=0: cli("publish", adapter, "--to", repo, *UNVERIFIED, *flags, code=code)


def on_hub(repo):
    return Path(HfApi().hf_hub_download(repo, "README.md")).read_text(encoding="utf-8")


def edit_on_hub(repo, old, new):
    card = on_hub(repo)
    assert old in card
    put(repo, "README.md", card.replace(old, new).encode())


def edit_file(path, old, new):
    card = Path(path).read_text(encoding="utf-8")
    assert old in card
    Path(path).write_text(card.replace(old, new), encoding="utf-8")


def test_edits_on_the_hub_survive_new_weights(send, cli, adapter, hub, repo):
    send(*SUMMARY, "--set", "tags=poetry,draft")
    edit_on_hub(repo, "It writes short poems.", "It writes short poems, mostly `<|haiku|>`.\n\n## Thanks\n\nTo my cat.")
    tags = ["poetry", "hubtool", "haiku"]
    metadata_update(repo, {"tags": tags, "license": "cc0-1.0", "co2_eq_emissions": 3}, overwrite=True)
    old_weights = remote_hashes(hub, repo)["model.safetensors"]
    assert not send(*SUMMARY, "--set", "tags=poetry,draft", "--json").json["built"]

    for seed, flags, dtype in (("b", HALF, "float16"), ("c", ("--dtype", "float32"), "float32")):
        write_adapter(adapter.parent, seed=seed)
        send(*SUMMARY, *flags, "--set", "tags=poetry,draft,verse", "--set", "card.limits=It cannot rhyme.")
        card = ModelCard(on_hub(repo))
        assert "mostly `<|haiku|>`.\n\n## Thanks\n\nTo my cat." in card.text and "It cannot rhyme." in card.text
        assert (card.data.tags, card.data.license, card.data["co2_eq_emissions"]) == ([*tags, "verse"], "cc0-1.0", 3)
        assert card.data.language == ["en", "no"] and re.findall(r"\| Type \| (\w+)", card.text) == [dtype]
        assert remote_hashes(hub, repo)["model.safetensors"] != old_weights
    cli("verify", repo, *UNVERIFIED)
    assert cli("reproduce", repo, "--source", adapter, "--json").json["identical"]


def test_new_figures_arrive_between_edits(send, adapter, repo):
    def train(accuracy):
        result = f"{{task: {{type: a}}, dataset: {{type: b, name: B}}, metrics: [{{type: c, value: {accuracy}}}]}}"
        (adapter / "README.md").write_text(
            f"---\nmodel-index: [{{name: output, results: [{result}]}}]\n---\nA poet.\n- Accuracy: {accuracy}\n"
        )
        send()

    train(0.5)
    edit_on_hub(repo, "A poet.", "A fine poet.")
    edit_on_hub(repo, "## Use", "To my cat.\n\n## Use")
    metadata_update(repo, {"language": "fr"}, overwrite=True)
    train(0.75)
    card = ModelCard(on_hub(repo))
    assert "A fine poet.\n- Accuracy: 0.75\n\nTo my cat.\n\n## Use" in card.text
    assert (card.data.eval_results[0].metric_value, card.data.language) == (0.75, "fr")


def test_both_changed_the_same_lines(send, hub, repo):
    send(*SUMMARY)
    edit_on_hub(repo, "short poems", "limericks")
    edit_on_hub(repo, "<!-- hubtool:end -->", "<!-- hubtool:end -->\n\nTo my cat.")
    sonnets = ("--set", "card.summary=It writes sonnets.")
    error = send(*sonnets, code=2).err
    assert "-It writes limericks.\n+It writes sonnets." in error and "Writing" not in error and commits(hub, repo) == 3
    send("--set", "card.summary=It writes limericks.")
    edit_on_hub(repo, "limericks", "odes")
    send(*sonnets, "--force")
    assert "sonnets" in (card := on_hub(repo)) and "odes" not in card and "To my cat." in card


def test_both_changed_the_same_key(send, repo):
    send()
    metadata_update(repo, {"license": "cc0-1.0"}, overwrite=True)
    assert "-license: cc0-1.0\n+license: apache-2.0" in send("--set", "license=apache-2.0", code=2).err


@pytest.mark.parametrize(
    ("old", "new"), [("| Verified | No |", "| Verified | Yes |"), ("library_name: transformers", "library_name: peft")]
)
def test_hubtools_part_is_judged_and_never_silently_replaced(old, new, send, cli, adapter, repo):
    send()
    built = on_hub(repo)
    edit_on_hub(repo, old, new)
    assert "README.md" in cli("verify", repo, *UNVERIFIED, code=1).err
    assert list(cli("reproduce", repo, "--source", adapter, "--json", code=1).json["files"]) == ["README.md"]
    assert f"-{new}" in send(code=2).err
    send("--force")
    assert on_hub(repo) == built


def test_deleted_and_moved_parts_stay_so(send, repo):
    send("--set", "card.limits=It cannot rhyme.")
    edit_on_hub(repo, "## Limits\n\nIt cannot rhyme.\n\n", "")
    section = re.search(r"<!-- hubtool:start.*hubtool:end -->", on_hub(repo), re.S)[0]
    edit_on_hub(repo, section, "")
    edit_on_hub(repo, "## Use", f"{section}\n\n## Use")
    assert "deleted by hand" in send(*HALF, "--set", "card.limits=It cannot count.").err
    card = on_hub(repo)
    assert "It cannot" not in card and card.count("hubtool:start") == 1 and card.index("float16") < card.index("## Use")


def test_card_saved_on_windows_is_not_an_edit_to_hubtools_part(send, cli, repo):
    send()
    put(repo, "README.md", ("\ufeff" + on_hub(repo) + "\nTo my cat.\n").replace("\n", " \r\n").encode())
    cli("verify", repo, *UNVERIFIED)
    send(*HALF)
    assert "To my cat." in (card := on_hub(repo)) and card.count("## Use") == 1 and "float16" in card


@pytest.mark.parametrize("was_ours", [False, True])
def test_card_with_no_markers_loses_nothing(was_ours, send, cli, repo):
    if was_ours:
        send()
    mine = "# Mine\n\nAll *my* words.\n\n## Use\n\nAsk me.\n"
    put(repo, "README.md", f"---\nlicense: cc0-1.0\nlibrary_name: peft\ntags: [mine]\n---\n{mine}".encode())
    send()
    card = ModelCard(on_hub(repo))
    assert mine in card.text and card.text.count("## Use") == 1
    assert (card.data.license, card.data.library_name, card.data.tags) == (
        "cc0-1.0",
        "transformers",
        ["mine", "hubtool"],
    )
    cli("verify", repo, *UNVERIFIED)
    send(*HALF)
    assert mine in on_hub(repo) and "float16" in on_hub(repo)


def test_card_that_lost_only_its_comments_gets_one_section(send, repo):
    send()
    put(repo, "README.md", re.sub(r"<!--.*-->\n", "", on_hub(repo)).encode())
    send(*HALF)
    assert re.findall(r"\| Type \| (\w+)", on_hub(repo)) == ["float16"]


@pytest.mark.parametrize(
    ("line", "expected"), [(b"note: [unclosed", "not valid YAML"), (b"note: caf\xe9", "not UTF-8")]
)
def test_card_that_cannot_be_read_is_named(line, expected, release, adapter, cli):
    card = release / "README.md"
    card.write_bytes(card.read_bytes().replace(b"license: mit", b"license: mit\n" + line))
    again = ("convert", adapter, "--out", release, *UNVERIFIED)
    assert expected in cli(*again, code=2).err
    cli(*again, "--force")
    assert ModelCard.load(card).data.license == "mit"


@pytest.fixture
def old_project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "format-1", tmp_path / "project"))


def test_card_of_0_1_0_is_upgraded(old_project, cli, repo):
    upload_folder(repo, "release")
    cli("publish", "tuned", "--to", repo, *UNVERIFIED)
    cli("convert", "tuned", "--set", f"repo={repo}", "--out", "fresh", *UNVERIFIED)
    assert on_hub(repo) == Path("fresh/README.md").read_text(encoding="utf-8")


def test_edited_card_of_0_1_0_is_upgraded(old_project, cli, repo):
    edit_file("release/README.md", "## Origin", "- It cannot rhyme.\n\n## Thanks\n\nTo my cat.\n\n## Origin")
    edit_file("release/README.md", "- example", "- example\n- mine")
    cli("publish", "release", "--to", repo)
    cli("publish", "tuned", "--to", repo, *UNVERIFIED, "--set", "card.summary=New words.", "--set", "license=mit")
    card = ModelCard(on_hub(repo))
    assert all(card.text.count(part) == 1 for part in ("It cannot rhyme.", "To my cat.", "New words.", "Level `none`"))
    assert all(card.text.count(part) == 1 for part in ("Converted by hubtool", "**Unverified.**", "## Use"))
    assert "Random weights" not in card.text and "## Origin" not in card.text
    assert (card.data.license, card.data.tags) == ("mit", ["example", "mine", "hubtool"])
    cli("verify", repo, *UNVERIFIED)


def test_finished_release_of_0_1_0_does_not_replace_an_edited_card(old_project, cli, repo):
    for words in ("Odd weights", "Odder weights"):
        Path("release/README.md").write_text((DATA / "format-1/release/README.md").read_text() + words)
        cli("publish", "release", "--to", repo)
    edit_on_hub(repo, "Odder weights", "From the Hub.")
    assert "Publish from the recipe" in cli("publish", "release", "--to", repo, code=2).err
    cli("publish", "tuned", "--to", repo, *UNVERIFIED)
    assert "From the Hub." in on_hub(repo)


def test_edited_summary_of_0_1_0_clashes_with_a_new_one(old_project, cli):
    edit_file("release/README.md", "Random weights", "Arbitrary weights")
    error = cli("convert", "tuned", "--out", "release", *UNVERIFIED, *SUMMARY, code=2).err
    assert "-Arbitrary weights" in error and "+It writes short poems." in error


def test_edits_in_the_folder_are_published_and_survive_a_rebuild(release, adapter, cli, repo):
    edit_file(release / "README.md", "## Use", "To my kat.\n\n## Use")
    cli("verify", release, *UNVERIFIED)
    cli("publish", release, "--to", repo, "--dry-run")
    cli("publish", release, "--to", repo)
    assert on_hub(repo) == (release / "README.md").read_text(encoding="utf-8")
    edit_on_hub(repo, "<!-- hubtool:end -->", "<!-- hubtool:end -->\n\nFrom the Hub.")
    cli("convert", adapter, "--out", release, *HALF, *UNVERIFIED)
    cli("publish", release, "--to", repo)
    edit_file(release / "README.md", "kat", "cat")
    before = hashes(release)
    cli("publish", release, "--to", repo)
    assert all(part in on_hub(repo) for part in ("To my cat.", "From the Hub.", "float16")) and "kat" not in on_hub(
        repo
    )
    assert hashes(release) == before and not cli("publish", release, "--to", repo, "--json").json["changed"]


def test_edits_to_the_converted_folder_go_with_its_recipe(adapter, send, cli, repo):
    cli("convert", adapter, *UNVERIFIED)
    edit_file("dist/base-finetune/README.md", "## Use", "To my cat.\n\n## Use")
    send()
    assert "To my cat." in on_hub(repo) and f'repo = "{repo}"' in on_hub(repo)
    edit_file("dist/base-finetune/README.md", "my cat", "my old cat")
    send()
    assert on_hub(repo).count("To my") == 1 and "To my old cat." in on_hub(repo)


def test_pull_edit_and_publish(send, cli, repo):
    send()
    edit_on_hub(repo, "## Use", "To my kat.\n\n## Use")
    cli("pull", repo, "--out", "mine")
    edit_file("mine/README.md", "kat", "cat")
    cli("publish", "mine", "--to", repo)
    assert "To my cat." in on_hub(repo) and "kat" not in on_hub(repo)


def test_pull_replaces_a_pulled_card_but_not_one_edited_here(send, cli, repo):
    send()
    for old, new in (("## Use", "One.\n\n## Use"), ("One.", "Two.")):
        edit_on_hub(repo, old, new)
        cli("pull", repo, "--out", "mine")
    edit_file("mine/README.md", "Two.", "Mine.")
    assert "--force" in cli("pull", repo, "--out", "mine", code=2).err
    cli("pull", repo, "--out", "mine", "--force")
    assert Path("mine/README.md").read_text(encoding="utf-8") == on_hub(repo)


def test_deleting_the_card_gives_a_fresh_one(send, repo):
    send()
    fresh = on_hub(repo)
    HfApi().delete_file("README.md", repo)
    send()
    assert on_hub(repo) == fresh


def test_folder_whose_card_was_replaced(release, cli, repo):
    (release / "README.md").write_text("# Mine\n")
    cli("publish", release, "--to", repo)
    assert ModelCard(on_hub(repo)).text.startswith("\n# Mine\n") and ModelCard(on_hub(repo)).data.license == "mit"
    cli("verify", repo, *UNVERIFIED)


def test_folder_with_a_forged_section_is_not_published(release, adapter, cli, hub, repo):
    edit_file(release / "README.md", "| Verified | No |", "| Verified | Yes |")
    assert "--force" in cli("publish", release, "--to", repo, code=1).err and repo not in hub.repos
    cli("convert", adapter, "--out", release, "--force", *UNVERIFIED)
    cli("publish", release, "--to", repo)


@given(st.lists(st.tuples(st.sampled_from(["neither", "theirs", "ours"]), st.integers(0, 3)), max_size=12))
def test_edits_to_different_paragraphs_all_survive(edits):
    def text(*sides):
        lines = []
        for at, (side, count) in enumerate(edits):
            lines += [f"## {at}", *([f"{side} {at} {n}" for n in range(count)] if side in sides else [f"old {at}"])]
        return "\n\n".join(lines)

    merged = merge_texts(text(), text("theirs"), text("ours"))
    assert (merged.text, merged.conflicts) == (text("theirs", "ours"), [])


def test_edits_all_over_a_long_table_are_merged():
    rows = [f"| {number} | {number % 7} |" for number in range(10_000)]

    def edited(theirs, ours):
        marks = {0: " theirs" * theirs, 2: " ours" * ours}
        return "\n".join(row + marks.get(number % 4, "") for number, row in enumerate(rows))

    merged = merge_texts(edited(False, False), edited(True, False), edited(False, True))
    assert merged.text == edited(True, True) and not merged.conflicts


def test_a_row_that_was_moved_in_a_long_table_hides_no_other_edit():
    rows = [f"| {number} |" for number in range(2000)]
    moved, changed = [*rows[1:], rows[0]], [*rows[:1000], "| new |", *rows[1001:]]
    merged = merge_texts(*("\n".join(lines) for lines in (rows, moved, changed)))
    assert merged.text.split("\n") == [*changed[1:], rows[0]] and not merged.conflicts
