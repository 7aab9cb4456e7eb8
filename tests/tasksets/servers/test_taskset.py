"""What holds for all three protocols."""

import asyncio
import itertools
import json
import socket
from contextlib import closing, contextmanager, nullcontext
from types import SimpleNamespace

import pytest
from aiohttp import test_utils, web

from rollout_farm.tasksets.servers.connection import Busy, Connection, Lost
from rollout_farm.tasksets.source import load_taskset
from tests.cli.project import Project
from tests.conversations import call, in_turn
from tests.fixtures.agents import installed
from tests.runtimes.sandboxing import cancel_at, descriptors
from tests.tasksets.servers.playing import failure, play_one, refusal

APPS = {"openenv": "guessing", "openreward": "both", "nemo-gym": "counter"}


@pytest.fixture
def section(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"responses_create_params": {"input": "Hi"}}))
    keys = {"openenv": {"seeds": 1}, "openreward": {}, "nemo-gym": {"path": "rows.jsonl"}}
    return lambda id, url, **more: {"id": id, "url": url, **keys[id], **more}


@pytest.mark.parametrize("id", APPS)
def test_a_server_that_is_down_is_said_before_the_run(id, section, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        assert f"{url} did not answer" in refusal(section(id, url), tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize(("id", "other"), list(itertools.permutations(APPS, 2)))
def test_a_server_of_another_kind_is_said_before_the_run(id, other, peers, section, tmp_path):
    url = peers[other][APPS[other]]
    assert f"{url} is not a" in refusal(section(id, url), tmp_path)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"url": "localhost:8000"}, "is not a URL such as"),
        ({"url": "http://me:hunter2@127.0.0.1"}, "takes no password"),
        ({"api_key_env": "hunter2"}, "api_key_env names is not set"),
        ({"split": "test"}, "either `split`"),
        ({"reset": {"seed": 1}}, "reset.seed"),
    ],
)
def test_bad_keys_are_named_and_no_secret_is_repeated(keys, said, section, tmp_path):
    message = refusal(section("openenv", "http://127.0.0.1") | keys, tmp_path)
    assert said in message and "hunter2" not in message


def connection(url="http://127.0.0.1", **options):
    return Connection(url, headers={}, secrets=(), **{"request_timeout": 60, "capacity_timeout": 60} | options)


async def test_a_newcomer_does_not_take_the_place_of_one_who_waits():
    places, order, refused = [], [], asyncio.Event()

    async def call(name):
        if not places:
            refused.set()
            raise Busy("full")
        order.append((name, places.pop()))

    early = asyncio.create_task(connection().open_in_turn(lambda: call("early")))
    await refused.wait()
    await asyncio.sleep(0.01)
    places += ["second", "first"]
    await asyncio.gather(connection().open_in_turn(lambda: call("late")), early)
    assert order == [("early", "first"), ("late", "second")]


async def test_a_server_that_is_away_is_waited_for_as_long_as_the_limit_says():
    @contextmanager
    def waiting():
        waits.set()
        yield

    async def answer(request):
        return web.json_response("here")

    waits = asyncio.Event()
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        async with connection(url, outage_timeout=0.1) as server:
            with pytest.raises(Lost, match="outage_timeout"):
                await server.ask("/step", str, {})
        async with connection(url, outage_timeout=60, waiting=waiting) as server:
            asking = asyncio.create_task(server.ask("/step", str, {}))
            await waits.wait()
            async with test_utils.RawTestServer(answer, socket_factory=lambda *_: unheard):
                assert await asking == "here"


async def test_a_server_that_says_429_gets_fewer_calls_at_once():
    async def call():
        nonlocal running, refusals
        running += 1
        refused = running > 4
        await asyncio.sleep(0.01)
        running -= 1
        if refused:
            refusals += 1
            raise Busy("429", "0", too_many=True)

    running = refusals = 0
    await asyncio.gather(*(connection().retry_while_busy(call) for _ in range(64)))
    assert 60 <= refusals < 200  # Were all to ask again at once, there would be 480.


async def test_a_session_that_is_being_made_at_a_cancellation_is_seen_through():
    begun, made = asyncio.Event(), []

    async def call():
        begun.set()
        await asyncio.sleep(0.05)
        made.append("session")

    opening = asyncio.create_task(connection().open_in_turn(call))
    await begun.wait()
    opening.cancel()
    await asyncio.wait([opening])
    assert opening.cancelled() and made == ["session"]


@pytest.mark.parametrize(
    ("id", "header", "value"), [("openenv", "authorization", "Bearer"), ("openreward", "x-api-key", "")]
)
async def test_the_key_is_sent_and_its_refusal_is_said(id, header, value, section, tmp_path, monkeypatch):
    async def refuse(request):
        heard.append(request.headers[header])
        return web.Response(status=401)

    heard = []
    monkeypatch.setenv("SERVER_KEY", "hunter2")
    async with test_utils.RawTestServer(refuse) as server:
        values = section(id, str(server.make_url("")), api_key_env="SERVER_KEY")
        assert "with 401; see api_key_env" in await asyncio.to_thread(refusal, values, tmp_path)
    assert set(heard) == {f"{value} hunter2".strip()}


@pytest.mark.heavy
@pytest.mark.parametrize("failure_class", [None, "reference_missing"])
async def test_a_zero_that_nemo_gym_would_set_aside_is_no_reward(failure_class, section, rig):
    async def answer(request):
        fields = {"reward": 0.0, "mask_sample": False, "_ng_failure_class": failure_class}
        response = web.json_response(fields, status=405 if request.method == "GET" else 200)
        response.set_cookie("session", "1")
        return response

    async with test_utils.RawTestServer(answer) as server:
        run = await rig(in_turn("Hello."), tasksets=[section("nemo-gym", str(server.make_url("")))])
        await asyncio.to_thread(list, run.config.tasksets[0].tasks())  # It blocks, and the server is on this loop.
        outcome, _ = await play_one(run)
    assert failure_class in failure(outcome) if failure_class else outcome.reward == 0


@pytest.mark.heavy
@pytest.mark.parametrize("id", APPS)
async def test_a_session_that_is_cancelled_at_any_wait_leaves_nothing_open(id, peers, section, tmp_path):
    async def attend():
        async with taskset.attend(SimpleNamespace(task=task, state={}, logs={}, outage_timeout=0, waiting=nullcontext)):
            pass

    row = {"responses_create_params": {"input": "Hi"}, "initial_count": 0}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    keys = {"env": "basicenvironment"} if id == "openreward" else {}
    taskset = load_taskset(section(id, peers[id][APPS[id]], **keys), tmp_path, "")
    task, tasks, before, wait = next(taskset.tasks()), asyncio.all_tasks(), descriptors(), 0
    while await cancel_at(wait, attend()):
        wait += 1
    assert wait > 2
    async with asyncio.timeout(60):
        while asyncio.all_tasks() - tasks or descriptors() - before:  # noqa: ASYNC110
            await asyncio.sleep(0.05)


@pytest.mark.heavy
async def test_under_a_real_agent_the_end_of_an_episode_stops_it_and_an_error_fails_it(peers, section, rig):
    async def play(number):
        tasksets = [section("openenv", peers["openenv"]["guessing"])]
        script = in_turn(call("mcp__task__step", number=number), "Done.")
        return await play_one(await rig(script, tasksets=tasksets, harnesses=[{"id": installed("codex").id}]))

    (won, trace), (broken, _) = await asyncio.gather(play(0), play(-1))
    assert (won.reward, trace.stop, trace.num_turns) == (1, "condition", 1)
    assert "the dice are lost" in failure(broken)


SCRIPT = """
from tests.conversations import call

def answer(prompt):
    miss = prompt.sampling.seed % 2
    if "<tool_response>" in prompt.text:
        return "Done."
    if "Guess 0" in prompt.text:
        return call("step", number=miss)
    return call("answer", answer=str(4 + miss)) if "2+2" in prompt.text else call("increment_counter", count=1 + miss)
"""


@pytest.mark.heavy
def test_serve_makes_samples_from_all_three(peers, section, tmp_path, model_folder, request):
    counter = {"type": "function", "name": "increment_counter", "parameters": {"type": "object"}, "strict": False}
    row = {"responses_create_params": {"input": "Add 1.", "tools": [counter]}, "initial_count": 0, "expected_count": 1}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    with closing(Project(tmp_path, model_folder)) as project:
        (tmp_path / "script.py").write_text(SCRIPT)
        project.config["tasksets"] = [section(id, peers[id][app]) for id, app in APPS.items()]
        project.config["tasksets"][1]["env"] = "basicenvironment"
        project.config["run"]["group_size"] = 8
        project.run("serve", "serve.steps=1", PYTHONPATH=str(request.config.rootpath))
        traces = project.opened().traces().to_pylist()
        rewards = {id: {trace["reward"] for trace in traces if trace["taskset"] == id} for id in APPS}
        assert rewards == {"openenv": {1, -0.25}, "openreward": {1, 0}, "nemo-gym": {1, 0}}
        assert len(project.opened().samples()) == 24
        project.run("audit")
