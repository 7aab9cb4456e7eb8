import subprocess
import sys

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.farm.report import logs
from rollout_farm.farm.report.logs import CommandLog, Log, secrets_of
from rollout_farm.store.folder import RunFolder


def kept(folder):
    return {path.partition("-")[2].partition("-")[2]: folder.get(path).decode() for path in folder.list("logs")}


def test_a_log_keeps_its_start_and_its_end(run_folder, monkeypatch):
    monkeypatch.setattr(logs, "_FILE_BYTES", 1000)
    monkeypatch.setattr(logs, "_LATEST_FILES", 2)
    run_folder.put("run.json", b"{}")
    with Log(run_folder, "chatty", ()) as log:
        for number in range(400):
            log.write(f"\x1b[31mline {number}\x07 \ud800")
    first, _, last = kept(run_folder).values()
    assert first.splitlines()[0].endswith(" line 0 ?") and last.endswith(" line 399 ?\n")
    assert max(map(len, (first, last))) < 1100


def test_a_log_on_disk_outlives_a_kill(tmp_path):
    program = "import os, sys; from rollout_farm.farm.report.logs import Log, RunFolder\n"
    program += "with Log(RunFolder(sys.argv[1]), 'a', ()) as log: log.write('last words'); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -9
    assert kept(RunFolder(tmp_path))["a.0000.log"].endswith("last words\n")


def test_a_log_does_not_bring_back_a_deleted_run(tmp_path):
    with Log(RunFolder(tmp_path / "gone"), "a", ()) as log:
        log.write("anyone there?")
    assert not (tmp_path / "gone").exists()


def test_the_drivers_messages_and_last_error_are_kept_without_keys(tmp_path, monkeypatch):
    class Screen(list):
        say = list.append

    keys = {"MINE": "named-by-the-config", "SOME_TOKEN": "named-like-a-key", "PEM_KEY": "first-line\nsecond-line"}
    for name, value in keys.items():
        monkeypatch.setenv(name, value)
    model = {"name": "m", "engine": "vllm", "api_key_env": "MINE", "env": {"HUB": "in-the-config"}}
    values = {"run": {"output": "out"}, "model": model}
    screen, folder = Screen(), RunFolder(tmp_path)
    secrets = secrets_of(Config.load(Source(values, tmp_path)), values)
    with pytest.raises(KeyError), CommandLog(screen, folder, secrets) as log:
        log.say("news " + " ".join(keys.values()))
        raise KeyError(model["env"]["HUB"])
    text = kept(folder)["driver.0000.log"]
    assert "news [key] [key] [key]\n" in text and "Traceback" in text and "KeyError: '[key]'" in text
    assert "-line" not in text and len(screen) == 1
