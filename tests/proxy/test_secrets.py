"""A secret's value is in no stored byte, no token and no request to a provider."""

import json

import pytest
from tokenizers import Tokenizer

from rollout_farm.proxy.control import Open
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.trace.messages import Message, ToolCall
from rollout_farm.trace.outcome import Identity
from rollout_farm.trace.secrets import Secrets
from tests.conversations import DIALECTS, call, client_for, converse, hosted, in_turn
from tests.fixtures.rig import Agent

VALUE = 'hunter2-"sécret"/x'


async def agent_of(farm, **secrets):
    identity = Identity("a", "a", 1, "a", "task", "", "taskset", "test")
    opened = await farm.client.open(Open(identity, 7, secrets={"TOKEN": VALUE, **secrets}))
    return Agent(f"{farm.host.address.agents}/r/a", opened.key, opened.model, identity, farm)


def all_of(trace, model_folder):
    decode = Tokenizer.from_file(str(model_folder / "tokenizer.json")).decode
    return repr(trace) + "".join(decode(node.tokens.ids) for node in trace.nodes if node.tokens)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_tool_that_prints_a_secret_leaves_one_exact_branch_without_it(rig, model_folder, dialect):
    farm = await rig(in_turn(call("bash", command="env"), call("bash", command="env"), "Done."))
    agent = await agent_of(farm, ROLE="assistant")
    await converse(dialect, agent, ["Go."], tool=lambda _: f"TOKEN={VALUE}\n{json.dumps({'token': VALUE})}")
    trace = await agent.seal()
    assert trace.conversation[2].text == 'TOKEN=[masked TOKEN]\n{"token": "[masked TOKEN]"}'
    assert "hunter2" not in all_of(trace, model_folder) + farm.engine.requests[-1].text
    assert (len(trace.leaves), farm.audit().problems) == (1, [])


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_reply_that_holds_a_secret_is_delivered_but_not_stored(rig, model_folder, dialect):
    farm, ran = await rig(in_turn(call("bash", command=f"login {VALUE}"), "Done.")), []
    agent = await agent_of(farm)
    await converse(dialect, agent, ["Go."], tool=lambda arguments: ran.append(json.loads(arguments)) or "ok")
    trace = await agent.seal()
    assert ran == [{"command": f"login {VALUE}"}]
    assert "hunter2" not in all_of(trace, model_folder)
    assert (trace.last_reply, farm.run.samples().num_rows, farm.audit().problems) == ("Done.", 1, [])


async def test_a_reply_that_is_continued_by_its_id_is_masked_too(rig, model_folder):
    agent = await agent_of(await rig(in_turn(f"It is {VALUE}.", "Done.")))
    async with client_for("responses", agent) as client:
        first = await client.responses.create(model=agent.model, input="Go.")
        await client.responses.create(model=agent.model, input="Again.", previous_response_id=first.id)
    assert "hunter2" not in all_of(await agent.seal(), model_folder)


async def test_a_provider_is_not_sent_a_secret_in_a_relayed_stream(rig):
    calling = Message("assistant", tool_calls=(ToolCall("c", "bash", json.dumps({"command": VALUE})),))
    async with ScriptedEndpoint(lambda request: calling) as api:
        agent = await agent_of(await rig(model=hosted(api)))
        await converse("chat", agent, ["Go."], stream=True, tool=lambda _: VALUE, turns=2)
    assert api.requests[1].stream and b"hunter2" not in api.requests[1].body
    assert "hunter2" not in repr(await agent.seal())


def test_a_short_value_is_masked_only_after_its_name_and_a_key_line_by_line():
    lines = ["A" * 64, "B" * 64]
    secrets = Secrets({"DEBUG": "1", "PIN": "4711", "WORD": "hunter2", "EMPTY": "", "PEM": "\n".join(lines)})
    assert secrets.mask("1 + 4711, hunter2") == "1 + 4711, [masked WORD]"
    assert secrets.mask('PIN=4711 {"PIN": "4711"} EMPTY=') == 'PIN=[masked PIN] {"PIN": "[masked PIN]"} EMPTY='
    assert secrets.mask("\r\n".join(lines)) == "[masked PEM]\r\n[masked PEM]"
