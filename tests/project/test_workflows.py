"""The workflows' own shell steps, against the loopback Hub."""

import re
import shutil
from pathlib import Path
from subprocess import CalledProcessError

import pytest
from huggingface_hub import HfApi

from hubtool import __version__
from tests.support.hubs import commits, put, remote_hashes
from tests.support.plain import ROOT, commit_everything, write_adapter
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
    cli("init", write_adapter(Path("sources")), "--set", f"name={name}")
    cli("lock")
    commit_everything(".", TAG)
    usual = {"inputs": {"recipes": name}, "vars": {"HF_NAMESPACE": "tester"}}
    return lambda **context: Runner(".", core_environment, **usual | context)


def test_tag_is_released_and_then_reproduced(runner, hub, repo):
    release = runner(github=TAGGED, secrets={"HF_TOKEN": hub.token})
    assert release.run_workflow("release.yml") == ["plan", "build", "publish"]
    assert commits(hub, repo, TAG) == commits(hub, repo) == 1
    assert release.attested == [Path(HfApi().hf_hub_download(repo, "hubtool.json")).read_bytes()]
    assert f'repo = "{repo}"' in Path(HfApi().hf_hub_download(repo, "README.md")).read_text(encoding="utf-8")
    assert re.search(r"\| transformers logits \| \d\.\de-\d+ \| 0.001 \|", release.summary)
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
    ],
)
def test_release_stops_early(context, expected, runner, hub, capfd):
    with pytest.raises(CalledProcessError):
        runner(**{"github": TAGGED} | context).run_workflow("release.yml")
    assert expected in "".join(capfd.readouterr()) and hub.log == [] and not Path("ran").exists()


def test_action(runner, name, hub, repo):
    runner(inputs={"recipe": name, "to": f"{repo}-x", "token": hub.token, "tag": "v7"}).run_action()
    assert "model.safetensors" in remote_hashes(hub, f"{repo}-x", "v7")


def test_actions_are_pinned_and_only_publishing_holds_credentials():
    texts = {path.name: path.read_text() for path in [ROOT / "action.yml", *ROOT.glob(".github/workflows/*.yml")]}
    assert all(re.search(r"@[0-9a-f]{40}$", use) for text in texts.values() for use in re.findall(r"uses: (\S+)", text))
    before_publishing = texts["release.yml"].partition("\n  publish:")[0] + texts["ci.yml"] + texts["reproduce.yml"]
    assert not re.search(r"secrets\.|: write", before_publishing)
