import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from rich.console import Console

import hubtool
from hubtool.cli import display
from tests.support.hubs import upload_folder
from tests.support.plain import UNVERIFIED, command, edit_json, editing_tensors, hashes, in_new_process, read_json

FRAMEWORKS = {"torch", "tensorflow", "transformers", "peft", "torchvision", "timm"}


def imported_by(*arguments):
    """Workers report to a file of their own, so they are counted by the module that starts them."""
    script = "import sys, atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    script += (
        "sys.addaudithook(lambda e, a: 'Popen' in e and 'worker' in str(a[1]) and print('torch', file=sys.stderr))\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script + "import hubtool.__main__", *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


def test_light_commands_start_no_framework(adapter, repo):
    assert not imported_by("--help") & (FRAMEWORKS | {"numpy", "pydantic", "huggingface_hub"})
    assert not imported_by("list") & FRAMEWORKS
    for _ in range(2):
        assert not imported_by("publish", adapter, "--to", repo, *UNVERIFIED) & FRAMEWORKS


def test_list(cli):
    Path("recipes").mkdir()
    Path("recipes/resnet50.toml").write_text('repo = "me/mine"\n[source]\npath = "my.pth"\n')
    recipes = {recipe["name"]: recipe for recipe in cli("list", "--json").json["recipes"]}
    assert sorted(recipes) == ["resnet50", "resnet50-a1", "t5-pegasus-base", "t5-pegasus-small"]
    assert (recipes["resnet50"]["builtin"], recipes["resnet50"]["repo"]) == (False, "me/mine")
    assert [name for name, recipe in recipes.items() if recipe["pinned"]] == ["resnet50-a1"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("convert", "t5-pegasus-smal"), "Did you mean 't5-pegasus-small'"),
        (("convert", "resnet50", "--set", "licence=mit"), "Did you mean 'license'"),
        (("convert", "resnet50", "--set", "summary=x"), "Did you mean 'card.summary'"),
        (("convert", "resnet50", "--set", "license"), "KEY=VALUE"),
        (("convert", "resnet50", "--set", "license=other"), "license_name"),
        (("convert", "resnet50", "--set", "family=t6"), "families are"),
        (("convert", "resnet50", "--dtype", "int8"), "bfloat16"),
        (("convert", "resnet50", "--max-shard-size", "big"), "500MB"),
        (("convert", "resnet50", "--source", "gone.pth"), "does not exist"),
        (("convert", "resnet50", "--verify", "maybe"), "forward"),
        (("convert", "gone.toml"), "does not exist"),
        (("convert", "."), "not a checkpoint"),
        (("convert",), "WHAT"),
        (("publsh",), "publish"),
        (("pull", "gone"), "not a folder"),
        (("merge-lora", "--local_files_only=perhaps"), "True or False"),
        (("lock", "gone"), "hubtool init"),
    ],
)
def test_bad_usage_gets_one_error(arguments, expected, cli):
    result = cli(*arguments, "--json", code=2)
    assert result.json["exit_code"] == 2 and result.err.count("error:") == 1
    assert expected in result.json["error"] or "Install the" in result.json["error"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"name = \xe2\x80\x9ccurly\xe2\x80\x9d", "straight quotes"),
        (b'[source]\npath = "x"\nlicense = "mit"', "above the first [table]"),
        (b'source = "x"', "must be a table"),
        (b'[source]\npath = "x"\nhub = "a/b"', "only one"),
        (b'[source]\nurl = "file:///my.zip"', "http"),
        (b'name = "../x"', "not a name"),
        (b"format = 2", "Upgrade hubtool"),
        ("name = 'x'".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_recipe_is_explained(text, expected, cli):
    Path("my.toml").write_bytes(text)
    error = cli("convert", "my.toml", code=2).err
    assert "my.toml" in error and expected in error


def test_recipe_saved_on_windows_gives_the_same_release(adapter, cli):
    text = "license = 'mit'\n[source]\npath = 'sources/adapter'\n[card]\nsummary = '''Two\nlines'''\n"
    for out, saved in (("clean", text), ("notepad", "\ufeff" + text.replace("\n", "\r\n").replace("/", "\\"))):
        Path("my.toml").write_bytes(saved.encode())
        cli("convert", "my.toml", "--out", out, *UNVERIFIED)
    assert hashes("clean") == hashes("notepad")


def test_users_text_stays_text(adapter, cli):
    text = "{{ 7 * 191 }} {% raw %} <script>x</script>\n---\nlicense: evil\n```python\nimport evil\n```\n``` \"'\\"
    keys = ("card.title", "card.authors", "card.citation", "tags", "language")
    settings = [flag for key in keys for flag in ("--set", f"{key}={text}")]
    cli("init", adapter, "--out", "my.toml", *settings)
    cli("convert", "my.toml", "--out", "out", *UNVERIFIED)
    card = ModelCard.load("out/README.md")
    assert card.data.license == "mit" and MarkdownIt().render(card.text).count("{{ 7 * 191 }}") == 3
    blocks = [token for token in MarkdownIt().parse(card.text) if token.type == "fence"]
    assert [block.info for block in blocks] == ["python", "bibtex"] and blocks[1].content.strip() == text
    assert "<script>" not in MarkdownIt().render(card.text)


def test_inspect_reads_only_headers_from_the_hub(release, adapter, repo, hub, cli):
    upload_folder(repo, release)
    hub.log.clear()
    remote, local = (cli("inspect", place, "--json").json | {"steps": None} for place in (repo, release))
    assert remote == local
    assert {entry["status"] for entry in hub.log if entry["path"].endswith(".safetensors")} == {206}
    assert cli("inspect", adapter, "--json").json["format"] == "adapter"
    assert cli("diff", repo, release).out == "No differences in 12 tensors\n"


def test_diff_lists_the_largest_change_first(release, adapter, cli):
    with editing_tensors(release / "model.safetensors") as tensors:
        tensors["model.norm.weight"] = tensors["model.norm.weight"] + 5
        tensors["new"] = tensors.pop("lm_head.weight")
    edit_json(release / "config.json", vocab_size=51)
    found = cli("diff", adapter.parent / "base", release, "--json", code=1).json
    assert (found["added"], found["removed"], len(found["changed"])) == (["new"], ["lm_head.weight"], 3)
    assert (found["changed"][0]["name"], found["changed"][0]["max_abs"]) == ("model.norm.weight", pytest.approx(5))
    assert found["configs"] == [{"file": "config.json", "key": "vocab_size", "before": 50, "after": 51}]


def test_a_log_gets_plain_lines_and_stdout_one_document(adapter):
    done = in_new_process("convert", adapter, *UNVERIFIED, "--json")
    assert json.loads(done.stdout)["built"]
    assert re.fullmatch(r"Writing weights \(\S+ kB\)\n", done.stderr)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no pseudo-terminals")
def test_a_terminal_gets_bars(adapter):
    ours, theirs = os.openpty()
    with subprocess.Popen(command("convert", adapter, *UNVERIFIED), stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)  # so that reading fails, and does not wait, if the process ends without that line
        shown = b""
        while b"Writing weights (" not in shown:
            shown += os.read(ours, 4096)
    assert re.search(rb"Writing weights .*B of \d+\.\d kB", shown)


def test_a_terminal_shows_the_time_left_of_each_running_step():
    bars, screen, clock = display._progress_bars(), Console(width=100), [1]
    bars.get_time = lambda: clock[0]
    terminal = display._TerminalDisplay(display.Record([]), False, bars)
    with (
        terminal.bytes_step("Writing", 9000) as advance,
        terminal.layers_step("Running", "layer") as show,
        terminal.bytes_step("Asking", None),
    ):
        for layer in (1, 2, 3):
            clock[0] += 10
            advance(1000)
            show(layer, 4)
        with screen.capture() as shown:
            screen.print(bars)
    ends = ["3.0 kB of 9.0 kB, 0:01:00 left", "layer 3 of 4, 0:00:10 left", "0:00:30"]
    assert [line.rstrip()[-len(end) :] for line, end in zip(shown.get().splitlines(), ends, strict=True)] == ends
    assert not bars.live.is_started


def test_shell_completion_offers_recipes():
    words = {"_HUBTOOL_COMPLETE": "complete_bash", "COMP_WORDS": "hubtool publish t5", "COMP_CWORD": "2"}
    assert in_new_process(**words).stdout.split() == ["t5-pegasus-base", "t5-pegasus-small"]


def test_python_api(adapter, tmp_path, capfd):
    assert all(getattr(hubtool, name) for name in hubtool.__all__)
    published = hubtool.publish(adapter, tmp_path / "out", options=hubtool.Options(verify="none", set={"tags": ["x"]}))
    assert published.changed and hubtool.pull(tmp_path / "out", "copy").files == hashes("out")
    assert capfd.readouterr().out == ""
    with pytest.raises(hubtool.InputError) as raised:
        hubtool.convert("nothing")
    assert raised.value.exit_code == 2


def test_a_bug_is_not_reported_as_a_failed_check(cli, monkeypatch):
    monkeypatch.setattr("hubtool.recipes.catalog.recipe_files", lambda: 1 / 0)
    assert "ZeroDivisionError" in cli("list", "--json", code=70).json["error"]


def test_other_spellings_of_a_recipe_give_the_same_release(adapter, cli):
    releases = []
    for text in (
        'family = "adapter"\ncard.title = "Caf\u00e9"',
        'format = "1"\nfamily = "Adapter"\ncard.title = "Cafe\u0301"',
    ):
        Path("tuned.toml").write_text(text, encoding="utf-8")
        releases.append(cli("convert", "tuned.toml", "--source", adapter, *UNVERIFIED, "--json").json["files"])
    assert releases[0] == releases[1]


def test_help_shows_no_value_for_a_switch(cli):
    shown = cli("--help").out + cli("pull", "--help").out
    assert "--offline" in shown and "bool" not in shown and "@REVISION" in shown


def test_json_lists_each_step_that_was_shown(adapter, cli):
    result = cli("convert", adapter, "--out", "out", *UNVERIFIED, "--json")
    steps = {step["name"]: step["seconds"] for step in result.json["steps"]}
    assert "Writing weights" in steps and all(name in result.err for name in steps)
    assert all(isinstance(seconds, float) for seconds in steps.values())


def test_writing_does_not_wait_for_the_sources_hashes(adapter, cli, monkeypatch):
    from hubtool.common import hashing

    is_written, hash_of = threading.Event(), hashing.sha256_of

    def hash_after_writing(path, advance):
        if not is_written.wait(60):
            raise OSError("nothing was written")
        return hash_of(path)

    for path in adapter.parent.rglob("*"):
        os.utime(path, (0, 0))  # a file that was saved just now is hashed first
    monkeypatch.setattr(hashing, "sha256_of", hash_after_writing)
    monkeypatch.setattr("hubtool.destinations.base.Destination.put", lambda *_: is_written.set())
    cli("convert", adapter, "--out", "out", *UNVERIFIED)
    assert read_json("out/hubtool.json")["sources"]["source"]["files"].items() <= hashes(adapter).items()
