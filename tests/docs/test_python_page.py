"""docs/python.md says what the code says, and its examples work."""

import asyncio
import runpy

import pytest

import rollout_farm as rf
from rollout_farm.testing import ScriptedEngine
from tests.docs.page import blocks, save
from tests.docs.python_page import PAGE, PART, definition, filled, members


@pytest.fixture
def examples(tmp_path, monkeypatch):
    save(PAGE.read_text(), tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_page_is_up_to_date():
    assert PAGE.read_text() == filled(PAGE.read_text()), "python -m tests.docs.python_page"


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("Task", {"content", "digest"}),
        ("SandboxSpec", {"needs"}),
        ("Sandbox", {"set_network", "evidence", "with_agent"}),
        ("Result", set()),
        ("Score", set()),
    ],
)
def test_a_new_member_is_put_on_the_page_or_left_out_on_purpose(name, left_out):
    (part,) = (part for part in PART.finditer(PAGE.read_text()) if part[3] == name)
    assert members(definition(part[2], name)).keys() - set(part[4].split()) == left_out


def test_the_example_of_a_sandbox_is_valid():
    (code,) = (code for _, code in blocks(PAGE.read_text()) if code.startswith("spec = "))
    exec(code, made := {"rf": rf})
    assert made["task"].sandbox.memory_mb == 2048


def test_the_pages_own_test_passes(examples):
    runpy.run_path("test_guessing.py")["test_the_hints_lead_to_the_number"]()


async def test_a_conversation_with_the_environment_is_one_branch_and_ends_after_the_last_guess(examples, model_folder):
    async with ScriptedEngine(model_folder, lambda _: "50") as engine:
        model = {"name": str(model_folder), "engine": "vllm", "base_url": engine.url}
        config = {"model": model, "tasksets": [{"id": "guessing.py:Guessing", "guesses": 3}]}
        result = await asyncio.to_thread(rf.try_rollout, config)
    assert [message.role for message in result.trace.conversation] == ["system", *["user", "assistant"] * 3]
    assert len(result.trace.leaves) == 1 and result.reward == 0


def test_an_installed_agent_is_refused_for_a_conversation(examples):
    config = {"tasksets": [{"id": "guessing.py:Guessing"}], "harnesses": [{"id": "codex"}]}
    with pytest.raises(rf.ConfigError, match="the environment holds a conversation with it"):
        rf.try_rollout(config, script=lambda _: rf.Message.of("assistant", "50"))
