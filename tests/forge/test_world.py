import json
import re

import pytest

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.tasksets.world.backend import write_world

KEY = "sk-" + "proj-Zx81Qw7Lm3Vb9Tn2Ks5D"
ACCOUNT = {"type": "object", "properties": {"account": {"type": "string"}}}
TOOLS = [{"name": name, "description": f"The {name} call.", "parameters": ACCOUNT} for name in ("balance", "deposit")]
BANK = """
STATE = {"accounts": {"ann": 5, "bob": 7}}

def call(state, tool, arguments):
    print("chatter")
    if tool == "deposit":
        state["accounts"][arguments["account"]] += arguments["amount"]
    return {"balance": state["accounts"][arguments["account"]]}
"""
FORGETFUL = BANK.replace("+= arguments", "+ arguments")
AMOUNTS = range(9100, 9700, 100)


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def teller(prompt):
    """Looks, pays in what it was asked to, and says the last balance."""
    balances, asked = re.findall(r'"balance": (\d+)', prompt.text), re.search(r"Pay (\d+) to (\w+)", prompt.text)
    if not balances:
        return tool_call("balance", account=asked[2] if asked else "ann")
    return tool_call("deposit", account=asked[2], amount=int(asked[1])) if asked and len(balances) < 2 else balances[-1]


def writer(*drafts):
    waiting = list(drafts)
    return lambda prompt: f"Here it is.\n```python\n{waiting.pop(0)}\n```"


@pytest.fixture
def runtime(bubblewrap_runtime):
    return {"id": "bubblewrap", **bubblewrap_runtime.model_dump(mode="json", exclude_unset=True)}


@pytest.fixture
async def traffic(capture):
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    async with capture(teller) as chat:
        for n, amount in enumerate([*AMOUNTS, AMOUNTS[0]]):
            messages, held = [{"role": "user", "content": f"Pay {amount} to ann, with {KEY}"}], 5
            while calls := (reply := await chat(f"session-{n}", messages, tools=tools)).get("tool_calls"):
                held += json.loads(calls[0]["function"]["arguments"]).get("amount", 0)
                messages += [
                    reply,
                    {"role": "tool", "tool_call_id": calls[0]["id"], "content": f'{{"balance": {held}}}'},
                ]


@pytest.mark.heavy
async def test_a_draft_is_refined_until_it_reproduces_calls_that_the_model_never_saw(forge, traffic, rig, runtime):
    script = writer("raise OSError('no start')\ndef call(): pass", FORGETFUL, BANK)
    stopped = await forge("world", {"path": "traffic"}, script, runtime=runtime, budget={"calls": 2})
    assert (stopped["budget_spent"], stopped["kept"], (forge.output / "world").exists()) == (True, 0, False)
    report = await forge("world", {"path": "traffic"}, runtime=runtime)

    assert [each["held_out"] for each in report["details"]["rounds"]] == [0, 0.5, 1]
    assert report["details"]["held_out"] == {"calls": 4, "reproduced": 4, "new_calls": 2, "new_reproduced": 2}
    assert (report["kept"], report["dropped"]) == (6, {"duplicate": 1})
    first, second, third = (prompt.text for prompt in forge.engine.requests)
    assert sum(str(amount) in first + second + third for amount in AMOUNTS) == 4
    assert "no start" in second and 'The module gave: {"balance": 5}' in third and "reproduces 50%" in third
    assert not [path for path in forge.output.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]

    harnesses = [{"id": "chat"}, {"id": "oracle"}, {"id": "noop"}]
    run = await rig(teller, tasksets=[report["tasksets"][0] | {"limit": 2}], harnesses=harnesses, runtime=runtime)
    rewards = sorted((outcome.identity.harness, outcome.reward) for outcome, _ in await run.play())
    assert rewards == [("chat", 1)] * 2 + [("noop", 0)] * 2 + [("oracle", 1)] * 2


@pytest.mark.heavy
async def test_a_draft_that_falls_short_is_not_kept_and_never_ran_on_the_node(forge, traffic, runtime, tmp_path):
    marks = f"import os\nos.makedirs({str(tmp_path / 'mark')!r})\n" + FORGETFUL
    with pytest.raises(ConfigError, match=r"needs a \[runtime\]"):
        await forge("world", {"path": "traffic"})
    with pytest.raises(ConfigError, match="has 0, and its tools are: balance, deposit"):
        await forge("world", {"path": "traffic", "tools": ["shop_*"]}, runtime=runtime)
    with pytest.raises(RunError, match="the best reproduces 50%"):
        script = writer(marks.replace("')\n", "', exist_ok=True)\n", 1))
        await forge("world", {"path": "traffic", "rounds": 1}, script, runtime=runtime)
    assert not (tmp_path / "mark").exists() and not (forge.output / "world").exists()


@pytest.fixture
def bank(tmp_path):
    def section(*rows, code=BANK):
        write_world(tmp_path, code, TOOLS)
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return [{"id": "world", "world": ".", "path": "rows.jsonl"}]

    return section


@pytest.mark.heavy
async def test_a_task_plants_an_answer_and_checks_the_whole_end_state(rig, bank, runtime):
    planted = {"accounts": {"ann": 4217}}
    tasksets = bank(
        {"id": "planted", "prompt": "What has Ann?", "state": planted, "answer": "4217"},
        {"id": "unplanted", "prompt": "What has Ann?", "answer": "4217"},
        {"id": "paid", "prompt": "Pay 3 to ann", "state": planted, "end_state": {"accounts": {"ann": 4220}}},
        {"id": "any sum", "prompt": "Pay 3 to ann", "end_state": {"accounts": {"ann": "<any>"}}},
        {"id": "more than asked", "prompt": "Pay 3 to bob", "end_state": {"accounts": {"ann": 5}}},
        {"id": "raises", "prompt": "Pay 3 to cyd", "end_state": {}},
    )
    run = await rig(teller, tasksets=tasksets, runtime=runtime, limits={"max_turns": 3})
    played = {outcome.identity.task_id: (outcome, trace) for outcome, trace in await run.play()}
    assert {id for id, (outcome, _) in played.items() if outcome.reward == 0} == {"unplanted", "more than asked"}
    assert {outcome.status for outcome, _ in played.values()} == {"scored"}
    outcome, trace = played["raises"]
    assert outcome.metrics["world_errors"] >= 2 and trace.conversation[2].text == "Error: KeyError: 'cyd'"


AGENT = """
import json, os, subprocess, urllib.request as web

def post(url, headers, body):
    kinds = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    return web.urlopen(web.Request(url, json.dumps(body).encode(), kinds | headers)).read().decode()

[server] = json.load(open(os.environ["ROLLOUT_FARM_MCP_FILE"]))["mcpServers"].values()
call = {"name": "deposit", "arguments": {"account": "ann", "amount": 1}}
request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
seen = post(server["url"], server.get("headers", {}), request)
search = "grep -rlsE '7345[1]|chatte[r]' /tmp /root /home /run /var/tmp /proc/[0-9]*/cmdline /proc/[0-9]*/environ"
seen += "files: " + subprocess.run(search, shell=True, capture_output=True, text=True).stdout + "."
chat = {"model": os.environ["ROLLOUT_FARM_MODEL"], "messages": [{"role": "user", "content": seen}]}
key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", key, chat)
"""


@pytest.mark.heavy
async def test_a_program_reaches_the_world_over_mcp_and_finds_nothing_of_it_in_its_sandbox(rig, bank, runtime):
    row = {"prompt": "Go", "state": {"accounts": {"bob": 73451}}, "end_state": {"accounts": {"ann": 6}}}
    harness = {"id": "command", "command": ["python3", "-c", AGENT], "mcp": True}
    [(outcome, trace)] = await (
        await rig(lambda _: "Ok", tasksets=bank(row), harnesses=[harness], runtime=runtime)
    ).play()
    assert outcome.reward == 1, outcome
    assert trace.conversation[0].text.endswith("files: .")


@pytest.mark.heavy
async def test_a_world_that_dies_is_a_failure_and_no_reward(rig, bank, runtime):
    tasksets = bank(
        {"prompt": "Go", "end_state": {}}, code=BANK.replace('print("chatter")', "raise SystemExit('gone')")
    )
    [(outcome, _)] = await (await rig(teller, tasksets=tasksets, runtime=runtime)).play()
    assert (outcome.reward, outcome.component) == (None, "environment") and "gone" in outcome.error


@pytest.mark.heavy
async def test_a_call_that_ends_a_world_that_works_for_others_gets_the_floor(rig, bank, runtime):
    code = BANK.replace('print("chatter")', "arguments['account'] == 'ann' or __import__('os')._exit(127)")
    calls = [tool_call("balance", account=account) for account in ("ann", "eve")]
    tasksets = bank({"prompt": "Go", "end_state": {}}, code=code)

    def script(prompt):
        return "Done." if "<tool_response>" in prompt.text else calls.pop()

    run = await rig(script, tasksets=tasksets, runtime=runtime, run={"group_size": 2})
    assert sorted((outcome.reward, outcome.floored) for outcome, _ in await run.play()) == [(0, True), (1, False)]


@pytest.mark.parametrize(
    ("row", "why"),
    [
        ({}, "has nothing to check"),
        ({"end_state": [1]}, "cannot be read.*end_state"),
        ({"end_state": "{}"}, "subprocess"),
    ],
)
async def test_bad_rows_and_a_runtime_without_walls_are_refused_before_the_run(bank, tmp_path, row, why):
    from rollout_farm.config.config import Config
    from rollout_farm.config.source import Source
    from rollout_farm.farm.preflight import survey

    values = {"tasksets": bank({"prompt": "Go"} | row), "harnesses": [{"id": "noop"}], "run": {"output": "run"}}
    values["runtime"] = {"id": "subprocess"}
    with pytest.raises(ConfigError, match=why):
        await survey(Config.load(Source(values, tmp_path)), tmp_path, "eval")
