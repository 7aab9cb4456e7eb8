"""Sends SIGKILL at random to a run on three nodes and its trainer, then checks that nothing was lost or came twice.

    python -m benchmarks.chaos --kills 100 --seed 0

The seed fixes the order of the kinds, and where in the run each falls. What it interrupts depends on timing.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks import chaos_trainer
from benchmarks.known_run import KnownRun
from benchmarks.local_cluster import LocalCluster, kill, until
from rollout_farm.store.reader import open_run
from rollout_farm.testing.model_folder import write_model_folder

WEIGHTS = {
    "replica": 3,
    "inference actor": 1,
    "proxy": 4,
    "sandbox actor": 4,
    "shard writer": 4,
    "node": 2,
    "driver": 2,
    "trainer": 3,
}
LABELS = {"sandboxes": "yes"}
CONCURRENCY = 12
_GROUP_SIZE = 4
_LAST_TASKS = 4
"""No kill falls in the calls of so many tasks at the end, so that the run cannot finish before the last kill."""
_MOST_REPEATED, _MOST_UNCOUNTED = 0.05, 0.01


def chaos(cluster, nodes, root, model_folder, kills, seed, turns=30):
    """Each of the `nodes` has GPUs and `LABELS`, and may be killed. A broken promise raises AssertionError."""
    chance, started = random.Random(seed), time.monotonic()
    kinds = [*WEIGHTS, *chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=kills - len(WEIGHTS))]
    chance.shuffle(kinds)
    steps = -(-(kills + _LAST_TASKS) // chaos_trainer.GROUPS_PER_STEP)
    run = KnownRun(
        root,
        model_folder,
        cluster.env | {"RAY_API_SERVER_ADDRESS": cluster.dashboard},
        steps * chaos_trainer.GROUPS_PER_STEP,
        taskset={"cpus": [0.25]},
        engine_env={"TURNS": str(turns)},
        model={"replicas": 2, "args": ["--script", f"{root}/job/known_tasks.py:long_script"]},
        workers={"labels": LABELS},
        harnesses=[{"id": "bash"}],
        run={"group_size": _GROUP_SIZE, "concurrency": CONCURRENCY, "seed": seed},
        serve={"tasks": "requested", "steps": steps},
    )
    # With no --working-dir: a node that joins would unpack it anew under the others, as they share this disk.
    run.spawn("ray", "job", "submit", "--", "rollout-farm", "serve", str(run.folder / "config.toml"))
    trainer = _Trainer(run, steps)
    killer = _Killer(cluster, nodes, run, trainer, _GROUP_SIZE * turns)
    try:
        for number, kind in enumerate(kinds):
            killer.kill(kind, number + chance.random(), chance.random())
            print(f"{time.monotonic() - started:5.0f} s  kill {number + 1}: {kind}; {killer.calls} calls", flush=True)
        run.wait(seconds=900)
    except BaseException:
        cluster.sweep()
        raise
    finally:
        run.kill()
        trainer.kill()
    run.check()
    chaos_trainer.check(run.output, steps)
    try:
        until(lambda: not cluster.leftovers(), "the run's processes to end", 60)
    except TimeoutError:
        raise AssertionError(f"left behind: {cluster.leftovers()}") from None
    outcomes, summary = run.outcomes(), open_run(run.output).summary
    assert {outcome.receipt.calls for outcome in run.scored()} == {turns}, "a rollout has the wrong number of turns"
    return {
        "kills": dict(Counter(kinds)),
        "kills with sandboxes open": killer.mid_rollout,
        "rollouts": run.tasks * _GROUP_SIZE,
        "attempts begun": len(run.notes("attempts")),
        "failed attempts": dict(Counter(outcome.component for outcome in outcomes if outcome.status == "failed")),
        "resumed": summary["resumed"],
        "started afresh": summary["started_afresh"],
        "calls needed": run.tasks * _GROUP_SIZE * turns,
        "calls answered": killer.calls,
        "calls in spent": summary["spent"]["calls"],
        "median seconds from a driver's death to the next attempt": round(median(killer.restarts), 1),
        "median CPU-seconds of the processes started in that time": round(median(killer.restarts_cpu), 1),
        "tasks quarantined": run.log.count("a worker of its own"),
        "most attempts of a rollout": max(outcome.identity.attempt for outcome in outcomes),
        "steps": sum(len(commit.steps) for commit in run.commits()),
        "seconds": round(time.monotonic() - started),
    }


class _Killer:
    """Spreads the kills over the run by the engine's count of calls. Each falls while the engine is answering."""

    def __init__(self, cluster, nodes, run, trainer, calls_per_kill):
        self._cluster, self._nodes, self._run, self._trainer = cluster, nodes, run, trainer
        self._calls_per_kill, self._answered = calls_per_kill, run.control / "answered"
        self._answered.touch()
        self.mid_rollout, self.restarts, self.restarts_cpu = 0, [], []

    @property
    def calls(self):
        """How many the engine has answered, by its own count."""
        return self._answered.stat().st_size

    def kill(self, kind, place, pick):
        cluster, victim = self._cluster, self._choose(kind, place * self._calls_per_kill, pick)
        self.mid_rollout += any((cluster.home / "tmp").glob("rollout-farm.*"))
        if kind == "driver":
            self._kill_driver(victim)
        elif kind == "trainer":
            self._trainer.kill()
            self._trainer.start()
        elif kind == "node":
            cluster.kill_node(victim)
            self._run.hold()  # Nothing paces the run while the node starts.
            cluster.replace_node(victim)
            self._run.release()
        else:
            kill([victim])

    def _choose(self, kind, mark, pick):
        """Returns once the engine has answered `mark` calls, and has just been answering."""
        while True:
            victims = self._nodes if kind in ("node", "trainer") else self._processes(kind, mark)
            victim, mark = victims[int(pick * len(victims))], max(mark, self.calls + CONCURRENCY)
            self._run.until(lambda mark=mark: self.calls >= mark, "the engine to answer", 900)
            if victims is self._nodes or victim.is_running():  # It may have been idle, or died of an earlier kill.
                return victim

    def _kill_driver(self, driver):
        cluster, run = self._cluster, self._run
        actors, replicas = cluster.processes("sandbox actor") + cluster.processes("proxy"), cluster.processes("replica")
        earlier = set(cluster.processes())
        kill([driver])
        killed = time.monotonic()
        until(lambda: not any(each.is_running() for each in actors), "the actors to end with their driver")
        attempts = len(run.notes("attempts"))
        run.until(lambda: len(run.notes("attempts")) > attempts, "the new driver's rollouts", 900)
        self.restarts.append(time.monotonic() - killed)
        self.restarts_cpu.append(sum(map(_cpu_seconds, set(cluster.processes()) - earlier)))
        assert all(each.is_running() for each in replicas), "a replica has ended with its driver"

    def _processes(self, kind, mark):
        """The engine is held if the run passes `mark` while there is nothing to kill."""

        def found():
            if self.calls > mark + self._calls_per_kill:
                self._run.hold()
            return sorted(self._cluster.processes(kind), key=lambda each: each.pid)

        try:
            return self._run.until(found, f"a {kind} to kill", 900)
        finally:
            self._run.release()


def _cpu_seconds(process):
    """With those of its children that have ended."""
    with suppress(psutil.NoSuchProcess):
        return sum(process.cpu_times()[:4])
    return 0


class _Trainer:
    def __init__(self, run, steps):
        self._run, self._steps = run, steps
        (run.control / "trainer").mkdir()
        self.start()

    def start(self):
        arguments = [self._run.output, self._run.control / "trainer", str(self._steps)]
        with self._run.log_file.open("ab") as log:
            command = [sys.executable, "-m", chaos_trainer.__name__, *arguments]
            self._process = subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=log, stderr=log)

    def kill(self):
        status = self._process.poll()
        self._process.kill()
        self._process.wait()
        assert not status, f"the trainer ended by itself:\n{self._run.log[-6000:]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100, help=f"at least {len(WEIGHTS)}, one of each kind")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    with LocalCluster(jobs=True) as cluster:
        for name in "ab":
            cluster.add_node(name, cpus=2, gpus=2, labels=LABELS)
        model_folder = write_model_folder(cluster.home / "model")
        figures = chaos(cluster, "ab", cluster.home / "chaos", model_folder, flags.kills, flags.seed)
    print(json.dumps(figures, indent=2))
    needed, answered, spent = (figures[f"calls {which}"] for which in ("needed", "answered", "in spent"))
    repeated, uncounted = 1 - needed / answered, abs(1 - spent / answered)
    print(f"{repeated:.2%} of the calls were repeated, and spent is {uncounted:.2%} off the engine's count")
    sys.exit(repeated >= _MOST_REPEATED or uncounted > _MOST_UNCOUNTED)


if __name__ == "__main__":
    main()
