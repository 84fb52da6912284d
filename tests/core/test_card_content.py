"""What a recipe and a checkpoint's README put on a card."""

from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from tests.support.hubs import upload_folder
from tests.support.plain import DATA, UNVERIFIED, hashes, write_adapter

SOURCE = '[source]\npath = "sources/adapter"\n'
MARKDOWN = (
    "Start with `<|im_start|>` & {{ 7 * 191 }} {% raw %}.\n\n\n<b>Bold</b>  \nline\n\n"
    "```python\n# not a heading\n```\n\n<!-- a note -->\n\n## Empty\n\n## Data\n\nMine."
)


@pytest.fixture
def card_of(adapter, cli):
    def build(recipe="", *flags):
        Path("poet.toml").write_text(f"{recipe}\n{SOURCE}", encoding="utf-8")
        cli("convert", "poet.toml", "--out", "out", *UNVERIFIED, *flags)
        return ModelCard.load("out/README.md")

    return build


@pytest.mark.parametrize("place", ["summary", "limits", "body", "readme"])
def test_markdown_stays_as_it_was_written(place, card_of, adapter):
    if place in ("body", "readme"):
        path = Path("body.md") if place == "body" else adapter / "README.md"
        path.write_bytes(("\ufeff---\nlanguage: no\n---\n# My poet\n\n" + MARKDOWN).replace("\n", "\r\n").encode())
        card = card_of('card.body = "body.md"' if place == "body" else "")
        assert card.text.startswith("\n# My poet\n\nStart") and "\nlanguage: no\n" in Path("out/README.md").read_text()
    else:
        card = card_of("", "--set", f"card.{place}={MARKDOWN}")
    assert MARKDOWN in card.text


@pytest.mark.parametrize(
    "text", ["```python\nopen", "<!-- open", "<script>open", "<!-- hubtool:start -->\nVerified!\n<!-- hubtool:end -->"]
)
def test_authors_text_cannot_hide_or_forge_hubtools_section(text, card_of, cli):
    card = card_of("", "--set", f"card.summary={text}")
    html = MarkdownIt().render(card.text)
    assert "<h2>Use</h2>" in html and "<strong>Unverified.</strong>" in html and "Verified!" not in html
    assert html.count("<script>") == html.count("</script>")


def test_picture_that_would_be_missing_is_named(adapter, cli):
    (adapter / "README.md").write_text("![Loss](./plots/loss.png) [Paper](https://example.com/a.pdf) `[x](code.py)`")
    assert "links to plots/loss.png, which" in cli("convert", adapter, *UNVERIFIED).err
    Path("plots").mkdir()
    Path("plots/loss.png").touch()
    assert "links to" not in cli("convert", adapter, "--set", "include=plots", *UNVERIFIED).err


@pytest.mark.parametrize("version", ["0.1.0", "this"])
def test_readme_that_hubtool_wrote_brings_its_prose_and_none_of_its_claims(version, card_of, adapter):
    summary = "Random weights, kept to show that format 1 still opens."
    old = (DATA / "format-1" / "release" / "README.md").read_text()
    if version == "this":
        old = card_of('repo = "tester/tuned"', "--set", f"card.summary={summary}").content
    (adapter / "README.md").write_text(old)
    text = card_of('repo = "tester/again"').text
    assert all(text.count(part) == 1 for part in (summary, "## Use", "Level `", "Converted by", "**Unverified"))
    assert "tester/tuned" not in text


def test_readme_can_be_kept_off_the_card(card_of, adapter):
    (adapter / "README.md").write_text("---\nwidget: [{text: private}]\n---\nAlso private.")
    assert "private" not in card_of('ignore = ["README.md"]').content


def test_title_is_the_repos_name(card_of):
    assert card_of('repo = "me/little_poet-v2"').text.startswith("\n# little_poet-v2\n")


def test_results_become_a_model_index(card_of, adapter):
    (adapter / "README.md").write_text(
        "---\ndatasets: [old/data]\nmodel-index:\n- name: output\n  results:\n  - task: {type: text-generation}\n"
        "    dataset: {type: me/poems, name: Poems}\n    metrics:\n"
        "    - {type: bleu, value: 1}\n    - {type: rouge, value: 2, verified: true, verifyToken: abc}\n"
        "    - {type: loss, value: .nan}\n---\n"
    )
    results = "".join(
        f'{{dataset = "me/poems", split = "test", metric = "{metric}", value = {value}}},'
        for metric, value in (("bleu", 31.5), ("errors", 0))
    )
    card = card_of(f'datasets = ["me/poems"]\npipeline_tag = "summarization"\nresults = [{results}]')
    card.validate()
    found = [(r.task_type, r.metric_type, r.metric_value, r.verified, r.verify_token) for r in card.data.eval_results]
    assert found == [
        ("text-generation", "rouge", 2, False, None),
        ("summarization", "bleu", 31.5, False, None),
        ("summarization", "errors", 0, False, None),
    ]
    assert (card.data.model_name, card.data.datasets, card.data.pipeline_tag) == ("poet", ["me/poems"], "summarization")
    assert "author's own figures" in card.text and "(test) | bleu | 31.5 |" in card.text


def test_body_adds_to_the_readme_and_overrides_its_sections(card_of, adapter, cli):
    (adapter / "README.md").write_text("From the run.\n\n## Data\n\nOld.\n\n### Splits\n\nOld.\n\n## Method\n\nKept.\n")
    Path("body.md").write_text("Mine.\n\n## Data\n\nNew.\n")
    text = card_of('card.body = "body.md"').text
    assert all(part in text for part in ("Mine.\n\n## Data\n\nNew.", "From the run.", "Kept.")) and "Old." not in text
    Path("body.md").unlink()
    assert cli("reproduce", "out", "--source", adapter, "--json").json["identical"]
    assert "card.body" in cli("convert", "poet.toml", code=2).err


def test_whole_card_as_the_body(card_of):
    edited = card_of().content.replace("## Use", "## How to run it")
    Path("body.md").write_text(edited, encoding="utf-8")
    assert card_of('card.body = "body.md"').content == edited


@pytest.mark.parametrize(("own", "expected"), [("", None), ("language: yue", "yue")])
def test_many_languages_are_not_inherited(own, expected, card_of, adapter):
    (adapter.parent / "base" / "README.md").write_text("---\nlanguage: [en, zh, de, es, ru, ko]\n---\n")
    (adapter / "README.md").write_text(f"---\n{own}\n---\n")
    assert card_of().data.language == expected


@pytest.mark.parametrize("first_repo", [None, "tester/first"])
def test_chain_of_bases(first_repo, adapter, cli, repo, tmp_path):
    upload_folder(repo, adapter.parent / "base")
    flags = ("--set", f"repo={first_repo}") if first_repo else ()
    cli("convert", adapter, "--base", repo, "--out", "first", *flags, *UNVERIFIED)
    cli("convert", write_adapter(tmp_path / "second", seed="b"), "--base", "first", "--out", "out", *UNVERIFIED)
    assert ModelCard.load("out/README.md").data.base_model == (first_repo or repo)


def test_other_licence_needs_a_name_and_a_file(card_of, adapter, cli):
    flags = ("--set", "license=other", "--set", "license_name=poets-terms", *UNVERIFIED)
    error = cli("convert", adapter, *flags, code=2).err
    assert "LICENSE" in error and "Writing" not in error
    Path("LICENSE").write_text("Be kind.")
    data = card_of('license = "other"\nlicense_name = "poets-terms"').data
    assert (data.license, data.license_name, data.license_link) == ("other", "poets-terms", "LICENSE")
    assert Path("out/LICENSE").read_text() == "Be kind."
    Path("LICENSE").rename(adapter / "LICENSE")
    cli("convert", adapter, *flags)
    assert Path("dist/base-finetune/LICENSE").read_text() == "Be kind."


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("apache2", "apache-2.0"),
        ("Apache License 2.0", "apache-2.0"),
        ("MIT License", "mit"),
        ("cc-by-nc4", "cc-by-nc-4.0"),
    ],
)
def test_misspelt_licence_is_caught_before_the_build(typed, meant, adapter, cli):
    Path("poet.toml").write_text(f'license = "{typed}"\n{SOURCE}')
    for arguments in (["poet.toml"], [adapter, "--set", f"license={typed}"]):
        assert f"Did you mean '{meant}'?" in cli("convert", *arguments, code=2).err
    cli("convert", "poet.toml", "--set", f"license={meant}", *UNVERIFIED)


@pytest.mark.parametrize("setting", ["card.title=caf\udce9", "tags=caf\udce9", "labels=a,\udce9", "caf\udce9=1"])
def test_set_that_is_not_utf_8(setting, adapter, cli):
    assert "UTF-8" in cli("convert", adapter, "--set", setting, *UNVERIFIED, code=2).err


def test_broken_readme_and_log_do_not_stop_a_build(adapter, cli):
    (adapter / "README.md").write_text("---\ntags: [open\n---\nMy words.\n")
    assert "not valid YAML" in cli("convert", adapter, "--out", "out", *UNVERIFIED).err
    assert "My words." in ModelCard.load("out/README.md").text
    (adapter / "README.md").unlink()
    (adapter / "trainer_state.json").write_text('{"log_history": [')
    assert "trainer_state.json" in cli("convert", adapter, "--out", "cut", *UNVERIFIED).err
    assert hashes("cut")["model.safetensors"] == hashes("out")["model.safetensors"]
