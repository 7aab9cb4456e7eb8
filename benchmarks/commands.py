"""The same work as a command of ours and as one of verifiers, and what a command's processes use."""

import asyncio
import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import tomli_w
from uv import find_uv_bin

from benchmarks.peer import Peer
from rollout_farm import open_run

PATIENCE = 1800
_HERE = Path(__file__).resolve().parent
_SCRIPTS = {
    "null": "from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE as source",
    "mini_swe_agent": (
        "from verifiers.v1.harnesses.mini_swe_agent.harness import PROGRAM_SOURCE, MiniSWEAgentHarnessConfig as C\n"
        "source = PROGRAM_SOURCE.replace('{version}', C.model_fields['version'].default)"
    ),
}


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str]
    folder: Path

    def rewards(self) -> list[float]:
        raise NotImplementedError

    def check(self, rollouts: int) -> None:
        """A figure counts only if every rollout was stored, with the right answer."""
        if (rewards := self.rewards()) != [1] * rollouts:
            raise RuntimeError(f"{rewards.count(1)} of {rollouts} rollouts scored 1:\n{self.log()}")

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")[-3000:]


class Ours(Command):
    @classmethod
    def of(cls, verb: str, folder: Path, count: int, **sections: object) -> "Ours":
        config = {"tasksets": [{"id": "arithmetic", "count": count, "digits": 6}], **sections}
        config["run"] = {"output": "run", **config.get("run", {})}
        folder.mkdir()
        (folder / "config.toml").write_text(tomli_w.dumps(config))
        return cls([sys.executable, "-m", "rollout_farm", verb, "config.toml"], _fair(os.environ), folder)

    def rewards(self) -> list[float]:
        traces = open_run(self.folder / "run").traces(["reward", "num_turns"]).to_pylist()
        return [trace["reward"] for trace in traces if trace["num_turns"]]


class Theirs(Command):
    @classmethod
    def of(
        cls,
        peer: Peer,
        folder: Path,
        url: str,
        count: int,
        concurrency: int,
        taskset: str = "verifiers_sums",
        rollouts: int = 1,
        **agent: object,
    ) -> "Theirs":
        """`taskset` is a module of this folder, with `count` tasks that each get `rollouts`."""
        config = {
            "model": "scripted",
            "push": False,
            "num_rollouts": rollouts,
            "max_concurrent": concurrency,
            "client": {"base_url": url, "api_key_var": "BENCHMARK_KEY"},
            "run": {"name": "run"},
            "env": {
                "taskset": {"id": taskset, "count": count},
                "agent": {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}, **agent},
            },
        }
        folder.mkdir()
        (folder / "config.toml").write_text(tomli_w.dumps(config))
        (folder / f"{taskset}.py").write_bytes((_HERE / f"{taskset}.py").read_bytes())
        env = _fair(peer.environ) | {"PYTHONPATH": str(folder)}
        env["PATH"] += os.pathsep + str(Path(find_uv_bin()).parent)  # Without uv, it would download one.
        return cls([str(peer.bin / "vf-eval"), "@", "config.toml", "--no-rich"], env, folder)

    def rewards(self) -> list[float]:
        episodes = map(json.loads, (self.folder / "outputs/run/traces.jsonl").read_text().splitlines())
        traces = [trace for episode in episodes for trace in episode["traces"]]
        return [sum(reward["score"] for reward in trace["rewards"].values()) for trace in traces]


class Bare(Command):
    @classmethod
    def of(cls, folder: Path, url: str, count: int, concurrency: int) -> "Bare":
        folder.mkdir()
        argv = [sys.executable, "-P", str(_HERE / "bare_client.py"), url, str(count), str(concurrency)]
        return cls(argv, _fair(os.environ), folder)

    def rewards(self) -> list[float]:
        return [json.loads(line)["reward"] for line in (self.folder / "rollouts.jsonl").read_text().splitlines()]


def _fair(environ: dict[str, str]) -> dict[str, str]:
    """Each side keeps its bytecode, as an installed package does, and ours starts a Ray of its own."""
    return {name: value for name, value in environ.items() if name not in ("PYTHONDONTWRITEBYTECODE", "RAY_ADDRESS")}


def harness_cache(peer: Peer) -> Path:
    folder = Path(f"{peer.bin.parent}-harnesses")
    folder.mkdir(exist_ok=True)
    return folder


def harness_script(peer: Peer, harness: str) -> bytes:
    """The program that verifiers starts for each rollout of a harness, with its dependencies in its first lines."""
    kept = harness_cache(peer) / f"{harness}-script.py"
    if not kept.exists():
        code = f"{_SCRIPTS[harness]}\nprint(source, end='')"
        kept.write_bytes(subprocess.check_output([peer.python, "-c", code], env=peer.environ))
    return kept.read_bytes()


def install_script(script: bytes, folder: Path, *options: str | Path) -> Path:
    """What verifiers does on a first rollout, but compiled, and with a lock file, so that it then needs no network."""
    path = folder / f"{hashlib.sha256(script).hexdigest()}.py"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_bytes(script)
    for verb in (["lock"], ["sync", "--compile-bytecode"]):
        subprocess.run([find_uv_bin(), *verb, "--script", path, "--quiet", "--no-config", *options], check=True)
    return path


def solve(prompt: str) -> str:
    first, second = re.search(r"What is (\d+) \+ (\d+)\?", prompt).groups()
    return str(int(first) + int(second))


@asynccontextmanager
async def running(command: Command) -> AsyncIterator[asyncio.subprocess.Process]:
    """Leaving the block waits for the command, which must succeed."""
    with (command.folder / "log").open("wb") as log:
        options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
        process = await asyncio.create_subprocess_exec(*command.argv, env=command.env, cwd=command.folder, **options)
    try:
        async with asyncio.timeout(PATIENCE):
            yield process
            if await process.wait():
                raise RuntimeError(f"{command.argv} ended with status {process.returncode}:\n{command.log()}")
    finally:
        for each in family(process.pid) if process.returncode is None else ():
            with suppress(psutil.NoSuchProcess):
                each.kill()
        await process.wait()


def family(pid: int) -> list[psutil.Process]:
    first = psutil.Process(pid)
    return [first, *first.children(recursive=True)]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """User and system time, with that of the children that each has waited for."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def pss_bytes(processes: Iterable[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total
