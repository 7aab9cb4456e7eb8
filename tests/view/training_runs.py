"""A small served run with every fate, whose summary is made by the driver's own code."""

from msgspec.structs import replace

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.farm.run_state import RunState
from rollout_farm.store.commits import Journal
from rollout_farm.store.events import GroupsDropped, SettingsChanged
from rollout_farm.store.manifest import write_summary
from rollout_farm.store.steps import plan_step, with_advantages
from rollout_farm.trace.outcome import Mishap
from tests.view.runs import MARKUP, Writer, rollout


def group(taskset, task, round, rewards, **fields):
    """Each member samples two tokens, under version 0."""
    pairs = [rollout(task, f"{taskset}{round}{at}", reward, **fields) for at, reward in enumerate(rewards)]
    place = {"taskset": taskset, "group_id": f"{taskset}{task}-{round}"}
    return [(replace(outcome, identity=replace(outcome.identity, **place)), trace) for outcome, trace in pairs]


def step(writer, *groups, **fields):
    def centred(members):
        rewards = [each.reward for each in members if each.reward is not None]
        return [(each.reward or 0) - sum(rewards) / len(rewards) for each in members]

    stored = iter(writer.commit([pair for each in groups for pair in each]))
    scored = [with_advantages([next(stored) for _ in each], centred) for each in groups]
    writer.journal.append(planned=(plan_step(writer.steps, scored, 1),), steps=(writer.steps,), **fields)
    writer.steps += 1


def summarise(writer, state="finished"):
    tasksets = [{"id": "arithmetic", "name": name} for name in ("easy", "hard")]
    values = {"tasksets": tasksets, "held_out": [{"id": "arithmetic", "name": "test"}], "run": {"output": "unused"}}
    run_state = RunState(Config.load(Source(values, writer.folder.local)), "serve")
    run_state.replay(writer.folder, Journal(writer.folder))
    write_summary(writer.folder, summary := run_state.summary() | {"state": state})
    return summary


def training_run(path):
    writer = Writer(path, command="serve", config={"held_out": [{"id": "arithmetic", "name": "test"}]})
    writer.commit(group("test", 1, 0, [0.0]) + group("test", 1, 2, [1.0]))
    cut_off, raised = (Mishap("cut_off", "a reply"),), (Mishap("tool_exception", "a bug", count=3),)
    step(writer, group("easy", 1, 0, [0.0, 1.0]), group("hard", 1, 0, [0.0, 0.0], mishaps=raised))

    writer.commit(group("easy", 1, 1, [1.0, 1.0]) + group("hard", 2, 0, [1.0, None]))
    dropped = GroupsDropped({"easy1-1": "equal_rewards", "hard2-0": "too_few"})
    writer.journal.append(events=[dropped, SettingsChanged(1, {"sampling": {"temperature": 0.8}, MARKUP: None})])
    untrainable = group("hard", 1, 1, [0.0, 1.0, 1.0])
    untrainable[2][1].untrainable = "its prompt was not ours"
    step(writer, group("easy", 2, 0, [0.0, 1.0], mishaps=cut_off), untrainable)

    floored = group("easy", 1, 2, [0.5, 0.25, 1.0])
    floored[0] = replace(floored[0][0], mishaps=(Mishap("floor", "no grade"),)), floored[0][1]
    step(writer, floored)
    return writer, summarise(writer)
