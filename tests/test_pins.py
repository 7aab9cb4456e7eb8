"""The lists of exact versions, CI's and the agents'. `.ci/renew-pins` mends what fails here."""

import json
import re
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rollout_farm.harnesses.agents.install import folder_of
from rollout_farm.harnesses.agents.packages import Packages
from rollout_farm.plugins import load_plugin
from tests.fixtures.agents import AGENTS

ROOT = Path(__file__).parents[1]
LISTS = sorted([*ROOT.glob(".ci/pins/*"), *ROOT.glob("rollout_farm/harnesses/agents/pins/*/*")])
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
OPTIONAL = PYPROJECT["project"]["optional-dependencies"]
EXTRAS = [wanted for name, wanted in OPTIONAL.items() if name not in ("vllm", "swesmith")]
WANTED = PYPROJECT["project"]["dependencies"] + [each for extra in EXTRAS for each in extra]


def packages_of(id):
    return load_plugin("harnesses", id, ROOT)(id=id).packages


def unmet(wanted, file):
    listed = dict(line.split("==") for line in file.read_text().splitlines())
    return [
        str(each)
        for each in map(Requirement, wanted)
        if (name := canonicalize_name(each.name)) not in listed or listed[name] not in each.specifier
    ]


@pytest.mark.parametrize("file", LISTS, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_a_list_is_exact_and_names_no_host(file):
    text = file.read_text()
    assert text and "://" not in text
    if file.suffix == ".txt":
        assert [line for line in text.splitlines() if not re.fullmatch(r"[\w.-]+==\w[\w.!]*", line)] == []
    elif file.name == "package-lock.json":
        entries = [entry for path, entry in json.loads(text)["packages"].items() if path]
        assert entries and all(re.match(r"\d+\.\d+\.\d+", entry["version"]) and entry["integrity"] for entry in entries)


@pytest.mark.parametrize("id", AGENTS)
def test_an_agents_lists_are_those_of_its_version(id):
    packages = packages_of(id)
    if packages.npm:
        manifest, lock = (json.loads((packages.pins / f"package{end}.json").read_text()) for end in ("", "-lock"))
        assert manifest["dependencies"] == {packages.npm: packages.version}
        assert lock["packages"][f"node_modules/{packages.npm}"]["version"] == packages.version
    else:
        assert unmet(packages.pypi, packages.pins / "requirements.txt") == []
    for name, _, series in (spec.partition("=") for spec in packages.conda):
        assert packages.pinned(name).startswith(series)


def test_the_lowest_list_is_at_every_floor():
    floors = [re.sub(r">=([\d.]+).*", r"==\1", each) for each in WANTED if not each.startswith("torch")]
    assert len(floors) > 30 and unmet(floors, ROOT / ".ci/pins/lowest.txt") == []


def test_the_projects_list_has_all_that_pyproject_asks_for():
    wanted = [each for each in WANTED + PYPROJECT["dependency-groups"]["dev"] if not each.startswith("rollout-farm")]
    assert unmet(wanted, ROOT / ".ci/pins/project.txt") == []
    assert unmet(OPTIONAL["swesmith"][-1:], ROOT / ".ci/pins/swesmith.txt") == []
    assert unmet(PYPROJECT["build-system"]["requires"], ROOT / ".ci/pins/build.txt") == []


def test_another_list_or_version_is_installed_into_another_folder(tmp_path, monkeypatch):
    folders = set()
    for listed in ("a==1", "a==2"):
        (lists := tmp_path / listed).mkdir()
        (lists / "requirements.txt").write_text(listed)
        monkeypatch.setattr(Packages, "pins", lists)
        folders |= {folder_of(replace(packages_of("terminus-2"), version=version)) for version in ("1.0.0", "2.0.0")}
    assert len(folders) == 4
