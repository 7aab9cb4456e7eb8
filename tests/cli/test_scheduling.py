"""Admission and the stages, through the real command and Ray."""

from collections import Counter

import pytest

from rollout_farm import Feed
from rollout_farm.store.audit import audit
from tests.cli.test_serve import checkpoint, versions

TASKS = """
import asyncio, uuid
from pathlib import Path
import rollout_farm as rf

HERE = Path(__file__).parent

class Long(rf.Taskset):
    def tasks(self):
        return (rf.Task(id=str(n), prompt="word " * 300) for n in range(12))

    async def setup(self):
        (HERE / f"prepared-{uuid.uuid4().hex}").touch()

    @rf.reward(isolated=False)
    async def slow(self) -> float:
        while not (HERE / "grade").exists():
            await asyncio.sleep(0.05)
        return 1.0
"""
SCRIPT = """
import asyncio, contextlib, os, re, uuid
from pathlib import Path

HERE, open_calls = Path(__file__).parent, set()

async def answer(prompt):
    open_calls.add(me := uuid.uuid4().hex)
    (HERE / f"call-{os.getpid()}-{len(open_calls)}-{me}").touch()
    while not (HERE / "answer").exists():
        await asyncio.sleep(0.05)
    open_calls.remove(me)
    return "Done."
"""


@pytest.mark.heavy
def test_the_caches_set_how_many_agents_run_and_neither_set_up_nor_grading_holds_a_slot(project):
    folder = project.folder
    (folder / "tasks.py").write_text(TASKS)
    (folder / "script.py").write_text(SCRIPT)
    project.config["tasksets"] = [{"id": "tasks.py:Long"}]
    project.config["limits"] = {"reward_timeout": 600}
    project.config["model"] |= {"replicas": 2, "context_window": 4096}
    project.config["model"]["args"] += ["--num-gpu-blocks-override", "256"]

    def calls():
        return [path.name.split("-")[1:3] for path in folder.glob("call-*")]

    def prepared():
        return len(list(folder.glob("prepared-*")))

    process = project.start("generate")
    project.until(lambda: len(Counter(replica for replica, _ in calls())) == 2, process)
    project.until(lambda: prepared() > len(calls()), process)
    (folder / "answer").touch()
    # No rollout can be scored yet, and the replicas start with 8 slots each.
    project.until(lambda: len(calls()) > 18, process)
    assert not project.committed()
    (folder / "grade").touch()
    project.finish(process)

    assert len(calls()) == project.summary["scored"] == 48
    assert max(int(at_once) for _, at_once in calls()) <= 16
    assert all("slot" in outcome.timing for outcome in project.committed())


HELD = """
import asyncio, contextlib, os, re, uuid
from pathlib import Path

HERE = Path(__file__).parent

async def answer(prompt):
    task = re.search(r"What is [0-9]+", prompt.text)[0]
    with contextlib.suppress(FileExistsError):
        os.symlink(task, HERE / "first")
    if task != os.readlink(HERE / "first"):
        (HERE / f"call-{os.getpid()}-{uuid.uuid4().hex}").touch()
        while not (HERE / "answer").exists():
            await asyncio.sleep(0.05)
    return "Done."
"""


@pytest.mark.heavy
def test_one_of_two_busy_replicas_takes_a_checkpoint_and_the_tokens_say_which(project):
    folder = project.folder
    (folder / "script.py").write_text(HELD)
    project.config["tasksets"], project.config["shards"] = [{"id": "tasks.py:Endless"}], {"groups_per_step": 1}
    project.config["serve"] = {"steps": 7, "max_staleness": 8}
    project.config["model"]["replicas"] = 2

    def both_hold_more_than_a_step():
        calls = Counter(path.name.split("-")[1] for path in folder.glob("call-*"))
        return len(calls) == 2 and min(calls.values()) > 4

    process, feed = project.start("serve"), Feed(project.output, timeout=400)
    feed.step(0)
    project.until(both_hold_more_than_a_step, process)
    feed.publish(1, checkpoint(folder / "weights"))
    (folder / "answer").touch()
    project.finish(process)

    assert set().union(*(versions(project, step) for step in range(1, 7))) == {0, 1}
    assert audit(project.opened()).problems == []
