"""`fork`, `shell` and trees, through the commands, on the in-process executor or in a process of their own."""

import asyncio
import json
import os
import pty
import select
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import tomli_w

from rollout_farm import open_run
from rollout_farm.cli import app
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, RunError
from rollout_farm.farm.forks.fork import prepare_fork
from rollout_farm.farm.forks.recorded import source_of, with_overrides
from rollout_farm.farm.forks.search import Search, TurnValue
from rollout_farm.farm.launch import launch
from rollout_farm.store.audit import audit
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.testing.engine import ScriptedEngine
from rollout_farm.trace.messages import Message
from tests.fixtures.forks import FATAL, TASKS, TURNS, agent

pytestmark = pytest.mark.heavy


@pytest.fixture
def farm(forge, tmp_path, monkeypatch):
    """Runs the task into `old`. The engine is `farm.engine`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tasks.py").write_text(TASKS)
    forge.script = agent

    async def run(mode="eval", group_size=4, taskset=None, **sections):
        run.values = {
            "model": forge.model,
            "runtime": {"id": "subprocess"},
            "tasksets": [{"id": "tasks.py:Tidy"} | (taskset or {})],
            "harnesses": [{"id": "bash"}],
            "run": {"output": "old", "group_size": group_size},
        } | sections
        await launch(Source(run.values, tmp_path), mode, forge)
        return open_run("old")

    run.engine = forge.engine
    return run


async def command(*arguments):
    return await asyncio.to_thread(app, list(map(str, arguments)), standalone_mode=False)


def with_reward(run, reward):
    return next(each for each in run.outcomes() if each.reward == reward)


def report(folder="new"):
    return json.loads(Path(folder, "fork.json").read_text())


async def test_endings_keep_the_first_turns_and_are_not_sampled_again(farm):
    old = await farm()
    lost, asked = with_reward(old, 0), len(farm.engine.requests)
    arguments = ("fork", "old", lost.identity.trace_id[:12], "--turn", FATAL, "--count", 3, "--output", "new")
    await command(*arguments)
    assert report()["turns"] == [{"turn": FATAL, "scored": 3, "failed": 0, "passed": 0, "value": 0}]
    assert len(farm.engine.requests) - asked == 3 * (TURNS - FATAL)
    new, recorded = open_run("new"), old.trace(lost)
    for outcome, trace in new.rollouts():
        assert (outcome.identity.parent, outcome.identity.parent_turn) == (lost.identity.trace_id, FATAL)
        kept = slice(recorded.turn_nodes[FATAL])
        assert [node.tokens.ids for node in trace.nodes[kept]] == [node.tokens.ids for node in recorded.nodes[kept]]
        assert [trace.nodes[node].excluded for node in trace.turn_nodes] == ["replayed"] * FATAL + [None] * 2
    assert audit(new).ok and new.summary["planned"] == 3

    await command(*arguments, "--turn", 5)
    assert [each["turn"] for each in report()["turns"]] == [4, 5] and open_run("new").summary["planned"] == 6
    assert len(farm.engine.requests) - asked == 3 * 2 + 3 * 1
    advice = "Undo the change, or give the fork a new --output$"
    with pytest.raises(ConfigError, match=f"it is a fork of {lost.identity.trace_id}. {advice}"):
        await command("fork", "old", with_reward(old, 1).identity.trace_id, *arguments[3:])
    with pytest.raises(ConfigError, match=f"--count was 3 and is now 5. {advice}"):
        await command(*arguments, "--count", 5)
    Path("tasks.py").write_text(TASKS.replace("test -f", "test -e"))
    with pytest.raises(ConfigError, match=f"tasks.py.* {advice}"):
        await command(*arguments)


async def test_the_search_finds_the_fatal_turn(farm, capsys):
    lost = with_reward(await farm(), 0)
    # The endings' seeds follow from the trace's random id, so they must not decide.
    farm.engine.script = lambda prompt: agent(prompt, lambda: False)
    arguments = ("fork", "old", lost.identity.trace_id, "--search", "--count", 2, "--output", "new")
    await command(*arguments)
    assert report()["lost_at"] == FATAL
    assert [(each["turn"], each["value"]) for each in report()["turns"]] == [(3, 1), (4, 0)]
    assert "it was lost at turn 4: 2 of 2 endings pass before it" in capsys.readouterr().out
    asked = len(farm.engine.requests)
    await command(*arguments)
    assert report()["lost_at"] == FATAL and len(farm.engine.requests) == asked


@pytest.mark.parametrize("turns", [1, 2, 3, 7, 30])
def test_a_search_by_halves_finds_any_turn_or_none(turns):
    for fatal in range(turns + 1):
        values = {}
        while (turn := (search := Search.after(values, turns)).next_turn) is not None:
            values[turn] = TurnValue(turn, 4, 0, passed=int(turn < fatal), value=0)
        assert search.lost_at == (fatal or None) and len(values) <= turns.bit_length() + 1
    assert Search.after({turns // 2: TurnValue(turns // 2, 0, 4, 0, None)}, turns) == Search()


async def test_another_model_goes_on_from_the_recorded_turns(farm):
    lost, seen = with_reward(await farm(), 0), []
    async with ScriptedEndpoint(lambda asked: seen.append(asked) or Message.of("assistant", "Enough.")) as other:
        model = ("model.name=other", "model.engine=endpoint", f"model.base_url={other.url}")
        await command("fork", "old", lost.identity.trace_id, "--turn", 3, "--count", 2, "--output", "new", *model)
    assert report()["turns"][0]["value"] == 1
    assert [message.text for message in seen[-1].messages if message.role == "assistant"] == [
        f"Turn {turn}." for turn in (1, 2, 3)
    ]


async def test_an_interrupted_ending_of_another_model_goes_on_from_its_own_turns(farm, forge, model_folder, tmp_path):
    old = await farm()
    lost, held, asked = with_reward(old, 0), asyncio.Event(), len(farm.engine.requests)

    async def script(prompt):
        if prompt.text.count("Turn ") == 4 and not held.is_set():
            held.set()
            await over.wait()
        return agent(prompt, lambda: False)

    def fork():
        source = with_overrides(source_of(old, [lost], tmp_path), changes)
        made = prepare_fork(old, [lost], source, [2], 1, "new")
        return launch(made.source, "eval", forge, plan=made.plan)

    async with ScriptedEngine(model_folder, script, name="other") as other:
        changes = ["model.name=other", f"model.tokenizer={model_folder}", f"model.base_url={other.url}"]
        over, first = asyncio.Event(), asyncio.create_task(fork())
        await asyncio.wait([first, asyncio.create_task(held.wait())], return_when=asyncio.FIRST_COMPLETED)
        assert first.cancel(), first.result()
        await asyncio.wait([first])
        over.set()
        summary = await fork()
    assert (summary["resumed"], summary["spent"]["calls"], len(other.requests)) == (1, 4, 5)
    ((ending, trace),) = (new := open_run("new")).rollouts()
    assert [trace.nodes[node].excluded for node in trace.turn_nodes] == ["replayed"] * 2 + [None] * 4
    assert ending.reward == 1 and audit(new).ok and len(farm.engine.requests) == asked


async def test_bad_input_is_named_before_anything_starts(farm, tmp_path):
    old = await farm()
    lost, won, asked = with_reward(old, 0).identity.trace_id, with_reward(old, 1), len(farm.engine.requests)
    for arguments, complaint in [
        ((lost, "--turn", 7), "there is no turn 7: .* has 6 turns"),
        ((lost, "--turn", -1), "there is no turn -1"),
        ((lost,), "give either --turn K"),
        (("zzz", "--turn", 1), "no trace whose id starts with 'zzz'"),
        ((won.identity.trace_id, "--search"), "its reward of 1 is a pass"),
        ((lost, "--turn", 1, "tasksets.prompt=Other"), "the task 'tidy-0' of 'Tidy' has changed"),
        ((lost, "--turn", 1, "tasksets.outside_effects=true"), "cannot be replayed"),
        ((lost, "--turn", 1, 'harnesses=[{id="oracle", name="bash"}]'), "the harness 'bash' cannot be replayed"),
        ((lost, "--turn", 1, 'harnesses=[{id="chat"}]'), "under the harness 'bash', which the config lacks"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            await command("fork", "old", "--output", "new", *arguments)
    with pytest.raises(ConfigError, match="there is no turn 9"):
        await command("shell", "old", lost, "--turn", 9)
    assert not (tmp_path / "new").exists() and len(farm.engine.requests) == asked


async def test_a_world_that_differs_gives_no_ending(farm):
    [only] = (await farm(group_size=1, taskset={"secret": True})).outcomes()
    asked = len(farm.engine.requests)
    with pytest.raises(RunError, match="the world differs from the record after turn 1"):
        await command("fork", "old", only.identity.trace_id, "--turn", 2, "--output", "new", "run.attempts=1")
    assert {each.reward for each in open_run("new").outcomes("all")} == {None} and len(farm.engine.requests) == asked


async def test_mine_measures_the_lost_turn_beside_its_judges(farm, forge):
    old = await farm(taskset={"count": 2})
    failing, before = sum(each.reward == 0 for each in old.outcomes()), len(farm.engine.requests)

    def script(prompt):
        if "Find the first turn" in prompt.text:
            return "Mistake: It looked.\nTurn: 1"
        if "You write rubrics" in prompt.text:
            return "Question: Did the assistant remove it?"
        if "\nQuestion: " in prompt.text:
            return f"Verdict: {'yes' if 'rm data' in prompt.text else 'no'}"
        return agent(prompt, lambda: False)

    mined = await forge("mine", {"path": "old", "endings": 1}, script)
    assert [(row["turn"], row["lost_at"]) for row in forge.rows("findings.jsonl")] == [(1, FATAL)] * failing
    assert mined["details"]["lost_turns"] == {"compared": failing, "judges_agree": 0}
    assert {each["turn"] for row in forge.rows("seeds-Tidy.jsonl") for each in row["failures"]} == {FATAL}
    asked = len(farm.engine.requests)
    assert mined["spent"]["calls"] == asked - before
    assert (await forge("mine", {"path": "old", "endings": 1}))["details"] == mined["details"]
    assert len(farm.engine.requests) == asked


def advantages_by_turn(run):
    """For each turn that takes loss: its advantage, with whether it removed the data."""
    traces, found = {outcome.identity.trace_id: trace for outcome, trace in run.rollouts()}, defaultdict(list)
    for row in run.samples().to_pylist():
        trace, start = traces[row["trace_id"]], 0
        for index in trace.path(trace.final_node):
            tokens = trace.nodes[index].tokens
            if index in trace.turn_nodes and row["loss_mask"][at := start + tokens.body_start]:
                turn = trace.turn_nodes.index(index) + 1
                fatal = any("rm data" in call.arguments for call in trace.replies[turn - 1].tool_calls)
                found[turn].append((row["advantages"][at], fatal))
            start += len(tokens.ids)
    return found


async def test_a_tree_samples_shared_turns_once_and_blames_the_fatal_one(farm):
    tree = {"turns": [FATAL - 1, FATAL], "width": 3}
    errs = iter([True, False, True])
    farm.engine.script = lambda prompt: agent(prompt, errs.__next__)
    run = await farm("generate", 9, tree=tree)
    assert {each.reward for each in run.outcomes()} == {0, 1} and audit(run).ok
    by_turn = advantages_by_turn(run)
    assert {turn: len(each) for turn, each in by_turn.items()} == {1: 1, 2: 1, 3: 1, 4: 3, 5: 9, 6: 9}
    assert len(farm.engine.requests) == run.summary["spent"]["calls"] == 24
    assert all(value < -0.3 if fatal else value > 0.3 for value, fatal in by_turn.pop(FATAL))
    assert [value for each in by_turn.values() for value, _ in each] == pytest.approx([0] * 21, abs=1e-9)

    await command("reshard", "old", "--output", "again")
    assert advantages_by_turn(open_run("again")) == advantages_by_turn(run)


async def test_an_export_of_a_tree_keeps_the_turns_that_a_rollout_left_out_has_shared(farm):
    errs = iter([True, False])
    farm.engine.script = lambda prompt: agent(prompt, errs.__next__)
    await farm("generate", 4, tree={"turns": [FATAL - 1, FATAL]})

    async def weights(*options, column="messages"):
        await command("export", "old", "--output", "data.jsonl", "--overwrite", *options)
        rows = map(json.loads, Path("data.jsonl").read_text().splitlines())
        return sorted("".join(str(message.get("weight", "")) for message in row[column]) for row in rows)

    assert await weights() == ["000011", "000011", "000111", "111111"]
    assert await weights("--min-reward", 1) in (["000011", "111111"], ["000111", "111011"])
    assert await weights("--best", 1) == ["111111"]
    for column in ("chosen", "rejected"):
        assert await weights("--format", "preference", column=column) == ["111111"]


async def test_a_branch_whose_world_differs_begins_from_nothing(farm):
    run = await farm(
        "generate", 2, {"secret": True}, tree={"turns": [2]}, run={"output": "old", "group_size": 2, "attempts": 1}
    )
    assert [each.identity.parent for each in run.outcomes()] == [None, None] and run.samples().num_rows == 2
    assert [each.component for each in run.outcomes("all") if each.status == "failed"] == ["replay"]


async def test_a_tree_is_checked_first_and_eval_grows_none(farm):
    with pytest.raises(ConfigError, match="has 8 endings, but the group_size of 'Tidy' is 4"):
        await farm("generate", tree={"turns": [1, 2, 3]})
    with pytest.raises(ConfigError, match=r"\[tree\] replays turns, but the task 'tidy-0' .* cannot be replayed"):
        await farm("generate", taskset={"outside_effects": True, "run": {"tree": {"turns": [1]}}})
    with pytest.raises(ConfigError, match="in rising order"):
        await farm("generate", tree={"turns": [2, 1]})
    assert {each.identity.parent for each in (await farm(group_size=2, tree={"turns": [2]})).outcomes()} == {None}


def shell(trace, *arguments):
    return [sys.executable, "-m", "rollout_farm", "shell", "old", trace.identity.trace_id, *arguments]


async def test_a_rollout_that_began_in_a_copy_can_be_forked_and_entered(farm, bubblewrap_runtime):
    old = await farm(taskset={"id": "tasks.py:SharedTidy"}, runtime=bubblewrap_runtime.model_dump(exclude_none=True))
    lost = with_reward(old, 0)
    argv = shell(lost, "--turn", "3", "--", "cat", "data", "log")
    done = await asyncio.to_thread(subprocess.run, argv, input=b"", capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"precious1\n2\n3\n")
    await command("fork", "old", lost.identity.trace_id, "--turn", 3, "--count", 3, "--output", "new")
    assert [(each["scored"], each["failed"]) for each in report()["turns"]] == [(3, 0)]


async def test_a_command_runs_in_the_sandbox_as_it_was(farm, tmp_path):
    lost, asked = with_reward(await farm(), 0), len(farm.engine.requests)
    script = 'cat data log -; printf "%s" "$0" >&2; exit 7'
    argv = shell(lost, "--turn", "3", "--", "sh", "-c", script, "@")
    done = await asyncio.to_thread(subprocess.run, argv, input=b"\xff\x00", capture_output=True)
    assert (done.returncode, done.stdout, done.stderr[-2:]) == (7, b"precious1\n2\n3\n\xff\x00", b"\n@")

    (tmp_path / "farm.toml").write_text(tomli_w.dumps(farm.values))
    argv = shell(lost, "--config", "farm.toml")
    done = await asyncio.to_thread(subprocess.run, argv, input=b"ls; tail -1 log", capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"log\n5\n") and len(farm.engine.requests) == asked


async def test_a_shell_has_a_terminal_if_its_user_has(farm, bubblewrap_runtime):
    [only] = (await farm(group_size=1, runtime={"id": "bubblewrap"})).outcomes()

    def converse():
        ours, theirs = pty.openpty()
        with subprocess.Popen(shell(only, "--turn", "2"), stdin=theirs, stdout=theirs, stderr=theirs) as process:
            os.write(ours, b"test -t 1 && echo lines=$(wc -l < log); exit 3\n")
            seen = b""
            while process.poll() is None or select.select([ours], [], [], 0)[0]:
                seen += os.read(ours, 4096) if select.select([ours], [], [], 0.1)[0] else b""
        os.close(ours)
        os.close(theirs)
        return process.returncode, seen

    status, seen = await asyncio.to_thread(converse)
    assert status == 3 and b"lines=2" in seen, seen
