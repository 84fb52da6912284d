import re
import tomllib
from pathlib import Path

import hubtool
from docs import commands
from hubtool.recipes.schema import CardText, Recipe, Source, parse_recipe
from tests.support.plain import ROOT

PAGES = {path: path.read_text(encoding="utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md")]}


def test_command_reference_is_current():
    assert PAGES[commands.PAGE] == commands.page(), "run `make docs`"


def test_links_lead_somewhere_and_every_page_is_linked():
    links = {
        (path.parent / to).resolve() for path, text in PAGES.items() for to in re.findall(r"\]\(([\w./-]+)[)#]", text)
    }
    assert [link for link in links if not link.exists()] == []
    assert links >= set(ROOT.glob("docs/*/*.md"))


def test_links_to_headings_lead_somewhere():
    def anchors(path):
        return {
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall(r"(?m)^#+ (.*)", PAGES[path])
        }

    links = [(path, *link) for path, text in PAGES.items() for link in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", text)]
    assert [
        link for link in links if link[2] not in anchors((link[0].parent / (link[1] or link[0].name)).resolve())
    ] == []


def test_every_recipe_key_and_public_name_is_described():
    keys = [key for table in (Recipe, Source, CardText) for key in table.model_fields]
    assert [key for key in keys if not re.search(rf"`\[?{key}\]?`", PAGES[ROOT / "docs/reference/recipes.md"])] == []
    assert [name for name in hubtool.__all__ if f"`{name}" not in PAGES[ROOT / "docs/reference/python.md"]] == []


def test_recipes_in_the_docs_are_valid():
    recipes = re.findall(r"```toml\n(.*?)```", "".join(PAGES.values()), re.S)
    assert recipes and all(parse_recipe(tomllib.loads(text), "A page").source.place for text in recipes)


def test_python_example_runs(adapter, repo, hub):
    [example] = re.findall(r"```python\n(.*?)```", PAGES[ROOT / "docs/reference/python.md"], re.S)
    exec(example.replace("output/checkpoint-best", adapter.as_posix()).replace("me/my-model", repo), {})
    assert Path("my-model/model.safetensors").exists() and hub.repos[repo].at("v1")
