"""The pinned agents' requests, replayed without the agents, in the forms that our own settings keep them from using."""

import json
from pathlib import Path

from rollout_farm.harnesses.agents.claude_code import ClaudeCode
from rollout_farm.harnesses.agents.codex import Codex
from tests.fixtures.agents import in_turn, tool_call
from tests.harnesses.agents.chores import chore


def first_request(harness, model):
    file = Path(__file__).with_name("wire") / f"{harness.packages.name}-{harness.version}.json"
    return json.loads(file.read_text())["body"] | {"model": model}


async def post(run, agent, route, body):
    async with run.http.post(
        agent.url + route, json=body, headers={"authorization": f"Bearer {agent.key}"}
    ) as response:
        assert response.status == 200, await response.text()
        return await response.text()


async def test_a_changing_billing_line_and_later_system_messages_make_one_branch(rig):
    script = in_turn(*(tool_call("Bash", command=f"echo {n}") for n in range(5)))
    run = await rig(script=script, tasksets=chore(), harnesses=[{"id": "command", "command": "true"}])
    agent = await run.agent()
    body = first_request(ClaudeCode(), agent.model)
    for n in range(5):
        body["system"][0]["text"] = f"x-anthropic-billing-header: cc_version=2.1.358.{n:03}; cc_entrypoint=sdk-cli;"
        # The newest message is a marked block, and a plain string once it is older.
        *earlier, last = body["messages"]
        marked = last | {"content": [{"type": "text", "text": last["content"], "cache_control": {"type": "ephemeral"}}]}
        reply = json.loads(await post(run, agent, "/v1/messages?beta=true", body | {"messages": [*earlier, marked]}))
        result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": str(n)}
        body["messages"] += [
            {"role": "assistant", "content": reply["content"]},
            {"role": "user", "content": [result]},
            {"role": "system", "content": f"Note {n}."},
        ]
    trace = await agent.seal()
    assert (trace.num_turns, len(trace.leaves), run.audit().problems) == (5, 1, [])
    roles = [message.role for message in trace.conversation]
    assert roles == ["system", "user", "system", *["assistant", "tool", "system"] * 4, "assistant"]
    assert "billing" not in run.engine.requests[-1].text


async def test_codex_items_without_ids_and_its_kinds_of_tool_make_one_branch(rig):
    patch = '*** Begin Patch\n*** Add File: a\n+"a"\n*** End Patch'
    script = in_turn(
        "<think>Patch.</think>" + tool_call("apply_patch", input=patch), tool_call("goals__get_goal"), "Done."
    )
    run = await rig(script=script, tasksets=chore(), harnesses=[{"id": "command", "command": "true"}])
    agent = await run.agent()
    body = first_request(Codex(), agent.model)
    for _ in range(3):
        lines = (await post(run, agent, "/v1/responses", body)).splitlines()
        events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
        for item in (event["item"] for event in events if event["type"] == "response.output_item.done"):
            body["input"].append({key: value for key, value in item.items() if key not in ("id", "status")})
            if "call_id" in item:
                body["input"].append({"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "Fine."})
    patching, asking = (item for item in body["input"] if "name" in item)
    assert (patching["type"], patching["input"]) == ("custom_tool_call", patch)
    assert (asking["type"], asking["namespace"], asking["name"]) == ("function_call", "goals", "get_goal")
    trace = await agent.seal()
    assert (trace.num_turns, len(trace.leaves), trace.last_reply, run.audit().problems) == (3, 1, "Done.", [])
