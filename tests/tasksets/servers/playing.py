"""What the tests of the three protocols share."""

import asyncio

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.source import iter_tasks, load_taskset


async def play_one(run):
    ((outcome, trace),) = await run.play()
    return outcome, trace


def results(trace):
    return [message.text for message in trace.conversation if message.role == "tool"]


def failure(outcome):
    assert (outcome.status, outcome.reward, outcome.component) == ("failed", None, "environment"), outcome
    return outcome.error


def floored(outcome):
    assert (outcome.status, outcome.reward, outcome.floored, outcome.blame.on) == ("scored", 0, True, "agent"), outcome
    return outcome.blame.evidence


async def beside_a_good_one(start, good, bad, *arguments, **sections):
    """The outcome of the replies `bad`, in a group with `good`. A group of nothing but `good` goes before."""

    def script(prompt):
        first.append(prompt.text)
        if prompt.text == first[0]:
            return openings.pop(0)
        return (bad if bad[0] in prompt.text else good)[1]

    first, openings = [], [good[0]] * 3 + [bad[0]]
    run = await start(script, *arguments, run={"group_size": 2}, **sections)
    await run.play()
    worse, better = sorted((outcome for outcome, _ in await run.play()), key=lambda outcome: outcome.reward or 0)
    assert better.reward == 1
    return worse


async def after_a_good_one(start, good, bad, *arguments, between=lambda: None, **sections):
    """The outcome of the replies `bad`, on a server that has just graded the replies `good`."""

    async def script(prompt):
        return next(replies)

    replies, run = iter(good), await start(script, *arguments, **sections)
    assert (await play_one(run))[0].reward > 0
    replies = iter(bad)
    between()
    return (await play_one(run))[0]


def tasks_of(values, folder):
    return list(iter_tasks(load_taskset(values, folder, "tasksets.0"), 0))


def refusal(values, folder):
    with pytest.raises(ConfigError) as raised:
        tasks_of(values, folder)
    return str(raised.value)


class Stall:
    """A script that never answers."""

    def __init__(self):
        self.reached = asyncio.Event()

    async def __call__(self, prompt):
        self.reached.set()
        await asyncio.Event().wait()

    async def cancel(self, run):
        """Play until the model is called, and cancel the rollout there."""
        before = asyncio.all_tasks()
        playing = asyncio.create_task(run.play())
        await self.reached.wait()
        rollouts = [task for task in asyncio.all_tasks() - before if task.get_coro().__name__ == "attempt"]
        playing.cancel()
        await asyncio.wait([playing, *rollouts])
