"""Values, addresses and files as people really type and save them."""

import shutil
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from hubtool.common.errors import InputError
from hubtool.hub.names import as_hub_id
from hubtool.recipes.labels import read_labels
from tests.support.hubs import upload_folder
from tests.support.plain import UNVERIFIED, advised_setting, commit_everything, hashes, read_json


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        *((f"do_sample={word}", False) for word in ("FALSE", "false", "no", "0")),
        ("top_p=.9", 0.9),
        ("temperature=7e-1", 0.7),
        ("max_new_tokens=1_000", 1000),
        ("eos_token_id=2,7", [2, 7]),
        ("eos_token_id=[2, 7]", [2, 7]),
    ],
)
def test_a_generation_setting_gets_its_type(typed, value, adapter, cli):
    cli("convert", adapter, "--set", f"generation.{typed}", "--out", "out", *UNVERIFIED)
    stored = read_json("out/generation_config.json")[typed.partition("=")[0]]
    assert stored == value and type(stored) is type(value)


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("generation.temperture=0.6", "Did you mean 'temperature'?"),
        ("generation.do_sample=maybe", "true or false"),
        ("generation.top_p=0,9", "a number"),
        ("generation.top_k=1.5", "a whole number"),
        ("generation.top_k=true", "a whole number"),
        ("config.num_hiden_layers=1", "Did you mean 'num_hidden_layers'?"),
        ("labels=a,b,a", "entry 3 repeats 'a'"),
    ],
)
def test_a_setting_that_cannot_be_meant_is_refused(typed, said, adapter, cli):
    assert said in cli("convert", adapter, "--set", typed, *UNVERIFIED, code=2).err


def test_text_in_a_recipe_gets_its_type_too(adapter, cli):
    Path("model.toml").write_text(f'[source]\npath = "{adapter}"\n[generation]\ndo_sample = "False"\ntop_p = ".9"\n')
    cli("convert", "model.toml", "--out", "out", *UNVERIFIED)
    assert read_json("out/generation_config.json").items() >= {"do_sample": False, "top_p": 0.9}.items()


def test_values_in_capitals(adapter, cli):
    cli("convert", adapter, "--dtype", "BF16", "--verify", "NONE", "--format", "SafeTensors", "--out", "upper")
    cli("convert", adapter, "--dtype", "bfloat16", "--verify", "none", "--out", "lower")
    assert hashes("upper") == hashes("lower")


@pytest.mark.parametrize(
    "text",
    [
        "0 cat\n1 sea lion\n2 bird\n",
        "2 bird\n0 cat\n1 sea lion",
        "0: 'cat',\n1: 'sea lion',\n2: 'bird'",
        "0,cat\r\n1,sea lion\r\n2,bird\r\n",
        "cat\t0\nbird\t2\nsea lion\t1\n\n",
        '"cat"\n"sea lion"\n"bird"',
        "{0: 'cat',\n 1: 'sea lion',\n 2: 'bird'}",
        "label2id = {'bird': 2, 'cat': 0, 'sea lion': 1}",
        "['cat', 'sea lion', 'bird']",
    ],
)
def test_labels_as_people_save_them(text):
    Path("labels.txt").write_bytes(text.encode())
    assert read_labels(Path("labels.txt")) == ["cat", "sea lion", "bird"]


@pytest.mark.parametrize(
    "labels", [["1 star", "2 stars", "3 stars"], ["class 0", "class 1"], ["0", "1"], ["7 up", "tea"]]
)
def test_numbers_that_are_a_part_of_the_labels_stay(labels):
    Path("labels.txt").write_text("\n".join(labels))
    assert read_labels(Path("labels.txt")) == labels


@pytest.mark.parametrize(
    ("text", "line"), [("cat\n\nbird", 2), ("cat\nbird\ncat", 3), ("1 cat\n2 bird", 2), ("cat\nbird\t1", 2)]
)
def test_labels_that_are_ambiguous_name_their_line(text, line, adapter, cli):
    Path("labels.txt").write_text(text)
    assert f"line {line}" in cli("convert", adapter, "--set", "labels=labels.txt", code=2).err


def test_numbered_names_can_be_given_as_a_list():
    Path("labels.txt").write_text("1 cat\n2 bird")
    with pytest.raises(InputError, match="JSON list"):
        read_labels(Path("labels.txt"))
    Path("labels.txt").write_text('["1 cat", "2 bird"]')
    assert read_labels(Path("labels.txt")) == ["1 cat", "2 bird"]


@pytest.mark.parametrize(
    ("address", "found"),
    [
        ("https://huggingface.co/me/model", ("me/model", None)),
        ("https://www.huggingface.co/me/model/?library=transformers#use", ("me/model", None)),
        ("hf.co/me/model/tree/v1", ("me/model", "v1")),
        ("https://hf.co/me/model/tree/refs%2Fpr%2F3", ("me/model", "refs/pr/3")),
        ("hf://me/model@v1", ("me/model", "v1")),
        ("https://huggingface.co/me/model.git", ("me/model", None)),
        ("https://huggingface.co/me/model/resolve/main/model.pth", None),
        ("https://huggingface.co/datasets/squad", None),
        ("https://example.com/me/model", None),
    ],
)
def test_which_addresses_are_a_models_page(address, found):
    assert as_hub_id(address) == found


def test_a_pages_address_works_wherever_an_id_does(adapter, cli, hub, repo):
    page = f"{hub.env['HF_ENDPOINT']}/{repo}"
    upload_folder(f"{repo}-a", adapter)
    upload_folder(f"{repo}-b", adapter.parent / "base")
    cli("publish", f"{page}-a", "--base", f"hf.co/{repo}-b/tree/main", "--to", page, "--tag", "v1", *UNVERIFIED)
    cli("pull", f"{page}/tree/v1", "--out", "pulled")
    for command in (("verify", page, *UNVERIFIED), ("reproduce", page), ("inspect", page), ("diff", page, "pulled")):
        cli(*command)
    Path("model.toml").write_text(f'repo = "{page}"\n[source]\nurl = "{page}-a"\n[base]\nhub = "{page}-b/tree/main"\n')
    cli("convert", "model.toml", "--out", "out", *UNVERIFIED)
    assert read_json("out/hubtool.json")["sources"] == read_json("pulled/hubtool.json")["sources"]


def clone_as_on_windows(folder, copy):
    commit_everything(Path(folder), copy)
    subprocess.run(["git", "-c", "core.autocrlf=true", "clone", "-q", folder, copy], check=True)


def test_git_leaves_a_releases_line_ends_alone(adapter, cli, repo):
    cli("convert", adapter, "--dtype", "float16", "--out", release := "release", *UNVERIFIED)
    bare = shutil.copytree(release, "bare", ignore=shutil.ignore_patterns(".gitattributes"))
    clone_as_on_windows(release, "whole")
    cli("verify", "whole", *UNVERIFIED)
    clone_as_on_windows(bare, "changed")
    assert "line ends" in (said := cli("verify", "changed", *UNVERIFIED, code=1).err) and "`* -text`" in said
    cli("publish", release, "--to", repo)
    cli("pull", repo, "--out", "pulled")
    rules = Path(hf_hub_download(repo, ".gitattributes")).read_bytes()
    assert b"* -text\n" in rules and Path("pulled/.gitattributes").read_bytes() == b"* -text\n"


def test_git_leaves_a_projects_pinned_files_alone(adapter, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(shutil.copytree(adapter.parent, "project"))
    Path("my notes.txt").write_text("One\nTwo\n")
    cli("init", "adapter", "--base", "base", "--set", "name=m", "--set", "include=my notes.txt")
    cli("lock")
    monkeypatch.chdir(tmp_path)
    shutil.copytree("project", "bare", ignore=shutil.ignore_patterns(".gitattributes"))
    for project, code in (("project", 0), ("bare", 1)):
        clone_as_on_windows(project, f"{project}-clone")
        said = cli("convert", f"{project}-clone/recipes/m.toml", "--locked", *UNVERIFIED, code=code).err
        assert ("line ends" in said) == bool(code)


def test_a_bases_readme_need_not_be_utf_8(adapter, cli):
    (adapter.parent / "base/README.md").write_bytes("---\nlicense: mit\n---\n# Café".encode("latin-1"))
    cli("convert", adapter, "--out", "out", *UNVERIFIED)
    assert read_json("out/hubtool.json")["license"] == "mit"


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize("text", [ALIASES, "a: &a [*a]\n", "a: " + "[" * 900 + "]" * 900 + "\n"], ids=len)
def test_yaml_that_would_grow_without_bounds(text, adapter, cli):
    for folder in (adapter, adapter.parent / "base"):
        (folder / "README.md").write_text(f"---\n{text}---\n# Mine\n")
    assert "which is the limit" in cli("convert", adapter, *UNVERIFIED).err
    (adapter / "training_args.yaml").write_text(text)
    message = cli("convert", adapter, *UNVERIFIED, code=2).err
    assert "which is the limit" in message
    cli("convert", adapter, *UNVERIFIED, *advised_setting(message))


@pytest.mark.parametrize("name", ["adapter_config.json", "config.json", "args.json", "generation_config.json"])
def test_json_that_is_nested_too_deep(name, adapter, cli):
    (adapter / name).write_text('{"a":' * 900 + "1" + "}" * 900)
    assert "64 levels" in cli("convert", adapter, *UNVERIFIED, code=2).err


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "config = {{ {} = 1 }}"])
def test_a_key_with_too_many_dots(form, adapter, cli):
    key = ".".join(["a"] * 20_000)
    Path("model.toml").write_text(form.format(key))
    assert "64 levels" in cli("convert", "model.toml", code=2).err
    assert "64 levels" in cli("convert", adapter, "--set", f"config.{key}=1", code=2).err
