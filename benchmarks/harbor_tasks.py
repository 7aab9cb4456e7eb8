"""Runs a folder of Harbor tasks under `oracle` and `noop`, in each runtime and under Harbor's own runner.

    python -m benchmarks.harbor_tasks FOLDER --harbor PATH/TO/harbor

A task is right if every runner gives its solution 1 and doing nothing 0. The exit status is 1 if any task is not. All
runners use the engine that DOCKER_HOST names; Harbor's also needs `docker compose`.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from rollout_farm import open_run

RIGHT = {"oracle": 1, "noop": 0}
_HARBOR_AGENTS = {"oracle": "oracle", "noop": "nop"}


@dataclass(frozen=True)
class Result:
    task: str
    runner: str
    agent: str
    reward: float | None
    cause: str = ""
    """Why it has no reward, or else the end of what the tests printed."""

    @property
    def is_right(self) -> bool:
        return self.reward == RIGHT[self.agent]


def run_ours(runtime: str, flags: argparse.Namespace, folder: Path) -> Iterator[Result]:
    config = {
        "tasksets": [
            {"id": "harbor", "path": str(flags.folder), "include": flags.include, "force_build": flags.force_build}
        ],
        "harnesses": [{"id": agent} for agent in RIGHT],
        "runtime": {"id": runtime},
        "run": {"output": "run", "group_size": 1, "concurrency": flags.concurrency, "max_failed": 1},
    }
    (folder / "config.toml").write_text(tomli_w.dumps(config))
    log = _call([sys.executable, "-m", "rollout_farm", "eval", "config.toml", *flags.set], folder)
    run = open_run(folder / "run") if (folder / "run/summary.json").exists() else None
    if run is None or run.summary["state"] != "finished":
        raise SystemExit(f"the run in {runtime} did not finish:\n{log}")
    for outcome in run.outcomes(logs=True):
        cause = outcome.error or (outcome.blame and outcome.blame.evidence) or outcome.logs.get("verifier", "")[-300:]
        yield Result(outcome.identity.task_id, runtime, outcome.identity.harness, outcome.reward, cause)
    for task in run.summary["set_aside"]:
        if task["refused"]:
            yield from (
                Result(task["task_id"], runtime, agent, None, f"refused: {task['evidence']}") for agent in RIGHT
            )


def run_harbor(flags: argparse.Namespace, folder: Path) -> Iterator[Result]:
    for agent, theirs in _HARBOR_AGENTS.items():
        command = [flags.harbor, "run", "--path", flags.folder, "--agent", theirs, "--yes", "--quiet"]
        command += ["--jobs-dir", folder, "--job-name", agent, "--n-concurrent", str(flags.concurrency)]
        command += [f"--include-task-name={pattern}" for pattern in flags.include]
        log = _call([*command, *["--force-build"] * flags.force_build], folder, HARBOR_TELEMETRY="0")
        if not (trials := sorted(folder.glob(f"{agent}/*/result.json"))):
            raise SystemExit(f"nothing ran under Harbor:\n{log}")
        for path in trials:
            trial, output = json.loads(path.read_text()), path.parent / "verifier/test-stdout.txt"
            rewards = (trial.get("verifier_result") or {}).get("rewards") or {}
            reward = rewards.get("reward", sum(rewards.values()) / len(rewards)) if rewards else None
            cause = (trial.get("exception_info") or {}).get("exception_message")
            cause = cause or (output.read_text(errors="replace") if output.exists() else "")
            yield Result(Path(trial["task_id"]["path"]).name, "harbor", agent, reward, cause[-300:])


def _call(command: list[str | Path], folder: Path, **env: str) -> str:
    """The end of its output. Its status does not matter: failed tasks are what is being looked for."""
    with (folder / "log").open("ab") as log:
        subprocess.run(command, cwd=folder, env=os.environ | env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    return (folder / "log").read_text(errors="replace")[-3000:]


def report(results: list[Result], runners: list[str]) -> bool:
    """Print a row for each task, with the cause of each wrong result. True if there is none."""
    found: defaultdict[str, dict[tuple[str, str], Result]] = defaultdict(dict)
    for result in results:
        found[result.task][result.runner, result.agent] = result
    columns, width, right = [(runner, agent) for runner in runners for agent in RIGHT], max(map(len, found)), 0
    print(" " * width, *(f"{runner}/{agent}" for runner, agent in columns), sep="  ")
    for task, known in sorted(found.items()):
        row = [known.get(column) or Result(task, *column, None, "it was not run") for column in columns]
        rewards = ["-" if each.reward is None else f"{each.reward:g}" for each in row]
        cells = (reward.rjust(len("/".join(column))) for reward, column in zip(rewards, columns, strict=True))
        print(task.ljust(width), *cells, sep="  ")
        for each in row:
            if not each.is_right:
                print(f"    {each.runner}/{each.agent}: {' '.join(each.cause.split()):.400}")
        right += all(each.is_right for each in row)
    print(f"{right} of {len(found)} tasks give oracle 1 and noop 0 under {', '.join(runners)}")
    return right == len(found)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.harbor_tasks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=lambda text: Path(text).resolve(), help="a folder of tasks")
    parser.add_argument("--include", nargs="+", default=[], metavar="PATTERN", help="only the tasks of these names")
    parser.add_argument("--runtimes", nargs="*", default=["docker", "bubblewrap"], metavar="ID", help="default: both")
    parser.add_argument("--harbor", type=lambda text: Path(text).absolute(), metavar="PATH", help="Harbor's program")
    parser.add_argument("--force-build", action="store_true", help="build each Dockerfile in place of `docker_image`")
    parser.add_argument("--concurrency", type=int, default=2, metavar="N")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further keys of our config")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="where the runs are kept")
    flags = parser.parse_args(arguments)
    if not flags.folder.is_dir():
        parser.error(f"{flags.folder} is not a folder")
    if flags.harbor and not flags.harbor.is_file():
        parser.error(f"{flags.harbor} is not a file; give the path of the program `harbor`")
    if not (runners := [*dict.fromkeys(flags.runtimes), *["harbor"] * bool(flags.harbor)]):
        parser.error("give a runtime, or --harbor")

    flags.out.mkdir(parents=True, exist_ok=True)
    out, results = Path(tempfile.mkdtemp(prefix="harbor-tasks-", dir=flags.out)).resolve(), []
    for runner in runners:
        (folder := out / runner).mkdir()
        print(f"running under {runner}, into {folder}", flush=True)
        results += run_harbor(flags, folder) if runner == "harbor" else run_ours(runner, flags, folder)
        (out / "results.json").write_text(json.dumps(list(map(dataclasses.asdict, results)), indent=2) + "\n")
    return int(not report(results, runners))


if __name__ == "__main__":
    sys.exit(main())
