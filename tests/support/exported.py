"""Checks that every format for another runtime must pass."""

import re
import shutil
import sys
from pathlib import Path


def assert_no_local_path(folder):
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        content = file.read_bytes()
        for path in (Path.cwd(), sys.prefix, "site-packages", "hubtool-tests-", Path(__file__).parents[2]):
            assert str(path).encode() not in content, (file, path)


def snippet_of(folder, language):
    code = re.search(rf"(?s)```{language}\n(.*?)```", Path(folder, "README.md").read_text("utf-8"))[1]
    return code.replace("PATH_OR_HUB_ID", Path(folder).resolve().as_posix())


def error_in(result, runtime):
    checks = result.json["verification"]["results"]
    return max(check["value"] for check in checks if (check["kind"], check["runtime"]) == ("outputs", runtime))


def published_figures(result):
    checks = result.json["verification"]["results"]
    return {(check["subject"], check["metric"]): check["value"] for check in checks if check["kind"] == "published"}


def plant_files(monkeypatch, exporter_class, folder):
    """Makes a build verify the files of another release, as if it had written them."""
    honest = exporter_class.verify

    def verify(exporter, verifier, stored):
        shutil.copytree(folder, stored.folder, dirs_exist_ok=True)
        return honest(exporter, verifier, stored)

    monkeypatch.setattr(exporter_class, "verify", verify)
