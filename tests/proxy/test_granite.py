"""Real tool calls, by Granite on `local` and on real vLLM."""

import pytest

from tests.conversations import DIALECTS, converse
from tests.fixtures.engines import running

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module", params=["local", "vllm"])
def server(request, granite):
    """One at a time, as each holds about 6 GB."""
    if request.param == "local":
        settings = {"routed_experts": True}
    else:
        settings = {"context_window": 2048, **request.getfixturevalue("vllm_command")}
    with running(name=granite, engine=request.param, **settings) as started:
        yield started


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_granite_holds_a_tool_conversation_in_one_branch(rig, server, dialect, stream):
    farm = await rig(model=server.attached, sampling={"temperature": 0, "max_tokens": 40})
    agent = await farm.agent()
    prompt = "Use the bash tool to run the command `ls`."
    await converse(dialect, agent, [prompt], stream=stream, tool=lambda arguments: "notes.txt", turns=2)
    trace = await agent.seal()

    assert [message.role for message in trace.conversation] == ["user", "assistant", "tool", "assistant"]
    assert trace.conversation[1].tool_calls[0].name == "bash"
    assert (len(trace.leaves), farm.audit().problems) == (1, [])


@pytest.mark.parametrize("server", ["local"], indirect=True)
async def test_granite_runs_a_real_command_under_bash_with_its_experts_recorded(rig, tmp_path, server):
    (tmp_path / "tasks.jsonl").write_text(
        '{"prompt": "Use the bash tool to run the command `uname`.", "answer": "Linux"}'
    )
    farm = await rig(
        model=server.attached | {"routed_experts": True},
        sampling={"temperature": 0, "max_tokens": 48},
        limits={"max_turns": 2},
        tasksets=[{"id": "table", "path": "tasks.jsonl", "reward": "contains"}],
        harnesses=[{"id": "bash"}],
    )
    [(outcome, trace)] = await farm.play()
    assert outcome.status == "scored"
    assert next(message.text for message in trace.conversation if message.role == "tool").startswith("Linux")
    [sample] = farm.run.samples().to_pylist()
    assert sample["routed_experts_shape"] == [len(sample["token_ids"]), 24, 8]
    assert sample["routed_experts_rows"] == len(sample["token_ids"]) - 1
    assert farm.audit().problems == []
