import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.harnesses.agents.codex import Codex
from rollout_farm.harnesses.agents.install import install_once


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(tmp_path / "cache"))


def program(file, script):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{script}\n")
    file.chmod(0o755)


def test_workers_that_start_together_install_once_and_all_see_the_whole(tmp_path):
    folder, fills, together = tmp_path / "agent", [], threading.Barrier(4)

    def fill(folder):
        fills.append(folder)
        folder.mkdir()
        threading.Event().wait(0.1)
        (folder / "program").touch()

    def work(_):
        together.wait()
        install_once(folder, fill)
        return (folder / "program").exists()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [True] * 4
    assert fills == [folder]


def test_what_a_killed_install_left_is_not_taken_for_the_agent(tmp_path):
    folder = tmp_path / "agent"
    program(folder / "half", "")
    install_once(folder, lambda folder: program(folder / "whole", ""))
    assert (folder / "whole").exists() and not (folder / "half").exists()


async def test_a_failed_install_gives_the_installers_words_and_leaves_nothing(tmp_path, monkeypatch):
    program(tmp_path / "bin/npm", "echo 'No matching version' >&2; exit 1")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    harness = Codex(version="9.9.9")
    with pytest.raises(Failure, match=r"@openai/codex@9\.9\.9` failed:\nNo matching version"):
        await harness.install()
    assert not harness.folder.exists()


async def test_an_install_that_failed_once_works_the_next_time_from_the_list(tmp_path, monkeypatch):
    works = 'echo "$@" >asked; mkdir bin; touch bin/codex'
    program(tmp_path / "bin/npm", f"[ -e {tmp_path}/tried ] || {{ touch {tmp_path}/tried half; exit 1; }}; {works}")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    with pytest.raises(Failure, match="ci` failed"):
        await Codex().install()
    (folder,) = await Codex().install()
    assert (folder / "asked").read_text().endswith(" ci\n") and not (folder / "half").exists()
    assert (folder / "package-lock.json").read_text() == (Codex().packages.pins / "package-lock.json").read_text()


async def test_a_node_without_npm_is_told_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="needs npm on this node"):
        await Codex().install()


async def test_a_path_is_mounted_and_nothing_is_installed(tmp_path):
    harness = Codex(path=tmp_path / "mine")
    (tmp_path / "mine").mkdir()
    with pytest.raises(ConfigError, match=r"mine holds none of .*bin/codex"):
        await harness.install()
    program(tmp_path / "mine/bin/codex", "")
    assert await harness.install() == (tmp_path / "mine",)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("version", ["latest", "^1.2.3", "1.2", "../1.2.3", "1.2.3 other"])
def test_a_version_must_be_exact(version, tmp_path):
    with pytest.raises(ConfigError, match=r"version.*name one release in full"):
        Codex.parse({"version": version}, tmp_path)
