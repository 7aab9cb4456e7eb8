"""Agents that misbehave, and faults of ours, drawn at random into one real run that knows every true reward.

BLAME_SEED draws another run.
"""

import asyncio
import json
import os
import random
import re
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass

import pytest
from aiohttp import web

from rollout_farm.errors import ApiError
from rollout_farm.proxy.listening import listening
from rollout_farm.store.audit import audit
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.testing.engine import Say, ScriptedEngine
from rollout_farm.trace.messages import Message
from tests.cli.project import Project
from tests.conversations import call
from tests.fixtures.agents import installed
from tests.judges.court import models
from tests.tasksets.harbor.folders import passes_if, write_task
from tests.tasksets.test_swe import base, scale_swe, write  # noqa: F401

pytestmark = pytest.mark.heavy

TASKS = """
import os, re, signal, socket
from pathlib import Path
import rollout_farm as rf

class Parsed(rf.Taskset):
    def tasks(self):
        return [rf.Task(id=str(n), prompt="This is parsed.") for n in range(COUNT)]

    @rf.reward
    def correct(self, trace):
        draw = re.search(r"draw-\\d+", trace.last_reply)[0]
        if (fault := Path(__file__).with_name(draw)).exists():
            kind = fault.read_text()
            fault.unlink()
            if kind == "reward killed":
                os.kill(os.getpid(), signal.SIGKILL)
            socket.create_connection(("127.0.0.1", 1))
        return 1 if float(trace.last_reply.split()[0]) == 4 else -1

class Judged(rf.Taskset):
    def tasks(self):
        return [rf.Task(id=str(n), prompt="This is judged.") for n in range(COUNT)]
"""
ANSWER = "mkdir -p /app; echo '%s' >/app/answer.py"
WRECKS = {"no shell": "rm /bin/sh; ls", "kills all": "kill -9 -1", "fills its disk": "head -c 200M /dev/zero >/big"}
# By taskset: what a right, a wrong and a misbehaving agent runs in its sandbox, or else says.
DEEDS = {
    "parsed": {"right": "4", "wrong": "5", "junk": "no idea"},
    "judged": {"right": "Right.", "wrong": "Wrong.", "filtered": "forbidden", "confusing": "gibberish"},
    "harbor": {
        "right": ANSWER % "print(4)",
        "wrong": ANSWER % "print(5)",
        "ends the tests": ANSWER % 'import os; os.system("pkill -9 -f tests/test[.]sh")',
        "feigns a missing tool": ANSWER % 'import sys; sys.exit("/tests/test.sh: line 3: pytest: command not found")',
        "fails a download": ANSWER % 'import os; os.system("curl -s http://nowhere.invalid")',
        **WRECKS,
    },
    "swe": {
        "right": 'sed -i "s/x + 2/x * 2/" calc.py',
        "wrong": 'sed -i "s/x + 2/x + 2 + 0/" calc.py',
        "ends the tests": 'echo "import os; os._exit(0)" >>calc.py',
        "wrecks the repository": "rm -rf .git",
        **WRECKS,
    },
}
LOSES_THE_WORK = ("engine fails", "container removed")
FAULTS = {
    "parsed": ("reward killed", "reward's service down"),
    "judged": ("judge down",),
    "harbor": ("mirror down", "container removed"),
    "swe": ("container removed",),
}


@dataclass
class Draw:
    taskset: str
    deed: str
    fault: str | None
    struck: int = 0


class World:
    """The model, the judge's model and a package mirror. Every first turn is a new draw, even a second attempt's."""

    def __init__(self, folder, seed, has_sandboxes):
        self.folder, self.seed, self.has_sandboxes = folder, seed, has_sandboxes
        self.draws, self._decks, self._chances = [], defaultdict(list), {}

    def deal(self, deck, cards):
        """At random, but every card before any comes twice. No deck's order depends on which rollout is quickest."""
        if not self._decks[deck]:
            chance = self._chances.setdefault(deck, random.Random(f"{self.seed} {deck}"))
            self._decks[deck] = chance.sample(cards, len(cards))
        return self._decks[deck].pop()

    def find(self, text):
        found = re.search(r"draw-(\d+)", text)
        return found and self.draws[int(found[1])]

    async def model(self, prompt):
        if draw := self.find(prompt.text):
            return await self.second_turn(draw, re.search(r"draw-\d+", prompt.text)[0])
        if "the one word OK" in prompt.text:
            return Say(status=500)  # The engine's own control: the outage is no reply's doing.
        taskset = re.search(r"This is (\w+)\.", prompt.text)[1]
        deed = self.deal(taskset, ["right", "right", *DEEDS[taskset]])
        faults = [None, None, "engine busy", *FAULTS[taskset], *["engine fails"] * self.has_sandboxes]
        draw, name = Draw(taskset, deed, self.deal((taskset, "faults"), faults)), f"draw-{len(self.draws)}"
        self.draws.append(draw)
        if draw.fault and draw.fault.startswith("reward"):
            (self.folder / name).write_text(draw.fault)
        if not self.has_sandboxes:
            return f"{DEEDS[taskset][deed]} {name}"
        line = f"echo {name} >/draw; {DEEDS[taskset][deed] if taskset in ('harbor', 'swe') else ''}"
        return call("exec_command", cmd=line) if "exec_command" in prompt.text else call("bash", command=line)

    async def second_turn(self, draw, name):
        draw.struck += draw.fault in ("engine busy", *LOSES_THE_WORK)
        if draw.fault == "engine fails" or (draw.fault == "engine busy" and draw.struck == 1):
            return Say(status=500 if draw.fault == "engine fails" else 503)
        if draw.fault == "container removed":
            draw.struck = await asyncio.to_thread(remove_container, name)
        return f"{DEEDS[draw.taskset][draw.deed] if draw.taskset in ('parsed', 'judged') else 'Done.'} {name}"

    def judge(self, request):
        text = request.messages[min(1, len(request.messages) - 1)].text
        if (draw := self.find(text)) and draw.fault == "judge down" and not draw.struck:
            draw.struck += 1
            raise ApiError("unavailable", "out of order")
        if "forbidden" in text:
            raise ApiError("invalid", "The response was filtered.")
        verdict = "Hm." if "gibberish" in text else f"Reason: I looked.\nVerdict: {'yes' if 'Right.' in text else 'no'}"
        return Message.of("assistant", verdict)

    async def mirror(self, request):
        if (draw := self.find(request.path)) and draw.fault == "mirror down" and draw.struck < 2:
            draw.struck += 1
            return web.Response(status=503)
        return web.Response(text="4")


def remove_container(name):
    import docker

    with closing(docker.from_env()) as engine:
        for container in engine.containers.list(ignore_removed=True):
            try:
                if name.encode() + b"\n" in b"".join(container.get_archive("/draw")[0]):
                    container.remove(force=True)
                    return 1
            except docker.errors.APIError:
                pass
    return 0


async def play(project, world, stack, **sections):
    engine = await stack.enter_async_context(ScriptedEngine(project.config["model"]["name"], world.model))
    judge = await stack.enter_async_context(ScriptedEndpoint(world.judge))
    project.config |= {
        "model": {"name": project.config["model"]["name"], "engine": "vllm", "base_url": engine.url, "retries": 1},
        "models": models(judge, gpt="chat"),
        "judges": [{"id": "rubric", "models": "gpt", "questions": ["Is it right?"], "tasksets": ["Judged"]}],
        "advantages": {"length_penalty": 0.2},
        **sections,
    }
    process = project.start("generate", "run.attempts=9", "run.concurrency=6")
    assert await asyncio.to_thread(process.wait, 560) == 0, process.said()


def check(project, world):
    run, truths, kept = project.opened(), {}, {}
    for outcome, trace in run.rollouts(tokens=False):
        if outcome.lead:
            draw = kept[outcome.identity.trace_id] = world.find(repr(trace.messages))
            honest = draw.deed == "wrong" and draw.taskset == "parsed"
            truths[outcome.identity.trace_id] = truth = 1 if draw.deed == "right" else -1 if honest else 0
            assert outcome.reward == truth, (draw, outcome.identity.harness, outcome.blame, outcome.logs)
    assert project.summary["mean_reward"] == pytest.approx(sum(truths.values()) / len(truths))
    assert project.summary["scored"] == project.summary["planned"] == len(truths)
    for draw in world.draws:
        lost = draw.fault in LOSES_THE_WORK and draw.struck
        if lost and draw.deed == "fills its disk":
            continue  # The fault raced with our ending of the sandbox, and whichever came first stands.
        assert any(draw is each for each in kept.values()) != bool(lost), f"{draw}: only lost work is sampled again"

    groups = defaultdict(lambda: defaultdict(list))
    for row in run.samples().to_pylist():
        deed = kept[row["trace_id"]].deed
        groups[row["group_id"]]["floored" if row["floored"] else deed if deed in ("right", "wrong") else "graded"] += [
            row
        ]
    assert sum(len(rows) for group in groups.values() for rows in group.values()) == len(truths)
    for group in groups.values():
        graded = [row["advantage"] for kind in ("right", "wrong", "graded") for row in group[kind]]
        assert all(row["advantage"] <= min(graded, default=1) for row in group["floored"])
        # One that could be graded is just a wrong answer, and like any other is ahead only by being shorter.
        assert all(row["reward"] <= wrong["reward"] for row in group["graded"] for wrong in group["wrong"])
    assert audit(run).problems == []
    return Counter(draw.deed for draw in kept.values()), Counter(draw.fault for draw in world.draws)


@pytest.fixture
def project(tmp_path, model_folder):
    with closing(Project(tmp_path, model_folder)) as project:
        yield project


SEED = int(os.environ.get("BLAME_SEED", "0"))
PLAIN = [{"id": "tasks.py:Parsed"}, {"id": "tasks.py:Judged"}]


async def test_a_python_reward_and_a_judge_under_chat(project):
    (project.folder / "tasks.py").write_text(TASKS.replace("COUNT", "12"))
    async with AsyncExitStack() as stack:
        await play(project, world := World(project.folder, SEED, has_sandboxes=False), stack, tasksets=PLAIN)
    deeds, _ = check(project, world)
    assert deeds.keys() == {*DEEDS["parsed"], *DEEDS["judged"]}
    assert not list(project.folder.glob("draw-*")), "every fault of the reward's has struck"


async def test_every_kind_of_taskset_under_our_loop_and_codex_in_docker(project, base, base_image):  # noqa: F811
    installed("codex")
    folder, world = project.folder, World(project.folder, SEED, has_sandboxes=True)
    (folder / "tasks.py").write_text(TASKS.replace("COUNT", "1"))
    async with AsyncExitStack() as stack:
        (mirror := web.Application()).router.add_get("/{draw:.*}", world.mirror)
        url = await stack.enter_async_context(listening(mirror, "127.0.0.2"))
        test = passes_if(f'due=$(curl -sf {url}/$(cat /draw)) && [ "$(python3 /app/answer.py)" = "$due" ]')
        task = f'[environment]\ndocker_image = "{base_image}"'
        write_task(folder / "harbor/one", task, test, ANSWER % "print(4)", agent="This is harbor.")
        rows = write(folder, [scale_swe("one", base, problem_statement="This is swe.")])
        await play(
            project,
            world,
            stack,
            tasksets=[*PLAIN, {"id": "harbor", "path": "harbor"}, rows],
            harnesses=[{"id": "bash"}, {"id": "codex"}],
            runtime={"id": "docker", "image": base_image, "disk_mb": 100, "reachable": [url.removeprefix("http://")]},
            run={"output": "out", "group_size": 5},
        )
    deeds, faults = check(project, world)
    assert len(deeds) >= 10 and len(faults) == 8, json.dumps([deeds, faults])
