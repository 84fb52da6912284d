"""constraints.txt against pyproject.toml, with no network. CI also gives both to a resolver."""

import re
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.plain import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PYTHONS = re.search(r"scripts/resolve (.*)", (ROOT / ".github/workflows/ci.yml").read_text())[1].split()


def pins_on(python):
    pins = {}
    for line in (ROOT / "constraints.txt").read_text().splitlines():
        pin = None if line.startswith("#") else Requirement(line)
        if pin and (not pin.marker or pin.marker.evaluate({"python_version": python})):
            (exact,) = pin.specifier
            assert exact.operator == "==" and canonicalize_name(pin.name) not in pins
            pins[canonicalize_name(pin.name)] = Version(exact.version)
    return pins


@pytest.mark.parametrize("python", PYTHONS)
def test_every_requirement_has_one_pin_that_meets_it(python):
    pins = pins_on(python)
    extras = [line for lines in PROJECT["optional-dependencies"].values() for line in lines]
    for wanted in map(Requirement, [*PROJECT["dependencies"], *extras]):
        assert wanted.name == "hubtool" or pins[canonicalize_name(wanted.name)] in wanted.specifier


def test_h5py_is_the_one_that_tensorflow_asks_for():
    assert PROJECT["requires-python"] == f">={PYTHONS[0]}"
    assert pins_on("3.13")["h5py"] < Version("3.15") and pins_on("3.14")["h5py"] >= Version("3.15.1")


def test_no_dependency_of_the_core_is_under_the_gpl():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for requirement in project["dependencies"]:
        found = metadata.metadata(re.match(r"[\w.-]+", requirement)[0])
        stated = [found.get("License-Expression", ""), found.get("License", "")[:100], *found.get_all("Classifier", [])]
        assert not re.search(r"\bGPL|GNU General", " ".join(stated)), requirement
