"""A worker and its slots, through a real proxy to two engines. The test plays the driver."""

import asyncio
import pickle
from contextlib import AsyncExitStack

import pytest

from rollout_farm.farm.messages import Assignment, Order
from rollout_farm.farm.plan import groups_of
from rollout_farm.farm.scheduler.groups import OpenGroups
from rollout_farm.farm.worker import Worker
from rollout_farm.testing.engine import ScriptedEngine

TASKS = """
import asyncio

import rollout_farm as rf

class Twice(rf.Taskset):
    def tasks(self):
        yield rf.Task(id="only", prompt="Go.")

    async def conduct(self, attempt):
        await attempt.run_agent("First.")
        await attempt.run_agent("Second.", timeout=30)

    @rf.tool
    def note(self) -> str:
        "Notes."
        return "Noted."

    @rf.reward(isolated=False)
    def one(self) -> float:
        return 1.0

class Careless(Twice):
    async def conduct(self, attempt):
        async def fail():
            await self.failing.wait()
            raise ValueError("oops")

        type(self).failing = asyncio.Event()
        type(self).agent = asyncio.create_task(attempt.run_agent("First."))
        await asyncio.gather(self.agent, fail())
"""
CALL = '<tool_call>\n{"name": "note", "arguments": {}}\n</tool_call>'


class ManualDriver:
    async def start(self, stack, rig, folder, model_folder, taskset):
        (folder / "tasks.py").write_text(TASKS)
        self.replies, self.calls, self.wants = asyncio.Queue(), asyncio.Queue(), []
        self.urls = [
            (await stack.enter_async_context(ScriptedEngine(model_folder, self.script(at)))).url + "/v1"
            for at in range(2)
        ]
        model = {"name": str(model_folder), "engine": "vllm", "base_url": self.urls}
        run = await rig(model=model, tasksets=[{"id": f"tasks.py:{taskset}"}])
        self.taskset = run.config.tasksets[0]
        open_groups = OpenGroups(1, 0)
        open_groups.admit(next(groups_of(self.taskset, run.config.harnesses, 1, 0)))
        self.job, self.worker, self.address = (
            open_groups.ready[0],
            Worker(run.contexts, run.output),
            run.host.address,
        )
        stack.push_async_callback(self.worker.close)
        stack.push_async_callback(self.worker.halt)

    def script(self, at):
        async def reply(prompt):
            self.calls.put_nowait(at)
            return await self.replies.get()

        return reply

    def order(self, asked):
        job = self.job
        self.worker.submit(
            Assignment([Order(job.id, job.identity, pickle.dumps(job.group.task), 0, self.address, asked)])
        )

    def grant(self, at):
        self.worker.submit(Assignment(grants=[(self.job.id, self.urls[at])]))

    async def hear(self, count=None):
        """Until `count` changes of mind about the slot have been reported, or else the outcome."""
        async with asyncio.timeout(120):
            while len(self.wants) != count:
                report = await self.worker.report(0.1)
                self.wants += [wanted for _, wanted in report.slot_requests]
                if report.stored:
                    return report.stored[0][1][0]
        return None

    async def answer(self, reply):
        at = await asyncio.wait_for(self.calls.get(), 120)
        self.replies.put_nowait(reply)
        return at


@pytest.fixture
async def driver(rig, tmp_path, model_folder, request):
    async with AsyncExitStack() as stack:
        await (made := ManualDriver()).start(stack, rig, tmp_path, model_folder, getattr(request, "param", "Twice"))
        yield made


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.heavy
async def test_an_agent_runs_only_with_a_slot_and_on_the_replica_that_it_was_given(driver, first):
    driver.order(asked=False)
    await driver.hear(1)
    await asyncio.sleep(0.2)
    assert driver.calls.empty()
    driver.grant(first)
    assert await driver.answer("Done.") == first
    await driver.hear(3)
    assert driver.calls.empty()
    driver.grant(1 - first)
    assert await driver.answer("Done.") == 1 - first
    outcome = await driver.hear()
    assert (driver.wants, outcome.reward) == ([True, False, True, False], 1)
    assert 0.2 <= outcome.timing["slot"] <= outcome.timing["run"] - outcome.timing["agent"]


async def test_a_move_takes_effect_at_the_next_call(driver):
    driver.order(asked=True)
    driver.grant(0)
    assert await driver.calls.get() == 0
    driver.grant(1)
    await asyncio.gather(*driver.worker._slots[driver.job.identity.attempt_id]._moves)
    driver.replies.put_nowait(CALL)
    assert await driver.answer("Done.") == 1
    await driver.hear(2)
    assert driver.wants == [False, True]


@pytest.mark.heavy
@pytest.mark.parametrize("driver", ["Careless"], indirect=True)
@pytest.mark.parametrize("granted", [False, True])
async def test_an_agent_that_outlives_its_attempt_ends_and_is_not_reported_to_the_driver(driver, granted):
    driver.order(asked=False)
    await driver.hear(1)
    if granted:
        driver.grant(0)
        await driver.calls.get()
    driver.taskset.failing.set()
    finished, late = False, []
    async with asyncio.timeout(120):
        while not (finished and driver.taskset.agent.done()):
            report = await driver.worker.report(0.1)
            late += report.slot_requests if finished else []
            finished = finished or bool(report.finished)
    assert late + (await driver.worker.report(0)).slot_requests == []


async def test_a_halt_ends_a_rollout_that_waits_for_its_slot(driver):
    driver.order(asked=False)
    await driver.hear(1)
    await driver.worker.halt()
    await asyncio.wait_for(driver.worker.close(), 120)
    report = await driver.worker.report(0)
    assert report.last and not report.stored and driver.calls.empty()
