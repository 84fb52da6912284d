"""Runs a workflow's own shell steps, and stands in for GitHub: expressions, outputs, artifacts and checkouts."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.support.plain import ROOT


class Context(dict):
    """As in GitHub's expressions, a name that is not there is empty."""

    def __getattr__(self, name):
        value = self.get(name, self.get(name.replace("_", "-"), Context()))
        return Context(value) if isinstance(value, dict) else value


def evaluate(expression, context):
    python = expression.strip().removeprefix("${{").removesuffix("}}").replace("&&", "and").replace("||", "or")
    python = re.sub(r"!(?!=)", "not ", python)
    python = re.sub(r"(?<=\.)\w+-\w+", lambda name: name[0].replace("-", "_"), python)
    names = {name: getattr(Context(context), name) for name in re.findall(r"\w+", python)}
    functions = {"fromJSON": lambda text: json.loads(text, object_hook=Context), "cancelled": lambda: False}
    return eval(python.strip(), names | functions)


def interpolate(text, context):
    def shown(match):
        value = evaluate(match[0], context)
        return json.dumps(value) if isinstance(value, bool) else str(value or "")

    return re.sub(r"\$\{\{.*?\}\}", shown, str(text))


class Runner:
    def __init__(self, workspace, core_environment, **context):
        self.workspace, self.core, self.context = Path(workspace).absolute(), core_environment, context
        self.artifacts, self.attested, self.summary = {}, [], ""
        self.installed = []
        """The extras and programs that the steps asked for."""
        self.environments = {}
        """What each shell step was given, by the step's name."""

    def run_workflow(self, name, **environment):
        """Returns the names of the jobs that ran."""
        needs = {}
        for job_name, job in yaml.safe_load((ROOT / ".github" / "workflows" / name).read_bytes())["jobs"].items():
            context = self.context | {"needs": needs}
            if evaluate(job.get("if", "1"), context):
                recipes = job.get("strategy", {}).get("matrix", {}).get("recipe")
                assert not recipes or evaluate(recipes, context), "GitHub fails a job whose matrix is empty"
                for recipe in evaluate(recipes, context) if recipes else [None]:
                    after = self.run_steps(job["steps"], context | {"matrix": {"recipe": recipe}}, environment)
                outputs = {key: interpolate(value, after) for key, value in job.get("outputs", {}).items()}
                needs[job_name] = {"result": "success", "outputs": outputs}
        return list(needs)

    def run_action(self, **environment):
        steps = yaml.safe_load((ROOT / "action.yml").read_bytes())["runs"]["steps"]
        self.run_steps(steps, self.context | {"env": environment}, environment | {"GITHUB_ACTION_PATH": str(ROOT)})

    def run_steps(self, steps, context, environment):
        temp = Path(tempfile.mkdtemp(dir=self.workspace.parent))
        context = context | {"runner": {"temp": str(temp)}, "steps": {}}
        for step in steps:
            if evaluate(step.get("if", "1"), context):
                if "uses" in step:
                    given = {key: interpolate(value, context) for key, value in step.get("with", {}).items()}
                    outputs = self._use(step["uses"].partition("@")[0], given)
                else:
                    given = {key: interpolate(value, context) for key, value in step.get("env", {}).items()}
                    outputs = self._shell(step, environment | given, temp)
                context["steps"][step.get("id")] = {"outputs": outputs}
        return context

    def _use(self, action, given):
        if action == "actions/upload-artifact":
            hidden = None if given.get("include-hidden-files") == "True" else shutil.ignore_patterns(".*")
            store = Path(tempfile.mkdtemp(dir=self.workspace.parent), "artifact")
            self.artifacts[given["name"]] = shutil.copytree(given["path"], store, ignore=hidden)
        elif action == "actions/download-artifact":
            shutil.copytree(self.artifacts[given["name"]], given["path"])
        elif action == "actions/attest-build-provenance":
            self.attested += [path.read_bytes() for path in sorted(Path("/").glob(given["subject-path"][1:]))]
        elif "ref" in given:
            tag = given["ref"].removeprefix("refs/tags/")
            shutil.rmtree(self.workspace / given["path"], ignore_errors=True)  # each job has a new machine
            subprocess.run(["git", "clone", "-q", "-b", tag, ".", given["path"]], cwd=self.workspace, check=True)
        return {"python-path": sys.executable}

    def _shell(self, step, environment, temp):
        assert "${{" not in step["run"], "inputs must reach the shell through the environment"
        self.environments[step.get("name")] = environment
        if program := re.search(r"scripts/install-(llama|whisper)", step["run"]):  # the tests have their own
            self.installed.append(f"{program[1]}.cpp")
            return {}
        if install := re.search(r'scripts/install.*RUNNER_TEMP/([\w-]+)"', step["run"]):
            # A route's frameworks are gigabytes, so the tests' own environment serves. The core's is the script's work.
            self.installed += filter(None, environment.get("EXTRA", "").split(","))
            (temp / install[1]).unlink(missing_ok=True)
            (temp / install[1]).symlink_to(sys.prefix if environment.get("EXTRA") else self.core)
            return {}
        files = {name: temp / name for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
        for path in files.values():
            path.write_text("")
        inherited = {key: value for key, value in os.environ.items() if key != "HF_TOKEN"}
        subprocess.run(
            ["bash", "-eo", "pipefail", "-c", step["run"]],
            cwd=self.workspace / step.get("working-directory", ""),
            env=inherited | environment | files | {"RUNNER_TEMP": temp},
            check=True,
        )
        self.summary += files["GITHUB_STEP_SUMMARY"].read_text()
        return dict(line.split("=", 1) for line in files["GITHUB_OUTPUT"].read_text().splitlines())
