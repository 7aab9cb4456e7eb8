"""A trainer with nothing but an HTTP client, against the real driver."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import asynccontextmanager

import aiohttp
import pyarrow as pa
import pytest

from rollout_farm import open_run
from rollout_farm.errors import ConfigError
from rollout_farm.trainers.server import KEY_VARIABLE, feeding


@asynccontextmanager
async def client(run, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "sesame")
    async with (
        feeding(str(run), "127.0.0.1", 0) as url,
        aiohttp.ClientSession(url, headers={"Authorization": "Bearer sesame"}) as http,
    ):

        async def call(path, body=None, status=200, **options):
            async with http.request("GET" if body is None else "POST", path, json=body, **options) as response:
                data = await response.read()
            assert response.status == status, data
            return json.loads(data) if response.content_type == "application/json" else data

        yield call


@pytest.mark.heavy
async def test_a_trainer_closes_the_whole_loop_over_http(served, monkeypatch):
    served.config["serve"] |= {"max_staleness": 0, "steps": 2}
    new = {"id": "mine", "prompt": [{"role": "user", "content": "What is 0 + 0?"}], "answer": "0", "bonus": 1}
    asked = {"step": 0, "tasks": ["add-3", new, "add-7"], "group_size": 2}
    async with client(served.output, monkeypatch) as call:
        assert "a run to appear" in (await call("/steps/0?wait=0", status=408))["error"]
        async with served.running() as farm:
            await asyncio.gather(call("/request", asked), call("/request", asked))
            assert "no task 'add-99'" in (await call("/request", {"step": 1, "tasks": ["add-99"]}, 400))["error"]
            await call("/request", {"step": 1, "tasks": ["add-1"]})

            rows = {row["sample_id"]: row for row in map(json.loads, (await call("/steps/0")).splitlines())}
            groups = await call("/steps/0/groups")
            assert [(group["position"], group["task_id"]) for group in groups] == [
                (0, "add-3"),
                (1, "mine"),
                (2, "add-7"),
            ]
            assert [rows[id]["rewards"] for (id,) in groups[1]["rollouts"]] == [{"correct": 2}] * 2
            assert groups[2]["rollouts"] == [[], []]
            stored = open_run(served.output).samples(0)
            assert [row["token_ids"] for row in rows.values()] == stored["token_ids"].to_pylist()
            shard = pa.ipc.open_stream(await call("/steps/0?rank=1&format=arrow")).read_all()
            assert shard.equals(open_run(served.output).samples(0, 1), check_metadata=True)

            assert "step 1" in (await call("/steps/1?wait=0", status=408))["error"]
            assert "safetensors" in (await call("/publish", {"version": 1, "path": str(served.folder)}, 400))["error"]
            await call("/publish", {"version": 1, "path": str(served.weights)})
            assert await call("/steps/1?columns=policy_start") == b'{"policy_start":1}\n' * 4
            await call("/release?rank=0", {"before": 1})
            await call("/steps/2", status=410)
            await farm
        assert await call("/run") == {"state": "finished", "version": 1, "ranks": 2, "steps": [0, 1]}


@pytest.mark.heavy
async def test_a_trainer_adds_a_taskset_and_rolls_back_over_http(served, monkeypatch):
    weights, more = str(served.weights), {"id": "tasks.py:Sums", "run": {"group_size": 2}}
    async with client(served.output, monkeypatch) as call, served.running():
        await call("/request", {"step": 0, "tasks": ["add-1"]})
        await call("/steps/0")
        await call("/publish", {"version": 1, "path": weights})
        assert await call("/change", {"settings": {"tasksets.more": more}}) == {"result": 1}
        assert "refused" in (await call("/change", {"settings": {"shards.ranks": 0}}, 400))["error"]
        assert "cannot publish" in (await call("/publish", {"version": 1, "transfer": "abc"}, 400))["error"]
        await call("/pause", {})
        await call("/request", {"step": 1, "tasks": ["add-2"], "taskset": "more"})
        await call("/resume", {})
        (before,) = await call("/steps/1/groups")
        await call("/roll_back", {"step": 1, "path": weights})
        await call("/request", {"step": 1, "tasks": ["add-2", "add-3"], "taskset": "more"})
        after = await call("/steps/1/groups")
    assert [(group["task_id"], [len(each) for each in group["rollouts"]]) for group in after] == [
        ("add-2", [1, 1]),
        ("add-3", [1, 1]),
    ]
    assert after[0]["group_id"] != before["group_id"]


async def test_bad_calls_are_refused_with_their_cause_and_write_nothing(tmp_path, monkeypatch):
    async with client(tmp_path, monkeypatch) as call:
        for key in ("", "Bearer wrong", "sesame"):
            await call("/request", {"step": 0, "tasks": ["a"]}, 401, headers={"Authorization": key})
            await call("/steps/0", status=401, headers={"Authorization": key})
        for path, body, cause in [
            ("/request", {"step": 0}, "missing a required argument: 'tasks'"),
            ("/request", {"step": 0, "tasks": ["a"], "size": 2}, "unexpected keyword argument 'size'"),
            ("/request", {"step": "0", "tasks": ["a"]}, "a step is a whole number"),
            ("/request", [], "should be a JSON object"),
            ("/publish", {"version": 1, "path": "weights"}, "path should be absolute"),
            ("/steps/0?rank=-1", None, "rank is a whole number"),
            ("/steps/0?rnak=1", None, "unknown parameter 'rnak'"),
            ("/steps/0?format=csv", None, "'json' or 'arrow'"),
        ]:
            assert cause in (await call(path, body, 400))["error"]
        await call("/steps", status=404)
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv(KEY_VARIABLE)
    with pytest.raises(ConfigError, match=f"set {KEY_VARIABLE}"):
        await feeding(str(tmp_path), "127.0.0.1", 0).__aenter__()


@pytest.mark.heavy
def test_the_command_listens_on_loopback_and_wants_its_key(tmp_path):
    command = [sys.executable, "-m", "rollout_farm", "feed", str(tmp_path), "--port", "0"]
    options = {"env": os.environ | {KEY_VARIABLE: "sesame"}, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            url = process.stdout.readline().split()[0]
            assert url.startswith("http://127.0.0.1:")
            with pytest.raises(urllib.error.HTTPError, match="401"):
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/run")
        finally:
            process.send_signal(signal.SIGTERM)
