import asyncio
import os
import signal
import subprocess
import sys
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from rollout_farm.engines import gpus
from rollout_farm.engines.base import Stage
from rollout_farm.engines.health import Health
from rollout_farm.engines.inspection import inspect_server
from rollout_farm.engines.replica import Replica
from rollout_farm.engines.settings import Model
from rollout_farm.errors import ConfigError, RunError
from rollout_farm.farm.models import child_replica
from rollout_farm.farm.report.logs import replica_log
from rollout_farm.store.folder import RunFolder
from tests.engines.calls import client_of, sample, until

SCRIPT = """
import subprocess
from pathlib import Path
from rollout_farm.testing.engine import Say

stubborn = ["sh", "-c", "trap '' TERM; exec sleep 600"]
workers = [subprocess.Popen(stubborn, env={}), subprocess.Popen(stubborn, start_new_session=True)]
Path(__file__).with_name("workers").write_text(" ".join(str(worker.pid) for worker in workers))

def reply(prompt):
    return Say([100] * 4)
"""

OWNER = """
import asyncio, sys
from rollout_farm.engines.replica import Replica
from rollout_farm.engines.settings import Model

async def main():
    async with Replica(Model.model_validate_json(sys.argv[1])) as replica:
        await replica.ready()
        print(replica.pid, flush=True)
        await asyncio.sleep(600)

asyncio.run(main())
"""


@pytest.fixture
def scripted(model_folder, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return Model(
        name=str(model_folder),
        engine="vllm",
        executable=(sys.executable, "-m", "rollout_farm.testing.engine"),
        args=("--script", f"{tmp_path}/script.py:reply"),
    )


def program(source, **settings):
    return Model(name="m", engine="vllm", executable=(sys.executable, "-c", source), **settings)


def workers(folder):
    return [int(pid) for pid in (folder / "workers").read_text().split()]


def alive(pids):
    found = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return found


@pytest.mark.heavy
async def test_a_replica_serves_under_its_key_and_leaves_nothing_behind(scripted, engine_http, tmp_path):
    async with Replica(scripted, api_key="secret-key") as replica:
        await replica.ready()
        assert (
            len((await sample(client_of(replica.url, scripted, engine_http, "secret-key"), array("i", [1]))).ids) == 5
        )
        with pytest.raises(ConfigError, match="refused the key"):
            await inspect_server(replica.url, scripted, None, engine_http)
        process = psutil.Process(replica.pid)
        assert "secret-key" not in " ".join(process.cmdline())
        assert process.environ()["VLLM_NO_USAGE_STATS"] == "1"
        assert len(alive(workers(tmp_path))) == 2
    assert not alive([replica.pid, *workers(tmp_path)])


@pytest.mark.heavy
@pytest.mark.parametrize("children_too", [False, True], ids=["alone", "as Ray ends an actor"])
async def test_the_whole_tree_dies_with_an_owner_that_is_killed(scripted, tmp_path, children_too):
    command = [sys.executable, "-c", OWNER, scripted.model_dump_json()]
    with await asyncio.to_thread(subprocess.Popen, command, stdout=subprocess.PIPE, start_new_session=True) as owner:
        try:
            tree = [int(owner.stdout.readline()), *workers(tmp_path)]
            assert alive(tree) == tree
            for child in psutil.Process(owner.pid).children() if children_too else ():
                child.kill()
        finally:
            os.killpg(owner.pid, signal.SIGKILL)
    await until(lambda: not alive(tree), 30)


@pytest.mark.heavy
async def test_a_death_is_seen_though_a_worker_holds_the_log_open(scripted):
    async with Replica(scripted) as replica:
        await replica.ready()
        os.kill(replica.pid, signal.SIGKILL)
        assert "killed by signal 9" in await replica.watch()


@pytest.mark.heavy
async def test_a_hang_is_seen_but_idling_and_pausing_are_not_hangs(scripted, engine_http):
    async with Replica(scripted.model_copy(update={"hang_timeout": 2.0})) as replica:
        await replica.ready()
        watch = asyncio.create_task(replica.watch())
        for path in "/pause?mode=keep", "/resume":
            await engine_http.post(replica.url + path)
            assert not (await asyncio.wait([watch], timeout=2.6))[0]
        os.kill(replica.pid, signal.SIGSTOP)
        assert "hung" in await watch


async def test_a_failed_start_shows_the_root_cause_and_no_key():
    source = "print('ValueError: no room for the cache, secret-key'); print('noise\\n' * 90); exit('see above')"
    async with Replica(program(source), api_key="secret-key") as replica:
        with pytest.raises(RunError, match=r"(?s)status 1.*no room for the cache, \[key\].*see above"):
            await replica.ready()


@pytest.mark.heavy
async def test_a_replica_that_closes_its_port_and_lingers_is_dead_and_its_first_error_is_shown():
    source = (
        "import http.server, sys, time\n"
        "class Healthy(http.server.BaseHTTPRequestHandler):\n"
        "    def do_GET(self): self.send_response(200); self.end_headers()\n"
        "server = http.server.HTTPServer(('127.0.0.1', int(sys.argv[sys.argv.index('--port') + 1])), Healthy)\n"
        "server.handle_request(); server.server_close()\n"
        "print('RuntimeError: the root cause', *['EngineDeadError: see above'] * 1000, sep='\\n', flush=True)\n"
        "time.sleep(600)"
    )
    async with Replica(program(source, hang_timeout=10)) as replica:
        await replica.ready()
        reason = await replica.watch()
    assert "stopped listening" in reason
    assert "RuntimeError: the root cause" in reason


async def test_a_replica_is_ended_though_its_owner_is_cancelled_while_every_thread_is_busy():
    async def own():
        async with replica:
            busy.append(loop.run_in_executor(None, free.wait))

    loop, free, busy = asyncio.get_running_loop(), threading.Event(), []
    replica = Replica(program("import time; time.sleep(600)"))
    loop.set_default_executor(ThreadPoolExecutor(1))
    owner = asyncio.create_task(own())
    await until(lambda: busy)
    owner.cancel()
    await asyncio.wait([owner])
    free.set()
    await until(lambda: replica._process.stdin.closed, 30)
    assert not alive([replica.pid])


async def test_a_start_is_bounded():
    async with Replica(program("import time; time.sleep(600)", start_timeout=0.2)) as replica:
        with pytest.raises(RunError, match=r"model\.start_timeout"):
            await replica.ready()


@pytest.mark.heavy
async def test_a_replica_waits_for_its_gpus_and_names_one_that_stays_taken(tmp_path, monkeypatch):
    smi = tmp_path / "nvidia-smi"
    smi.write_text(f"#!/bin/sh\n/bin/cat {tmp_path}/now\n/bin/cp {tmp_path}/next {tmp_path}/now\n")
    smi.chmod(0o755)
    model = program("pass", env={"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "3"})
    for name in "now", "next":
        (tmp_path / name).write_text("3, 25000, 140000\n")
    monkeypatch.setattr(gpus, "GPU_WAIT_SECONDS", 0)
    with pytest.raises(RunError, match="GPU 3 has 25000 of 140000 MiB free"):
        await Replica(model).__aenter__()
    monkeypatch.undo()
    (tmp_path / "next").write_text("3, 139500, 140000\n")
    async with Replica(model) as replica:
        assert replica.pid


def test_only_later_pipeline_stages_are_headless():
    model = program("pass", tensor_parallel=8, pipeline_parallel=2)
    first, second = (" ".join(model.plugin.command("127.0.0.1", 1, Stage(rank, "head", 5))) for rank in (0, 1))
    assert first.endswith("mp --nnodes 2 --node-rank 0 --master-addr head --master-port 5")
    assert second.endswith("mp --nnodes 2 --node-rank 1 --master-addr head --master-port 5 --headless")
    assert "--tensor-parallel-size 8 --pipeline-parallel-size 2" in first


def test_a_missing_program_or_extra_is_named(monkeypatch):
    with pytest.raises(ConfigError, match="no 'no-such-vllm' to run"):
        Model(name="m", engine="vllm", executable="no-such-vllm").plugin.check_installed()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ConfigError, match=r"needs torch: uv pip install 'rollout-farm\[local\]'"):
        Model(name="m").plugin.check_installed()


@pytest.mark.parametrize("flag", ["--logprobs-mode=raw_logprobs", "--api_key", "-tp"])
def test_args_cannot_undo_what_the_farm_sets(flag, tmp_path):
    with pytest.raises(ConfigError, match="the farm sets"):
        Model.parse({"name": "m", "engine": "vllm", "args": [flag, "2"]}, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"pipeline_parallel": 2},
        {"args": ["-dcp", "2"]},
        {"args": ["--prefill_context_parallel_size=2"]},
        {"args": ["--no-enable-prefix-caching"]},
    ],
)
def test_what_vllm_refuses_beside_routed_experts_is_refused_with_the_config(settings, tmp_path):
    Model.parse({"name": "m", "engine": "vllm", **settings}, tmp_path)
    with pytest.raises(ConfigError, match="no routed experts with"):
        Model.parse({"name": "m", "engine": "vllm", "routed_experts": True, **settings}, tmp_path)


@pytest.mark.parametrize("args", [("-dp", "4"), ("-dp=4",), ("--data_parallel_size", "4")])
def test_a_data_parallel_replica_has_gpus_for_all_its_engines_and_takes_adapters(args):
    engine = program("pass", tensor_parallel=2, lora=True, args=args).plugin
    assert engine.default_gpus(True) == 8
    assert "--api-server-count 1" in " ".join(engine.command("127.0.0.1", 1, None))


async def test_a_slow_start_says_what_the_replica_prints_and_its_log_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("rollout_farm.engines.replica._PROGRESS_SECONDS", 0.01)
    model, said = program("import time; print('Downloading 3%'); time.sleep(600)"), []
    launch = child_replica(
        model, said.append, 0, None, log=lambda _: replica_log(RunFolder(tmp_path), "policy", "", ())
    )
    starting = asyncio.create_task(launch.__aenter__())
    await until(lambda: "replica 0 of m is still starting, and its log says: Downloading 3%" in said)
    starting.cancel()
    await asyncio.wait([starting])
    assert len(said) == len(set(said)) and "Downloading 3%" in next(tmp_path.glob("logs/*replica*")).read_text()


def looks_until_hung(look):
    health = Health(hang_timeout=100, reload_timeout=1000)
    for count in range(500):
        health.observe(*look(count))
        if health.hung:
            return count
    return None


def test_what_counts_as_a_hang():
    stuck = "vllm:generation_tokens_total 5"
    assert looks_until_hung(lambda n: (10, stuck, False, False)) == 10
    assert looks_until_hung(lambda n: (10, None if n % 2 else stuck, None, False)) == 10
    assert looks_until_hung(lambda n: (10, f"vllm:generation_tokens_total {n}", False, False)) is None, "busy"
    assert looks_until_hung(lambda n: (10, stuck, False, n % 5 == 0)) is None, "idle"
    assert looks_until_hung(lambda n: (10, stuck, True, False)) is None, "paused"
    assert looks_until_hung(lambda n: (10, stuck, n == 0 or None, False)) == 100, "loading weights for ever"
    assert looks_until_hung(lambda n: (9999 if n == 1 else 10, stuck, False, n % 3 == 0)) is None, "we stalled"
