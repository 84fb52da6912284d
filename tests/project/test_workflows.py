"""The workflows' own shell steps, against the loopback Hub."""

import json
import re
import shutil
from pathlib import Path
from subprocess import CalledProcessError

import pytest
import yaml
from huggingface_hub import HfApi

from hubtool import __version__
from tests.support.hubs import commits, put, remote_hashes, upload_folder
from tests.support.plain import ROOT, UNVERIFIED, commit_everything, in_new_process, serving, write_adapter
from tests.support.runner import Runner

TAG = f"v{__version__}"
TAGGED = {"event_name": "push", "ref_type": "tag", "ref_name": TAG}


@pytest.fixture
def name(repo):
    return repo.partition("/")[2]


@pytest.fixture
def runner(name, cli, core_environment, tmp_path, monkeypatch):
    """In a checkout that holds one locked recipe."""
    monkeypatch.chdir(shutil.copytree(ROOT / ".github", tmp_path / "checkout" / ".github").parent)
    Path(".notes").write_text("GitHub's artifacts leave out hidden files unless they are told not to.")
    cli("init", write_adapter(Path("sources")), "--set", f"name={name}", "--set", "include=.notes")
    cli("lock")
    commit_everything(".", TAG)
    usual = {"inputs": {"recipes": name}, "vars": {"HF_NAMESPACE": "tester"}}
    return lambda **context: Runner(".", core_environment, **usual | context)


@pytest.fixture
def private_base(runner, name, repo, hub, cli, tmp_path, monkeypatch):
    """Moves the recipe's base to a private repo, and leaves the runners with cold caches."""
    base = f"{repo}-base"
    HfApi().create_repo(base, private=True)
    upload_folder(base, "sources/base")
    put(base, "pytorch_model.bin", b"the same weights again" * 5000)
    cli("init", "sources/adapter", "--base", base, "--set", f"name={name}", "--force")
    cli("lock")
    shutil.rmtree(".git")
    commit_everything(".", TAG)
    for variable in ("HUBTOOL_CACHE", "HF_HUB_CACHE"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    hub.log.clear()
    return base


def release_steps(job):
    return yaml.safe_load((ROOT / ".github/workflows/release.yml").read_bytes())["jobs"][job]["steps"]


def plan_of(run):
    outputs = run.run_steps(release_steps("plan"), run.context, {})["steps"]["plan"]["outputs"]
    return {name: json.loads(matrix) for name, matrix in outputs.items()}


def planned(run):
    """The names of the small recipes and of the large ones."""
    matrices = plan_of(run)
    return [[job["name"] for job in matrices[size]] for size in ("small", "large")]


def streaming_over(size):
    return {"HF_NAMESPACE": "tester", "STREAM_OVER": str(size)}


def test_plan_goes_by_the_pinned_weights_and_downloads_none(runner, private_base, name, hub):
    adapter = sum(path.stat().st_size for path in Path("sources/adapter").iterdir())
    size = adapter + Path("sources/base/model.safetensors").stat().st_size
    secrets = {"HF_READ_TOKEN": hub.read_token}
    assert planned(runner(vars=streaming_over(1 + adapter))) == [[name], []]  # with no token, its own job will fail
    assert planned(runner(vars=streaming_over(size), secrets=secrets)) == [[name], []]
    assert planned(runner(vars=streaming_over(size - 1), secrets=secrets)) == [[], [name]]
    assert hub.log and not any("safetensors" in entry["path"] for entry in hub.log)


def test_plan_sizes_a_link(runner, name, cli):
    size = Path(shutil.make_archive("www/tuned", "gztar", "sources/adapter")).stat().st_size
    with serving("www") as (url, _):
        cli("init", f"{url}/tuned.tar.gz", "--base", "sources/base", "--set", f"name={name}", "--force")
        cli("lock")
        size += sum(path.stat().st_size for path in Path("sources/base").iterdir())
        assert planned(runner(vars=streaming_over(size))) == [[name], []]
        assert planned(runner(vars=streaming_over(size - 1))) == [[], [name]]


def test_large_private_release_streams_and_is_reproduced(runner, private_base, hub, repo):
    HfApi().create_repo(repo, private=True)
    context = {"vars": streaming_over("10kB"), "secrets": {"HF_READ_TOKEN": hub.read_token}}
    release = runner(github=TAGGED, **context)
    assert release.run_workflow("release.yml", HF_OIDC_ID_TOKEN="identity") == ["plan", "stream"]
    assert commits(hub, repo, TAG) == commits(hub, repo) == 1 and release.artifacts == {}
    assert release.attested == [Path(HfApi().hf_hub_download(repo, "hubtool.json")).read_bytes()]
    assert "`forward`" in release.summary and f"Published at {hub.url}/{repo}" in release.summary

    (again := runner(github=TAGGED, **context)).run_workflow("release.yml", HF_OIDC_ID_TOKEN="identity")
    assert commits(hub, repo) == 1 and again.attested == [] and "Already at" in again.summary
    (weekly := runner(**context)).run_workflow("reproduce.yml")
    assert weekly.summary.count("every byte is the same") == 2


def test_large_recipe_gets_no_credentials_on_a_pull_request(runner):
    run = runner(github={"event_name": "pull_request"}, vars=streaming_over("1kB"))
    assert run.run_workflow("release.yml") == ["plan"] and "built only while it is published" in run.summary


def test_sources_are_read_with_their_own_token(private_base, name, repo, hub):
    tokens = {"HF_TOKEN": "hf_for_another_repo", "HUBTOOL_READ_TOKEN": ""}
    in_new_process("convert", name, *UNVERIFIED, code=3, **tokens)
    in_new_process("convert", name, *UNVERIFIED, **tokens | {"HUBTOOL_READ_TOKEN": hub.read_token})


def test_tag_is_released_and_then_reproduced(runner, hub, repo):
    release = runner(github=TAGGED, secrets={"HF_TOKEN": hub.token})
    assert release.run_workflow("release.yml") == ["plan", "build", "publish"]
    assert commits(hub, repo, TAG) == commits(hub, repo) == 1 and ".notes" in remote_hashes(hub, repo)
    assert release.attested == [Path(HfApi().hf_hub_download(repo, "hubtool.json")).read_bytes()]
    assert f'repo = "{repo}"' in Path(HfApi().hf_hub_download(repo, "README.md")).read_text(encoding="utf-8")
    assert re.search(
        r"transformers logits \| transformers \| relative error \| \d\.\de-\d+ \| 0.001 \|", release.summary
    )
    assert f"{hub.url}/{repo}" in release.summary and hub.token not in release.summary

    (weekly := runner()).run_workflow("reproduce.yml")
    assert "every byte is the same" in weekly.summary
    put(repo, "model.safetensors", b"replaced")
    with pytest.raises(CalledProcessError):
        runner().run_workflow("reproduce.yml")


def test_trusted_publishing_needs_no_token(runner, hub, repo):
    HfApi().create_repo(repo)
    runner(github={"event_name": "workflow_dispatch"}).run_workflow("release.yml", HF_OIDC_ID_TOKEN="identity")
    assert commits(hub, repo) == 1 and "/oauth/token" in [entry["path"] for entry in hub.log]


def test_pull_request_is_built_and_not_published(runner, hub):
    run = runner(github={"event_name": "pull_request"}, vars={})
    assert run.run_workflow("release.yml") == ["plan", "build"]
    assert "`forward`" in run.summary and hub.log == []


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ({"github": TAGGED | {"ref_name": "v0"}}, f"tag it {TAG}"),
        ({"inputs": {"recipes": "$(touch${IFS}ran)"}}, "There is no recipe"),
        ({"inputs": {"recipes": "t5-pegasus-small"}}, "is not pinned"),
        ({"vars": {}}, "has no destination"),
        ({"vars": {"HF_NAMESPACE": "tester", "STREAM_OVER": "big"}}, "'big' is not a size"),
    ],
)
def test_release_stops_early(context, expected, runner, hub, capfd):
    with pytest.raises(CalledProcessError):
        runner(**{"github": TAGGED} | context).run_workflow("release.yml")
    assert expected in "".join(capfd.readouterr()) and hub.log == [] and not Path("ran").exists()


@pytest.mark.parametrize(
    ("format", "suffix", "extra", "systems"),
    [("gguf", "-GGUF", "adapter,gguf", 1), ("ctranslate2", "-ct2", "adapter,ctranslate2", 2)],
)
def test_format_has_its_repo_and_its_tools(format, suffix, extra, systems, runner, name, repo):
    recipe = Path("recipes", f"{name}.toml")
    recipe.write_text(f'format = "{format}"\n' + recipe.read_text())
    run = runner()
    matrices = plan_of(run)
    assert [job["repo"] for job in matrices["rebuilds"]] == [repo + suffix] * systems
    for job in ("build", "stream"):
        installs = [step for step in release_steps(job) if step.get("name", "").startswith("Install")]
        run.run_steps(installs, {"matrix": {"recipe": matrices["small"][0]}}, {})
    assert run.installed == [*extra.split(","), *(["llama.cpp"] if format == "gguf" else [])] * 2


def test_broken_recipe_stops_only_a_plan_that_asks_for_it(runner, name, capfd):
    Path("recipes/other.toml").write_text("family = ")
    assert planned(runner()) == [[name], []]
    with pytest.raises(CalledProcessError):
        planned(runner(inputs={}))
    assert "other.toml is not valid TOML" in capfd.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(("limit", "steps"), [("", ["Publish"]), ("10kB", ["Convert, verify and publish"])])
def test_action(limit, steps, runner, private_base, name, hub, repo):
    inputs = {"recipe": name, "to": f"{repo}-x", "tag": "v7", "token": hub.token, "read-token": hub.read_token}
    (run := runner(inputs=inputs | {"stream-over": limit})).run_action()
    assert "model.safetensors" in remote_hashes(hub, f"{repo}-x", "v7")
    assert [step for step, environment in run.environments.items() if hub.token in environment.values()] == steps


def test_action_takes_several_recipes_and_goes_on_after_a_failure(runner, name, hub, repo, cli, capfd):
    for other in ("a-unlocked", f"{name}-2"):
        cli("init", "sources/adapter", "--set", f"name={other}")
    for each in (name, f"{name}-2", "a-unlocked"):
        recipe = Path("recipes", f"{each}.toml")
        recipe.write_text(f'repo = "tester/{each}"\n' + recipe.read_text())
    cli("lock", name, f"{name}-2")
    with pytest.raises(CalledProcessError):
        runner(inputs={"recipe": f"a-unlocked, {name} {name}-2", "token": hub.token}).run_action()
    assert capfd.readouterr().out.endswith("steps above.\na-unlocked\n")
    assert commits(hub, repo) == commits(hub, f"{repo}-2") == 1


@pytest.mark.parametrize("limit", ["", "10kB"])
def test_action_takes_several_formats(limit, runner, private_base, name, hub, repo):
    inputs = {"recipe": name, "to": repo, "format": "adapter, safetensors", "token": hub.token}
    runner(inputs=inputs | {"read-token": hub.read_token, "stream-over": limit}).run_action()
    assert "model.safetensors" in remote_hashes(hub, repo)
    assert "adapter_model.safetensors" in remote_hashes(hub, f"{repo}-lora")


def test_trusted_publishing_takes_a_small_recipes_formats_in_turn(runner, private_base, name, hub, repo, capfd):
    recipe, repos = Path("recipes", f"{name}.toml"), [repo, f"{repo}-lora"]
    recipe.write_text('format = ["safetensors", "adapter"]\n' + recipe.read_text())
    for each in repos:
        HfApi().create_repo(each, private=True)
    context = {"github": TAGGED, "secrets": {"HF_READ_TOKEN": hub.read_token}}
    with pytest.raises(CalledProcessError):
        runner(**context, vars=streaming_over("10kB")).run_workflow("release.yml", HF_OIDC_ID_TOKEN="identity")
    assert "covers one repo" in capfd.readouterr().err

    (release := runner(**context)).run_workflow("release.yml", HF_OIDC_ID_TOKEN="identity")
    assert [commits(hub, each, TAG) for each in repos] == [1, 1] and len(release.attested) == 2
    assert {job["repo"] for job in plan_of(release)["rebuilds"]} == set(repos)


def test_actions_are_pinned_and_only_publishing_can_write():
    texts = {path.name: path.read_text() for path in [ROOT / "action.yml", *ROOT.glob(".github/workflows/*.yml")]}
    assert all(re.search(r"@[0-9a-f]{40}$", use) for text in texts.values() for use in re.findall(r"uses: (\S+)", text))
    before_publishing = texts["release.yml"].partition("\n  publish:")[0] + texts["ci.yml"] + texts["reproduce.yml"]
    assert not re.search(r"secrets\.(?!HF_READ_TOKEN)|: write", before_publishing)
