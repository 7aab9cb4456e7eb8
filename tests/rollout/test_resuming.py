"""An attempt is taken up at a recorded turn, under our own loops. tests/harnesses/agents has the real agents."""

import asyncio
import random
import re
import sys
import uuid
from datetime import datetime
from typing import ClassVar

import pytest

import rollout_farm as rf
from rollout_farm.errors import ConfigError, Failure
from rollout_farm.harnesses.model import ask
from rollout_farm.harnesses.oracle import Oracle
from rollout_farm.plugins import installed
from rollout_farm.programs.best_of_n import BestOfN
from rollout_farm.rollout.resuming import paused_at, why_not_replayable
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.trace.branches import branches
from rollout_farm.trace.messages import Tool, ToolCall, Tools
from rollout_farm.trace.prefix import Prefix
from tests.conversations import call, hosted
from tests.fixtures.resuming import SHELL_PROGRAM, as_if_lost, parts_of, take_up, tokens_of

pytestmark = [pytest.mark.heavy, pytest.mark.lowest]


class Tally(rf.Taskset):
    steps: int = 1
    stop_at: int | None = None
    seen_by_stop: ClassVar[list] = []

    def tasks(self):
        yield rf.Task(id="tally", prompt="Count.")

    async def setup(self, state, sandbox):
        state["total"] = 0
        await sandbox.write_file("secret", f"{random.getrandbits(64)}")

    async def conduct(self, attempt):
        for step in range(self.steps):
            await attempt.run_agent(f"Count, in step {step}.")

    @rf.tool
    def add(self, number: int, state) -> int:
        """Add to the total."""
        state["total"] += number
        return state["total"]

    @rf.reward(isolated=False)
    async def total(self, state, sandbox):
        return state["total"] + len((await sandbox.exec("cat log")).stdout.split())


class Plain(Tally):
    add: ClassVar[None] = None


class Stopping(Tally):
    @rf.stop(isolated=False)
    def look(self, trace):
        self.seen_by_stop.append((trace.num_turns, trace.conversation[-1].text))
        return False


def shell(command):
    return call("bash", command=command)


def by_turn(*replies):
    """A script that gives the reply for the prompt's depth. Each reply names its seed. A function gets the prompt."""

    def script(prompt):
        reply = replies[prompt.text.count("Seed ")]
        return f"Seed {prompt.sampling.seed}. {reply(prompt.text) if callable(reply) else reply}"

    return script


WORK = by_turn(
    call("add", number=10), shell("echo a >>log; cat log"), call("add", number=5), shell("echo b >>log"), "Done."
)


@pytest.fixture
def start(rig):
    def start(script, kind=Tally, taskset=None, harness=None, **sections):
        tasksets = [{"id": f"{__name__}:{kind.__name__}", **(taskset or {})}]
        return rig(script, tasksets=tasksets, harnesses=[{"id": "bash", **(harness or {})}], **sections)

    return start


@pytest.fixture
def record(start):
    async def record(*arguments, **sections):
        run = await start(*arguments, **sections)
        ((outcome, trace),) = await run.play()
        assert outcome.error is None
        run.engine.requests.clear()
        return run, outcome, trace

    return record


def replayed(trace):
    return [call.replayed for call in trace.calls]


async def test_from_any_turn_it_ends_as_the_unbroken_play_did_and_asks_only_for_the_rest(record):
    run, outcome, whole = await record(WORK)
    for turns in range(6):
        new, trace = await take_up(run, outcome, as_if_lost(whole, turns))
        assert (new.error, new.reward, new.stop) == (None, 17, "done")
        assert tokens_of(trace) == tokens_of(whole)
        assert replayed(trace) == [1] * turns + [0] * (5 - turns)
        assert len(run.engine.requests) == 5 - turns
        assert new.receipt.loss_tokens == outcome.receipt.loss_tokens
        run.engine.requests.clear()
    assert run.audit().problems == []


async def test_it_can_be_taken_up_twice(record):
    run, outcome, whole = await record(WORK)
    _, second = await take_up(run, outcome, Prefix(whole, 2))
    _, third = await take_up(run, outcome, Prefix(second, 4))
    assert (replayed(third), tokens_of(third)) == ([2, 2, 1, 1, 0], tokens_of(whole))


async def test_the_context_stays_the_recorded_one_and_the_tools_get_the_new_names(record):
    def folder(prompt):
        return re.search(r"/\S*/tmp\.\w{10}", prompt)[0]

    def pid(prompt):
        return re.findall(r">\s*(\d+)\s*<", prompt)[-1]

    run, outcome, whole = await record(
        by_turn(
            shell("mktemp -d -p $PWD; date -Ins"),
            lambda prompt: shell(f"echo a b >{folder(prompt)}/x"),
            shell("sleep 300 >/dev/null 2>&1 & echo $!"),
            lambda prompt: shell(f"kill {pid(prompt)} && cp {folder(prompt)}/x log"),
            shell("ls -d tmp.*"),
            "Done.",
        )
    )
    new, trace = await take_up(run, outcome, as_if_lost(whole, 4))
    assert (new.error, new.reward) == (None, 2)
    new, trace = await take_up(run, outcome, Prefix(whole, 3))
    assert (new.error, new.reward, tokens_of(trace)) == (None, 2, tokens_of(whole))
    assert run.audit().problems == []


@pytest.mark.parametrize("turns", [2, 3])
async def test_a_world_that_differs_is_never_scored_and_costs_no_call(record, turns):
    run, outcome, whole = await record(by_turn(shell("true"), shell("cat secret"), shell("true"), "Done."))
    new, _ = await take_up(run, outcome, Prefix(whole, turns))
    assert (new.status, new.reward, new.component, new.retry) == ("failed", None, "replay", True)
    assert "the world differs from the record after turn 2" in new.error
    assert whole.conversation[5].text in new.error
    assert run.engine.requests == []
    with pytest.raises(Failure, match="after turn 2"):
        async with paused_at(Prefix(whole, turns), *parts_of(run, outcome)[1]):
            pass


async def test_an_agent_that_ends_before_the_record_does_is_not_scored(record, start):
    _, outcome, whole = await record(WORK, taskset={"steps": 2})
    new, _ = await take_up(await start(WORK), outcome, Prefix(whole, 7))
    assert (new.reward, new.component) == (None, "replay")
    assert "after turn 5: the agent ended (done)" in new.error


async def test_another_prompt_is_found_out_at_the_start(record, start):
    _, outcome, whole = await record(WORK)
    new, _ = await take_up(await start(WORK, taskset={"system_prompt": "Be brief."}), outcome, Prefix(whole, 2))
    assert (new.component, "at the start" in new.error) == ("replay", True)


async def test_steps_and_stop_conditions_see_only_the_turns_so_far(record):
    Stopping.seen_by_stop.clear()
    run, outcome, whole = await record(WORK, Stopping, {"steps": 2})
    seen, Stopping.seen_by_stop[:] = list(Stopping.seen_by_stop), []
    new, trace = await take_up(run, outcome, Prefix(whole, 7))
    assert (new.reward, tokens_of(trace), Stopping.seen_by_stop) == (34, tokens_of(whole), seen)


async def test_an_overflow_a_summary_and_a_rewritten_reply_are_replayed(record):
    def script(prompt):
        if "will be cleared" in prompt.text:
            return "Half is done."
        if "Half is done." in prompt.text:
            return by_turn(shell("echo c >>log"), "Done.")(prompt)
        return by_turn(shell("echo WRONG >>log"), shell("echo b >>log; printf %01900d 0"))(prompt)

    rewrites = [{"on": "tool_call", "pattern": "WRONG", "replace": "a a"}]
    run, outcome, whole = await record(script, model={"context_window": 2000}, rewrites=rewrites)
    assert [call.kind for call in whole.calls if call.node is None] == ["main", "compaction"]
    for turns in range(1, 5):
        new, trace = await take_up(run, outcome, as_if_lost(whole, turns))
        assert (new.error, new.reward, tokens_of(trace)) == (None, 4, tokens_of(whole))
        assert [node.cause for node in trace.nodes] == [node.cause for node in whole.nodes]
    assert run.audit().problems == []


@pytest.mark.parametrize("limits", [{"max_turns": 4}, {"max_tokens": 130}])
async def test_its_limits_go_on_from_where_they_were(record, limits):
    run, outcome, whole = await record(WORK, limits=limits)
    new, trace = await take_up(run, outcome, Prefix(whole, 2))
    assert (new.stop, new.reward, tokens_of(trace)) == (*limits, outcome.reward, tokens_of(whole))


@pytest.mark.parametrize(("replays", "seconds", "stop"), [(0, 300, "timeout"), (1, 2, "done")])
async def test_its_clock_goes_on_from_where_it_was_without_the_interruptions(record, start, replays, seconds, stop):
    _, outcome, whole = await record(WORK)
    for earlier in whole.calls[:2]:
        earlier.started, earlier.replayed = earlier.started - 3600, replays
    run = await start(by_turn(*[shell(f"sleep {seconds}")] * 4, "Done."), limits={"timeout": 600})
    new, _ = await take_up(run, outcome, Prefix(whole, 3))
    assert (new.error, new.stop) == (None, stop)


async def test_kept_replies_can_be_left_without_loss(record):
    run, outcome, whole = await record(WORK)
    _, trace = await take_up(run, outcome, Prefix(whole, 3, takes_loss=False))
    assert tokens_of(trace) == tokens_of(whole)
    assert [sorted(branch.trained) for branch in branches(trace)] == [trace.turn_nodes[3:]]
    assert run.audit().problems == []


async def test_another_model_reads_the_kept_replies_as_context(record, start):
    _, outcome, whole = await record(WORK)
    for node in whole.nodes:  # As another tokenizer would have it.
        node.tokens.ids.reverse()
    run = await start(WORK, model={"context_window": 5000})
    new, trace = await take_up(run, outcome, Prefix(whole, 3, model="the-first"))
    assert (new.error, new.reward, trace.num_turns, len(run.engine.requests)) == (None, 17, 5, 2)
    assert [sorted(branch.trained) for branch in branches(trace) if branch.trained] == [trace.turn_nodes[3:]]
    assert all(reply.text.strip() in run.engine.requests[0].text for reply in whole.replies[:3])
    assert run.audit().problems == []


@pytest.mark.parametrize(("turns", "total", "log"), [(0, 0, ""), (2, 10, "a"), (5, 15, "ab"), (10, 30, "abab")])
async def test_it_can_pause_with_its_sandbox_open(record, turns, total, log):
    run, outcome, whole = await record(WORK, taskset={"steps": 2})
    before = asyncio.all_tasks()
    async with paused_at(Prefix(whole, turns), *parts_of(run, outcome)[1]) as attempt:
        assert attempt.state["total"] == total
        assert "".join((await attempt.sandbox.exec("cat log")).stdout.split()) == log
    assert run.engine.requests == []
    assert not [task for task in asyncio.all_tasks() - before if "Attempt" in repr(task)]


async def test_what_cannot_be_replayed_is_named_before_anything_starts(record):
    run, outcome, whole = await record(WORK, taskset={"outside_effects": True})
    new, trace = await take_up(run, outcome, Prefix(whole, 2))
    assert (new.component, trace, new.timing) == ("replay", None, {})
    assert new.error == "replay: the task 'tally' of 'Tally' cannot be replayed: its tools have outside effects"
    with pytest.raises(ConfigError, match=r"there is no turn 6: the trace .* has 5 turns"):
        Prefix(whole, 6)

    task, bash = next(Tally().tasks()), run.config.harnesses[0]
    assert why_not_replayable(task, Tally(), bash, None) is None
    assert "the harness 'oracle'" in why_not_replayable(task, Tally(), Oracle(id="oracle"), None)
    assert "the program BestOfN" in why_not_replayable(task, Tally(), bash, BestOfN.model_construct())
    for name in "openenv", "nemo-gym", "openreward", "verifiers":
        taskset = installed("tasksets")[name].load().model_construct(name=name)
        assert f"of {name!r} cannot be replayed: its environment" in why_not_replayable(task, taskset, bash, None)


class Parallel(rf.Harness):
    """Asks for a title, and runs two subagents at once."""

    order: tuple[str, str] = ("a", "b")

    async def run(self, assignment):
        await ask(assignment, [rf.Message.of("user", f"A title for {random.random()}?")], Tools(), "side")
        await ask(assignment, [rf.Message.of("user", "A title?")], Tools(), "side")

        async def subagent(name):
            messages = [rf.Message.of("user", f"You are {name}.")]
            for _ in range(2):
                reply = await ask(assignment, messages, Tools(), "subagent")
                await assignment.sandbox.exec(f"echo {name} >>log")
                messages += [reply.message, rf.Message.of("user", f"It is {datetime.now()}. Go on, {name}.")]

        await asyncio.gather(*map(subagent, self.order))
        await ask(assignment, assignment.prompt, Tools())


async def test_concurrent_subagents_and_side_calls_get_their_own_replies(record, start):
    def script(prompt):
        return f"I am {re.findall(r'You are (.)', prompt.text) or 'nobody'}."

    harness = {"id": f"{__name__}:Parallel"}
    _, outcome, whole = await record(script, harness=harness)
    run = await start(script, harness=harness | {"order": ["b", "a"]})
    for turns in range(1, 5):
        new, trace = await take_up(run, outcome, as_if_lost(whole, turns))
        assert (new.error, new.reward, trace.num_turns) == (None, 4, 5)
        assert len(run.engine.requests) == 5 - turns + 1  # The random title is asked for anew.
        run.engine.requests.clear()
    assert run.audit().problems == []


class Notified(rf.Harness):
    """Like Codex, it tells of a subagent's end whenever that comes: here, after so many tool results."""

    after: int

    async def run(self, assignment):
        messages, id = list(assignment.prompt), uuid.uuid4()
        for turn in range(1, 6):
            reply = (await ask(assignment, messages, Tools((Tool("bash"),)))).message
            result = f'{{"agent_id":"{id}"}}' if turn == 1 else "Done."
            messages += [reply, rf.Message.of("tool", result, tool_call_id=reply.tool_calls[0].id)]
            if turn == self.after:
                messages.append(rf.Message.of("user", f"<subagent_notification>{id}</subagent_notification>"))
        await ask(assignment, messages, Tools((Tool("bash"),)))


@pytest.mark.parametrize(
    ("recorded", "now", "shown"), [(1, 2, 1), (2, 1, 2), (3, 1, 3), (2, 5, 2), (5, 1, 4), (5, 5, 5)]
)
async def test_codexs_notice_of_a_subagents_end_may_come_at_another_turn(record, start, recorded, now, shown):
    script, harness = by_turn(*[shell("true")] * 6), {"id": f"{__name__}:Notified"}
    _, outcome, whole = await record(script, harness=harness | {"after": recorded})
    run = await start(script, harness=harness | {"after": now})
    new, trace = await take_up(run, outcome, as_if_lost(whole, 4))
    assert (new.error, len(trace.leaves), len(run.engine.requests)) == (None, 1, 2)
    before, _ = run.engine.requests[-1].text.split("<subagent_notification>")
    assert before.count("<tool_response>") == shown
    assert recorded != shown or tokens_of(trace)[:9] == tokens_of(whole)[:9]


async def test_a_conversation_that_begins_otherwise_is_found_out(record, start, monkeypatch):
    harness = {"id": f"{__name__}:Parallel"}
    _, outcome, whole = await record(lambda _: "OK.", harness=harness)
    monkeypatch.setattr("rollout_farm.proxy.replay.PATIENCE_SECONDS", 0.1)
    run = await start(lambda _: "OK.", harness=harness | {"order": ["a", "c"]})
    new, _ = await take_up(run, outcome, Prefix(whole, 5))
    assert (new.reward, new.component) == (None, "replay")


async def test_a_reply_that_never_arrived_is_given_then(record):
    run, outcome, whole = await record(WORK)
    whole.nodes[whole.turn_nodes[1]].excluded = "undelivered"
    new, trace = await take_up(run, outcome, as_if_lost(whole, 2))
    assert (new.reward, len(run.engine.requests), tokens_of(trace)) == (17, 3, tokens_of(whole))
    assert new.receipt.loss_tokens == outcome.receipt.loss_tokens


async def test_a_hosted_api_is_sent_the_recorded_results(rig):
    def script(request):
        turn = sum(message.role == "assistant" for message in request.messages)
        dated = rf.Message("assistant", tool_calls=(ToolCall(f"call_{turn}", "bash", '{"command": "date -Ins"}'),))
        return dated if turn < 3 else rf.Message.of("assistant", "Done.")

    async with ScriptedEndpoint(script) as api:
        run = await rig(model=hosted(api), tasksets=[{"id": f"{__name__}:Tally"}], harnesses=[{"id": "bash"}])
        ((outcome, whole),) = await run.play()
        new, trace = await take_up(run, outcome, Prefix(whole, 2))
    assert (new.error, replayed(trace), len(trace.leaves)) == (None, [1, 1, 0, 0], 1)
    assert api.requests[4].messages == api.requests[2].messages


async def test_any_program_is_taken_up(rig):
    run = await rig(
        by_turn("$ echo a >>log; date -Ins", "$ echo b >>log; pwd", "$ echo c >>log; pwd", "Done."),
        tasksets=[{"id": f"{__name__}:Plain"}],
        harnesses=[{"id": "command", "command": [sys.executable, "-c", SHELL_PROGRAM]}],
    )
    ((outcome, whole),) = await run.play()
    new, trace = await take_up(run, outcome, Prefix(whole, 2))
    assert (new.error, new.reward, replayed(trace), tokens_of(trace)) == (None, 3, [1, 1, 0, 0], tokens_of(whole))
