"""Label files and settings, as people save and type them."""

from pathlib import Path

import pytest

from hubtool import InputError
from hubtool.recipes.catalog import with_overrides
from tests.support.plain import UNVERIFIED, read_json


def labels_in(name, text):
    Path("data").mkdir()
    Path("data", name).write_bytes(text.encode())
    return with_overrides({"labels": f"data\\{name}"}, {}, "recipe").labels


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffcafé \r\ndog, small\r\n\r\n"),
        ("a.json", '["café", "dog, small"]'),
        ("A.JSON", '{\n"1": "dog, small",\n"0": "café"}'),
        ("class_to_idx.json", '{"dog, small": 1, "café": 0}'),
    ],
)
def test_label_files(name, text):
    assert labels_in(name, text) == ["café", "dog, small"]


def test_labels_that_are_numbers():
    assert labels_in("a.json", '{"1": 0, "0": 1}') == ["1", "0"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "\n", "is empty"),
        ("a.txt", "cat\n\x1b[32mdog", "control code"),
        ("a.json", '["cat",\ndog]', "not valid JSON.*line"),
        ("a.json", '{"1": "cat", "2": "dog"}', "no label for index 0"),
        ("a.json", '{"cat": 0, "dog": 0}', "no label for index 1"),
        ("a.json", '["cat", null]', "label 1 is null"),
        ("a.json", '"cat"', "must hold a list"),
    ],
)
def test_bad_label_file_names_the_cause(name, text, cause):
    with pytest.raises(InputError, match=cause):
        labels_in(name, text)


def test_quoted_number_in_a_setting(adapter, cli):
    recipe = "[source]\npath = 'sources/adapter'\n[config]\nnum_attention_heads = {}\n"
    Path("my.toml").write_text(recipe.format('"4"'))
    assert "Unquote it" in cli("convert", "my.toml", "--out", "out", *UNVERIFIED, code=2).err
    Path("my.toml").write_text(recipe.format(4))
    cli("convert", "my.toml", "--out", "out", *UNVERIFIED)
    assert read_json("out/config.json")["num_attention_heads"] == 4


def test_recipe_nested_too_deeply(cli):
    Path("my.toml").write_text("tags = " + "[" * 5000)
    assert "not valid TOML" in cli("convert", "my.toml", code=2).err
