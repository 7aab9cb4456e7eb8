"""`rollout-farm doctor` on one machine. tests/cluster/test_flagship.py has it on a cluster."""

import asyncio
import json
import os
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from benchmarks.known_run import KnownRun
from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.doctor import disks, node
from rollout_farm.doctor.examination import check_creates_once
from rollout_farm.doctor.findings import Findings
from rollout_farm.store.folder import RunFolder
from rollout_farm.testing import ScriptedEngine
from tests.doctor.reports import Report

TASKS = """
import rollout_farm as rf

class Sums(rf.Taskset):
    def tasks(self):
        return [rf.Task(id=str(n), prompt=f"Square {n}.", answer=str(n * n)) for n in (1, 2, 3)]

    @rf.reward(isolated=False)
    def right(self, task, trace):
        return trace.last_reply == task.answer

class Flawed(Sums):
    async def solve(self, attempt):
        return "wrong" if attempt.task.id == "1" else attempt.task.answer

class Unlisted(Sums):
    def tasks(self):
        raise OSError("the rows are gone")

class Ungradable(Sums):
    @rf.reward(isolated=False)
    def right(self, task, trace):
        if "seed" in trace.last_reply:
            raise rf.Failure("grader", "the grading service is gone", retry=False)
        return 1
"""


@pytest.fixture
def make(tmp_path, model_folder):
    def make(*tasksets, **sections):
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        tasksets = [{"id": f"tasks.py:{name}"} for name in tasksets]
        run = KnownRun(tmp_path, model_folder, env, 1, tasksets=tasksets, **{"model": {"gpus": 0}} | sections)
        (run.folder / "tasks.py").write_text(TASKS)
        return run

    return make


def doctor(run, *overrides):
    run.start(*overrides, command="doctor")
    try:
        return Report(run.driver.wait(400), run.log)
    finally:
        run.kill()


@pytest.mark.heavy
async def test_a_healthy_config_passes_and_neither_its_run_nor_its_server_is_changed(make, model_folder, tmp_path):
    async with ScriptedEngine(model_folder, lambda prompt: "It is 4, I think.") as engine:
        model = {"name": str(model_folder), "engine": "vllm", "base_url": engine.url}
        run = make("Flawed", model=model, serve={"steps": 5}, sampling={"temperature": 0.7})
        (tmp_path / "output").mkdir()
        (tmp_path / "output/notes.txt").write_text("mine")
        report = await asyncio.to_thread(doctor, run)
    assert report.status == 0 and {"oracle", "rollout", "logprobs"} <= report.checks("ok"), report.log
    assert "the solution of '1' of Flawed" in report.entries("oracle", "warning")[0]
    assert "base_url" in report.entries("weights", "skipped")[0] and engine.reloads == []
    assert [path.name for path in tmp_path.glob("output*")] == ["output"]
    assert [path.name for path in (tmp_path / "output").iterdir()] == ["notes.txt"]


@pytest.mark.heavy
def test_problems_of_the_config_the_tasks_and_a_rollout_are_all_reported(make):
    run = make("Unlisted", "Ungradable", "Sums", serve={"drop_equal_rewards": "rihgt"}, limits={"outage_timeout": 0})
    report = doctor(run)
    assert report.status == 1 and report.checks("problem") == {"config", "tasks", "rollout"}, report.log
    assert "rihgt" in report.of("config") and "the rows are gone" in report.of("tasks")
    assert "the grading service is gone" in report.of("rollout") and "logprobs" in report.checks("ok")


@pytest.mark.heavy
def test_a_replica_that_cannot_start_is_reported_with_its_log(make):
    report = doctor(make("Sums", model={"gpus": 0, "args": ["--script", "missing.py:script"]}))
    assert report.status == 1 and report.checks("problem") == {"replicas"}, report.log
    assert "missing.py" in report.of("replicas") and "stopped before it" in report.of("logprobs")


@pytest.mark.heavy
def test_a_config_that_does_not_load_is_a_problem_and_all_else_is_skipped(make):
    report = doctor(make("Sums"), "run.grop_size=2")
    assert report.status == 1 and report.checks("problem") == {"config"} and not report.checks("ok")


@pytest.mark.parametrize(
    ("program", "idle", "kind", "words"),
    [
        ("yes 'NVIDIA H200, 580.95, 143000, 143771' | head -2", True, "ok", "2 of NVIDIA H200, with driver 580.95"),
        ("yes 'NVIDIA GB10, 580.95, [N/A], [N/A]' | head -2", True, "ok", "2 of NVIDIA GB10"),
        ("yes 'NVIDIA H200, 580.95, 9000, 143771' | head -2", True, "problem", "a program outside Ray"),
        ("yes 'NVIDIA H200, 580.95, 9000, 143771' | head -2", False, "ok", "2 of NVIDIA H200"),
        ("echo 'Driver/library version mismatch'; exit 18", True, "problem", "version mismatch"),
    ],
)
def test_what_a_stand_in_for_nvidia_smi_says_is_judged(tmp_path, monkeypatch, program, idle, kind, words):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{program}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    node.check_gpus(0.9, node.Duties(gpus=2, gpus_are_idle=idle), findings := Findings())
    assert [(each.kind, words in each.text) for each in findings.all] == [(kind, True)]


@contextmanager
def served(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_bucket_that_ignores_if_none_match_is_a_problem(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.send_response(200)
            self.send_header("ETag", '"any"')
            self.end_headers()

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with served(Handler) as url:
        for name, value in {"ENDPOINT_URL": url, "ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        check_creates_once(RunFolder("s3://runs/scratch"), findings := Findings())
    assert ["If-None-Match" in each.fix for each in findings.problems("storage")] == [True]


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the hub, whose every model has 220 GB in two files. That of `org/gated` cannot be fetched."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            files = [{"rfilename": f"model-{n}.safetensors", "size": 110 * 10**9} for n in range(2)]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"id": "org/model", "siblings": files}).encode())

        def do_HEAD(self):
            self.send_response(401 if "gated" in self.path else 200)
            self.end_headers()

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with served(Handler) as url:
        yield url


@pytest.mark.parametrize(
    ("name", "free_gb", "check", "kind"),
    [("org/model", 450, "disks", "ok"), ("org/model", 430, "disks", "problem"), ("org/gated", 450, "model", "problem")],
)
def test_a_model_to_download_and_its_weights_add_up(tmp_path, monkeypatch, hub, name, free_gb, check, kind):
    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_gb * 10**9))
    model = {"name": name, "engine": "vllm", "env": {"HF_ENDPOINT": hub, "HF_HUB_CACHE": str(tmp_path / "hub")}}
    config, findings = Config.load(Source({"model": model, "run": {"output": "out"}}, tmp_path)), Findings()
    disks.check_room(disks.needs_of_models(config, ["policy"], True, findings), findings)
    assert [(each.check, each.kind) for each in findings.all] == [(check, kind)]
