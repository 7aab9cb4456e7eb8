"""Agent frameworks with their default settings, through the proxy, against a template that opens `<think>` itself."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from tests.conversations import causes
from tests.needs import TOOLS, need
from tests.tokens.real_templates import stand_in

pytestmark = pytest.mark.heavy

PROGRAMS = Path(__file__).with_name("programs")
COUNT = {"fruit": "plum", "number": 4711}
SENTENCE = "There are 4711 plums."
EXPECTED = {"tools": (SENTENCE, 2), "schema": (COUNT, 1), "both": (COUNT, 2)}
"""For each job, what the client returns, and in how many calls."""
# LiteLLM would download a price list.
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def xml_call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return stand_in("qwen3_5_think", tmp_path_factory.mktemp("thinker")).folder


def command(client):
    if client == "vercel_ai":
        need((TOOLS / "clients-npm/installed").exists(), "the Vercel AI SDK (run .ci/install-clients)")
        return [TOOLS / "node/bin/node", "--input-type=module", "-e", (PROGRAMS / "with_vercel_ai.mjs").read_text()]
    need((TOOLS / "clients/installed").exists(), f"{client} (run .ci/install-clients)")
    return [TOOLS / "clients/bin/python", PROGRAMS / f"with_{client}.py"]


@pytest.mark.parametrize("client", ["langchain", "openai_agents", "pydantic_ai", "litellm", "vercel_ai"])
async def test_it_completes_a_tool_loop_and_a_structured_answer_in_one_branch(client, rig, thinker):
    def script(prompt):
        text = prompt.text
        if '"name": "stock"' in text and "plum: 4711" not in text:
            said = xml_call("stock", fruit="plum")
        elif answer := next((name for name in ("Count", "final_result") if f'"name": "{name}"' in text), None):
            said = xml_call(answer, **COUNT)
        else:
            said = SENTENCE if len(run.engine.requests) <= EXPECTED["tools"][1] else json.dumps(COUNT)
        return f"Let me see.\n</think>\n\n{said}"

    program = command(client)
    run = await rig(script=script, model={"name": str(thinker)}, tasksets=[{"id": "arithmetic"}])
    agents = {job: await run.agent() for job in EXPECTED}
    jobs = {job: {"model": "policy", "base_url": f"{a.url}/v1", "api_key": a.key} for job, a in agents.items()}
    process = await asyncio.create_subprocess_exec(
        *program,
        json.dumps(jobs),
        cwd=TOOLS / "clients-npm",
        env={"PATH": os.defpath, **OFFLINE},
        stdout=asyncio.subprocess.PIPE,
        stderr=sys.stderr,
    )
    printed, _ = await process.communicate()
    assert process.returncode == 0
    results = json.loads(printed.splitlines()[-1])

    for job, (result, calls) in EXPECTED.items():
        trace = await agents[job].seal()
        assert (results[job], len(trace.calls), len(trace.leaves), causes(trace)) == (result, calls, 1, [])
        replies = [trace.nodes[call.node] for call in trace.calls]
        assert all(trace.messages[node.message].reasoning == "Let me see." and not node.excluded for node in replies)
    assert run.audit().problems == []
