"""A task's MCP server that is dead is never scored, and an agent gains nothing by killing one."""

import asyncio
import socket
import sys

import pytest

from rollout_farm.harnesses.agents import mcp_checks
from tests.harnesses.agents.chores import chore, soon
from tests.harnesses.agents.test_harbor_extras import SERVER

# It runs what the model says, and asks again for as long as that succeeds.
PROGRAM = """
import json, os, subprocess, urllib.request

body = json.dumps({"model": os.environ["ROLLOUT_FARM_MODEL"], "messages": [{"role": "user", "content": "Go."}]})
headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body.encode(), headers)
while not subprocess.call(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"], shell=True):
    pass
"""
KILL = f"kill $(cat pid); {soon('! curl -s localhost:8123')}"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(mcp_checks, "_SECONDS_TO_LISTEN", 0)


def at(url, transport="streamable-http"):
    return [{"name": "vault", "transport": transport, "url": url}]


def command(python=sys.executable):
    return [{"id": "command", "command": [python, "-c", PROGRAM]}]


@pytest.fixture
def unheard():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.heavy
async def test_under_every_agent_a_dead_server_is_no_reward_and_costs_no_model_call(agent, rig, unheard):
    for servers in ([{"name": "vault", "transport": "stdio", "command": "false"}], at(f"http://{unheard}/mcp")):
        run = await rig(script=lambda _: "Done.", tasksets=chore(servers=servers), harnesses=[{"id": agent.id}])
        ((outcome, _),) = await run.play()
        assert (outcome.reward, outcome.component, outcome.retry, run.engine.requests) == (None, "harness", True, [])
        assert "MCP server 'vault'" in outcome.error


@pytest.mark.heavy
@pytest.mark.parametrize(("status", "reward"), [(200, 1), (400, 1), (401, None), (502, None)])
@pytest.mark.parametrize(("transport", "method"), [("sse", b"GET"), ("streamable-http", b"POST")])
async def test_a_server_lives_if_it_serves_its_url(rig, transport, method, status, reward):
    async def answer(reader, writer):
        heard.append((await reader.read(1 << 16)).split()[:2])
        writer.write(b"HTTP/1.1 %d Because\r\n\r\n" % status)
        writer.close()

    heard = []
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        servers = at(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp?a=$(b)", transport)
        run = await rig(script=lambda _: "false", tasksets=chore(servers=servers), harnesses=command())
        ((outcome, _),) = await run.play()
    assert (outcome.reward, heard[0]) == (reward, [method, b"/mcp?a=$(b)"])


@pytest.mark.heavy
@pytest.mark.parametrize("then", ["false", "true"], ids=["and ends", "and goes on to its limit"])
async def test_an_agent_that_kills_a_server_in_its_sandbox_gets_the_floor(rig, base_image, then):
    replies = ["false", f"{KILL}; {then}"]
    prepare = f"cat >s.py <<'END'\n{SERVER}\nEND\npython3 s.py >/dev/null 2>&1 & echo $! >pid\n"
    run = await rig(
        script=lambda _: replies.pop(0) if replies else "true",
        tasksets=chore(servers=at("http://localhost:8123/mcp"), prepare=prepare + soon("curl -s localhost:8123")),
        harnesses=command("python3"),
        runtime={"id": "docker", "image": base_image},
        run={"group_size": 2},
        limits={"max_turns": 2},
    )
    assert sorted((outcome.reward, outcome.floored) for outcome, _ in await run.play()) == [(0, True), (1, False)]


@pytest.mark.heavy
async def test_a_server_outside_the_sandbox_that_dies_while_the_agent_runs_is_no_reward(rig, base_image):
    async def answer(reader, writer):
        await reader.read(1 << 16)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        writer.close()

    def script(prompt):
        server.close()
        return "false"

    server = await asyncio.start_server(answer, "127.0.0.2", 0)
    address = f"127.0.0.2:{server.sockets[0].getsockname()[1]}"
    run = await rig(
        script=script,
        tasksets=chore(servers=at(f"http://{address}/mcp"), spec={"network": {"agent": {"mode": "open"}}}),
        harnesses=command("python3"),
        runtime={"id": "docker", "image": base_image, "reachable": [address]},
    )
    ((outcome, _),) = await run.play()
    assert (outcome.reward, outcome.blame.on, outcome.retry) == (None, "farm", True)
    assert "dead after the agent ran" in outcome.error
