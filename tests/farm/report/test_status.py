"""The real `launch` and the real W&B package, with the rig in place of Ray."""

import json
import socket
import subprocess
import sys
import threading

import pytest

from benchmarks.local_cluster import until
from rollout_farm.cli.status import status
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, RunError
from rollout_farm.farm.launch import launch
from rollout_farm.farm.report.wandb import WeightsAndBiases
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.status import read_status
from tests.fixtures.wandb_files import sessions

pytestmark = pytest.mark.heavy


@pytest.fixture
def go(forge, tmp_path):
    forge.script = lambda prompt: "4"

    async def run(limit=2, **metrics):
        values = {"model": forge.model, "tasksets": [{"id": "arithmetic", "limit": limit}], "metrics": metrics}
        return await launch(Source(values | {"run": {"output": "out", "group_size": 2}}, tmp_path), "eval", forge)

    return run


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb

    yield wandb
    wandb.teardown()


async def test_status_of_a_finished_run_gives_its_summary(go, tmp_path, capsys):
    summary = await go()
    status(str(tmp_path / "out"))
    said = capsys.readouterr().out
    assert said.startswith("finished: `eval`") and "arithmetic  chat     4        4" in said
    status(str(tmp_path / "out"), json=True)
    found = json.loads(capsys.readouterr().out)
    assert (found["state"], found["progress"]["finished"]) == ("finished", 4)
    assert found["summary"]["mean_reward"] == summary["mean_reward"]


async def test_status_of_a_failed_run_says_why(go, tmp_path, monkeypatch, capsys):
    async def fail(*_):
        raise RunError("no engine \x1b[2J")

    monkeypatch.setattr("rollout_farm.farm.launch._drive", fail)
    with pytest.raises(RunError):
        await go()
    status(str(tmp_path / "out"))
    headline = capsys.readouterr().out.splitlines()[0]
    assert headline.startswith("failed: ") and headline.endswith("no engine \\x1b[2J")


async def test_a_resumed_run_may_change_its_metrics_and_keeps_its_wandb_run(go, offline, tmp_path):
    await go(1)
    await go(2, wandb_project="sums")
    await go(3, wandb_project="sums")
    (first, early, _), (second, late, code) = sessions(tmp_path)
    assert first.run_id == second.run_id == json.loads((tmp_path / "out/run.json").read_text())["run_id"]
    assert (early[-1]["run/scored"], late[-1]["run/scored"], code) == (4, 6, 0)


def test_wandb_gets_each_step_and_each_whole_evaluation_once(offline, tmp_path):
    from rollout_farm.farm.report.status import StatusUpdate

    def summary(steps, *evaluations):
        held_out = [{"version": v, "taskset": "test", "planned": n, "mean_reward": v + n} for v, n in evaluations]
        return {"steps": [{"step": n} for n in range(steps)], "held_out": held_out, "results": []}

    manifest = {"run_id": "abc", "command": "serve", "config": {}}
    log = WeightsAndBiases("sums", "out", manifest, summary(1, (0, 4)), {"test": 4}, print)
    for state, now in (("running", summary(2, (0, 4), (1, 3))), ("failed", summary(3, (0, 4), (1, 4)))):
        log(StatusUpdate({"state": state, "progress": {}, "failed_attempts": {}}, now))
    [(_, rows, code)] = sessions(tmp_path)
    assert [row["step/step"] for row in rows if "step/step" in row] == [1, 2]
    evaluations = [row for row in rows if "held_out/test/mean_reward" in row]
    assert ([(row["held_out/version"], row["held_out/test/mean_reward"]) for row in evaluations], code) == ([(1, 5)], 1)


async def test_a_wandb_that_will_not_start_is_one_warning(go, offline, forge, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "sideways")
    assert (await go(wandb_project="sums"))["state"] == "finished"
    assert sum("cannot update W&B" in line for line in forge.said) == 1


async def test_a_wandb_that_hangs_holds_up_neither_the_run_nor_its_status(go, offline, forge, monkeypatch, tmp_path):
    released = threading.Event()
    monkeypatch.setattr(WeightsAndBiases, "_start", lambda self: released.wait(300) and None)
    monkeypatch.setattr("rollout_farm.farm.report.status._CLOSING_SECONDS", 0.1)
    assert (await go(wandb_project="sums"))["scored"] == 4
    released.set()
    assert any("W&B did not take" in line for line in forge.said)
    # The short parting holds for the status too, which a busy machine may write later.
    until(lambda: (read_status(RunFolder(tmp_path / "out")) or {}).get("state") == "finished", "the last status")


async def test_a_missing_wandb_names_the_install_command_before_the_run(go, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match=r"pip install 'rollout-farm\[wandb\]'"):
        await go(wandb_project="sums")
    assert not (tmp_path / "out").exists()


def test_a_metrics_port_that_is_taken_is_refused_before_ray_starts():
    program = "import sys; from rollout_farm.farm.ray.connect import connected; connected(int(sys.argv[1])).__enter__()"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = subprocess.run([sys.executable, "-c", program, str(port)], env={}, capture_output=True, text=True)
    assert f"ConfigError: metrics.port: cannot listen on 127.0.0.1:{port}: Address already in use" in done.stderr
