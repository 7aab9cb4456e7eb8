"""A group of mini-swe-agent rollouts in Docker, on a task with a set-up, under both: CPU time per rollout.

verifiers refuses to run this agent outside a container, so both use one image and one private Docker engine, whose
processes count too. verifiers installs the agent in every container; the image holds that install, so that it has only
to check it. The whole group runs at once.
"""

import ctypes
import hashlib
import json
import os
import re
import resource
import shutil
import subprocess
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import docker
import psutil
import uvloop
from uv import find_uv_bin

from benchmarks import set_up_task
from benchmarks.commands import (
    Command,
    Ours,
    Theirs,
    cpu_seconds,
    harness_cache,
    harness_script,
    install_script,
    running,
    solve,
)
from benchmarks.frame import Bench, Figure
from benchmarks.peer import Peer
from benchmarks.private_docker import IMAGE, IMAGE_FOLDER, private_docker
from rollout_farm.dialects.base import Request
from rollout_farm.harnesses.agents.mini_swe_agent import MiniSweAgent
from rollout_farm.harnesses.agents.packages import PYPI_LIST
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.trace.messages import Message, Text, ToolCall
from tests.fixtures.sandboxes import PATH

_AGENT = MiniSweAgent(id="mini-swe-agent")
_SAME_VERSIONS = ("litellm", "openai", "pydantic")
_WITH_AGENT = "benchmark-agent"
_PR_SET_CHILD_SUBREAPER = 36
_SCRIPTS, _UV, _UV_CACHE = "tmp/vf-scripts", "usr/local/bin/uv", "root/.cache"
_REPORT = f"echo spent $(cat {set_up_task.RECEIPT}) $(cut -d' ' -f14-17 /proc/$PPID/stat)"


@dataclass(frozen=True)
class Size:
    rollouts: int = 16
    turns: int = 35
    set_up_seconds: float = 10


@dataclass(frozen=True)
class Cost:
    """CPU-seconds, each for one rollout."""

    whole: float
    """From the start of the command to the removal of its last container."""
    agent: float
    set_up: float
    rest: float
    """From the making of the group's first container to the removal of its last, without the two above."""
    by_program: Counter[str]

    def __str__(self) -> str:
        shares = ", ".join(f"{name} {each:.2f}" for name, each in self.by_program.most_common() if each >= 0.005)
        return (
            f"the agent and its commands {self.agent:.2f}, set-up {self.set_up:.2f}, the rest of the rollout "
            f"{self.rest:.2f} ({shares}), starting the run "
            f"{self.whole - self.agent - self.set_up - self.rest:.2f}"
        )


class Coder:
    """Runs a command that prints 3 KB on each turn, then has the agent say what it has spent, and submits the sum."""

    def __init__(self, turns: int) -> None:
        self.set_ups: dict[str, float] = {}
        self.agents: list[float] = []
        self._turns = turns

    def __call__(self, request: Request) -> Message:
        turn, said = 1 + sum(message.role == "assistant" for message in request.messages), request.messages[-1].text
        if turn > 1 and str(1000 * (turn - 1) + 500) not in said:
            raise RuntimeError(f"the agent did not run its command: {said}")
        line = f"seq {1000 * turn} {1000 * turn + 500}" + (f"; {_REPORT}" if turn == self._turns - 1 else "")
        if turn == self._turns:
            receipt, seconds, *ticks = re.search(r"spent (\w+) ([\d.]+) (\d+) (\d+) (\d+) (\d+)", said).groups()
            self.set_ups[receipt] = float(seconds)
            self.agents.append(sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"))
            line = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
        call = ToolCall(f"call_{turn}", "bash", json.dumps({"command": line}))
        return Message("assistant", (Text(solve(request.messages[1].text)),), tool_calls=(call,))


def figures(bench: Bench, size: Size | None = None) -> Iterator[Figure]:
    size = size or (Size(2, 3, 1) if bench.quick else Size())
    # Docker's shims leave their parent. As our zombies they keep their totals, with those of the containers.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        with private_docker() as host:
            image = _import_image(host, agent_files(bench.peer)) if bench.peer else IMAGE
            ours = uvloop.run(_ours(bench.scratch / "ours", size, host, image))
            theirs = bench.peer and uvloop.run(_theirs(bench.peer, bench.scratch / "theirs", size, host, image))
            floor = _bare_containers(size.rollouts, host, image)
    finally:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    name = f"a rollout of {size.turns} turns, in a group of {size.rollouts}"
    note = f"Ours: {ours}." + (f" verifiers: {theirs}." if theirs else "")
    yield Figure(name, "CPU-seconds", ours.whole, theirs and theirs.whole, reach=2, aim=4, note=note)
    name, note = "what is neither the agent, its commands nor the set-up", "The floor is a container that runs `true`."
    yield Figure(name, "CPU-seconds", ours.rest, 0.4, "the limit", floor, reach=1, aim=0.4 / 0.15, note=note)


async def _ours(folder: Path, size: Size, host: str, image: str) -> Cost:
    await _AGENT.install()
    async with ScriptedEndpoint(coder := Coder(size.turns)) as endpoint:
        command = Ours.of(
            "eval",
            folder,
            1,
            tasksets=[{"id": "set_up_task.py:SetUpTask", "seconds": size.set_up_seconds}],
            model={"name": "scripted", "engine": "endpoint", "base_url": endpoint.url},
            harnesses=[{"id": _AGENT.id}],
            runtime={"id": "docker", "image": image, "host": host},
            run={"group_size": size.rollouts, "concurrency": size.rollouts},
        )
        shutil.copy(set_up_task.__file__, folder)
        # The first container is the run's own check that the agent can start in this image.
        return await _cost(command, coder, size, host, first_container=1)


async def _theirs(peer: Peer, folder: Path, size: Size, host: str, image: str) -> Cost:
    async with ScriptedEndpoint(coder := Coder(size.turns)) as endpoint:
        command = Theirs.of(
            peer,
            folder,
            endpoint.url,
            1,
            size.rollouts,
            taskset="verifiers_set_up_task",
            rollouts=size.rollouts,
            harness={"id": "mini_swe_agent", "env": {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}},
            runtime={"type": "docker", "image": image},
        )
        command.env["DOCKER_HOST"] = host
        given = {"prompt": set_up_task.PROMPT, "answer": set_up_task.ANSWER, "agent": _agent_script(peer)}
        given |= {"set_up": ["python3", "-c", set_up_task.SET_UP, str(size.set_up_seconds)]}
        (folder / "task.json").write_text(json.dumps(given))
        return await _cost(command, coder, size, host, first_container=0)


async def _cost(command: Command, coder: Coder, size: Size, host: str, first_container: int) -> Cost:
    before, earlier_shims = _descendants_seconds(), _shims()
    with _readings(host) as readings:
        async with running(command):
            pass
    # Not read after the command has ended: Ray does not wait for its actors, whose time is then lost.
    whole = readings["destroy"][-1].total() - before.total()
    command.check(size.rollouts)
    if len(coder.agents) != size.rollouts:
        raise RuntimeError(f"{len(coder.agents)} agents came to their end, for {size.rollouts} rollouts")
    # One more container may have run nothing but a shared set-up, which can cost as much as an agent.
    counted = sum(cpu_seconds([shim]) >= min(coder.agents) for shim in _shims() - earlier_shims)
    counted -= len(coder.set_ups) < size.rollouts and size.set_up_seconds >= min(coder.agents)
    if counted < size.rollouts:
        raise RuntimeError(f"the CPU time of {size.rollouts - counted} agents was lost with their containers")
    agents, set_ups, spent = sum(coder.agents), sum(coder.set_ups.values()), readings["destroy"][-1]
    spent.subtract(readings["create"][first_container])
    spent["containerd-shim"] -= agents + set_ups
    each = Counter({name: seconds / size.rollouts for name, seconds in spent.items()})
    return Cost(whole / size.rollouts, agents / size.rollouts, set_ups / size.rollouts, each.total(), each)


def _bare_containers(count: int, host: str, image: str) -> float:
    """The engine's CPU time for each, with no network."""
    with docker.APIClient(host, "auto") as client:
        before = _descendants_seconds().total()
        for _ in range(count):
            made = client.create_container(image, "true", host_config=client.create_host_config(network_mode="none"))
            client.start(made)
            client.wait(made)
            client.remove_container(made)
        return (_descendants_seconds().total() - before) / count


@contextmanager
def _readings(host: str) -> Iterator[dict[str, list[Counter[str]]]]:
    """The CPU time so far, whenever the engine has made or removed a container."""

    def follow() -> None:
        for event in events:
            readings[event["Action"]].append(_descendants_seconds())

    readings: dict[str, list[Counter[str]]] = {"create": [], "destroy": []}
    with docker.APIClient(host, "auto") as client:
        with closing(client.events(filters={"type": "container", "event": list(readings)}, decode=True)) as events:
            (follower := threading.Thread(target=follow)).start()
            yield readings
        follower.join()


def _shims() -> set[psutil.Process]:
    return {child for child in psutil.Process().children() if child.name() == "containerd-shim"}


def _descendants_seconds() -> Counter[str]:
    """By program. One that has ended counts under its parent, so a whole container is under its shim."""
    spent = Counter({"ended": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])})
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            # An actor's name ends in the method that it is running.
            spent[process.name().partition(".")[0]] += cpu_seconds([process])
    return spent


def _import_image(host: str, files: Path) -> str:
    packing = ["tar", "-c", "-C", IMAGE_FOLDER, ".", "-C", files, _SCRIPTS, _UV, _UV_CACHE]
    with subprocess.Popen(packing, stdout=subprocess.PIPE) as tar:
        importing = ["docker", "--host", host, "import", "--change", f"ENV PATH={PATH}", "-", _WITH_AGENT]
        subprocess.run(importing, stdin=tar.stdout, stdout=subprocess.DEVNULL, check=True)
    return _WITH_AGENT


def _agent_script(peer: Peer) -> str:
    """verifiers' program, with our versions of LiteLLM and of what that spends most of its time in."""
    pins = (_AGENT.packages.pins / PYPI_LIST).read_text().split()
    ours = ", ".join(f'"{pin}"' for pin in pins if pin.partition("==")[0] in _SAME_VERSIONS)
    script, count = re.subn(r'"litellm[^"]*"', ours, harness_script(peer, "mini_swe_agent").decode())
    if count != 1 or f"mini-swe-agent=={_AGENT.version}" not in script:
        raise RuntimeError(f"verifiers' program cannot be given our versions:\n{script}")
    return script


def agent_files(peer: Peer) -> Path:
    """uv, and the environment that it would make in a container. That is named after the script's path there."""
    script = _agent_script(peer).encode()
    files = harness_cache(peer) / f"agent-files-{hashlib.sha256(script).hexdigest()[:12]}"
    if not (files / _UV).exists():
        shutil.rmtree(files, ignore_errors=True)
        cache = files / _UV_CACHE / "uv"
        path = install_script(script, Path("/", _SCRIPTS), "--python", "/usr/bin/python3", "--cache-dir", cache)
        for part in cache.iterdir():
            if part.is_dir() and not part.name.startswith("environments-"):
                shutil.rmtree(part)
        for folder in (files / _SCRIPTS, (files / _UV).parent):
            folder.mkdir(parents=True)
        shutil.move(f"{path}.lock", files / _SCRIPTS)
        path.unlink()
        shutil.copy(find_uv_bin(), files / _UV)
    return files
