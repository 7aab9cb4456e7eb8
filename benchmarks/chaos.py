"""Sends SIGKILL at random to a run on three nodes and its trainer, then checks that nothing was lost or came twice.

    python -m benchmarks.chaos --kills 100 --seed 0

The seed fixes the order of the kinds and the pauses. What a kill interrupts depends on the machine's timing.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks import chaos_trainer
from benchmarks.known_run import KnownRun
from benchmarks.local_cluster import LocalCluster, kill, until
from rollout_farm.store.commits import Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.scores import read_outcomes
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
_GROUP_SIZE = 4
_TASKS_PER_KILL = 4
_KILLS_WITHOUT_PROGRESS = 2


def chaos(cluster, nodes, root, model_folder, kills, seed):
    """Each of the `nodes` has GPUs and `LABELS`, and may be killed. A broken promise raises AssertionError."""
    chance, started = random.Random(seed), time.monotonic()
    kinds = [*WEIGHTS, *chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=kills - len(WEIGHTS))]
    chance.shuffle(kinds)
    tasks = _TASKS_PER_KILL * kills + 8
    steps = tasks // chaos_trainer.GROUPS_PER_STEP
    run = KnownRun(
        root,
        model_folder,
        cluster.env | {"RAY_ADDRESS": cluster.address},
        tasks,
        taskset={"cpus": [0.25]},
        engine_env={"COMMAND": "sleep 1"},
        model={"replicas": 2},
        workers={"labels": LABELS},
        harnesses=[{"id": "bash"}],
        run={"group_size": _GROUP_SIZE, "concurrency": 12, "attempts": kills + 1, "seed": seed},
        serve={"tasks": "requested", "steps": steps},
    )
    pacer, mid_rollout = _Pacer(run, kills), 0
    run.start(command="serve")
    trainer = _Trainer(run, steps)
    try:
        for number, kind in enumerate(kinds):
            pause, pick = chance.uniform(0, 2), chance.random()
            pacer.let_it_work(number, pause)
            mid_rollout += _kill_one(cluster, nodes, run, trainer, kind, pick)
            print(f"{time.monotonic() - started:5.0f} s  kill {number + 1}: {kind}; {pacer.scored} scored", flush=True)
        run.release()
        run.wait(seconds=900)
    finally:
        run.kill()
        trainer.kill()
    run.check()
    chaos_trainer.check(run.output, steps)
    try:
        until(lambda: not cluster.leftovers(), "the run's processes to end", 60)
    except TimeoutError:
        raise AssertionError(f"left behind: {cluster.leftovers()}") from None
    outcomes = run.outcomes()
    return {
        "kills": dict(Counter(kinds)),
        "kills with sandboxes open": mid_rollout,
        "rollouts": run.tasks * _GROUP_SIZE,
        "attempts begun": len(run.notes("attempts")),
        "failed attempts": dict(Counter(outcome.component for outcome in outcomes if outcome.status == "failed")),
        "tasks quarantined": run.log.count("a worker of its own"),
        "most attempts of a rollout": max(outcome.identity.attempt for outcome in outcomes),
        "steps": sum(len(commit.steps) for commit in run.commits()),
        "seconds": round(time.monotonic() - started),
    }


def _kill_one(cluster, nodes, run, trainer, kind, pick):
    """Says whether sandboxes were open."""

    def sandboxes_are_open():
        return any((cluster.home / "tmp").glob("rollout-farm.*"))

    if kind == "driver":  # So that even a short run has a kill that interrupts work.
        run.until(sandboxes_are_open, "a sandbox")
    if kind in ("driver", "node", "trainer"):
        victims = nodes
    else:
        victims = run.until(lambda: sorted(cluster.processes(kind), key=lambda each: each.pid), f"a {kind} to kill")
    victim, busy = victims[int(pick * len(victims))], sandboxes_are_open()
    if kind == "driver":
        run.kill()
        until(lambda: not cluster.processes("sandbox actor"), "the actors to end with their driver")
        run.start(command="serve")
    elif kind == "trainer":
        trainer.kill()
        trainer.start()
    elif kind == "node":
        cluster.kill_node(victim)
        cluster.replace_node(victim)
    else:
        kill([victim])
    return busy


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


class _Pacer:
    """Spreads the kills over the whole run: they wait for progress, and the engine is held if the run gets ahead."""

    def __init__(self, run, kills):
        self.scored = 0
        self._run, self._kills, self._folder = run, kills, RunFolder(run.output)
        self._journal = Journal(self._folder)
        self._driver, self._progress = None, (0, 0)

    def let_it_work(self, kills_done, seconds):
        run, (at_kill, scored) = self._run, self._progress

        def pacing_until(condition, what):
            run.until(lambda: condition(self._ahead(kills_done)), what, 600)

        # A replica that dies before any has served ends the command, as it does when the model cannot load.
        if run.driver is not self._driver:
            self._driver, attempts = run.driver, len(run.notes("attempts"))
            pacing_until(lambda _: len(run.notes("attempts")) > attempts, "the new driver's rollouts")
        if kills_done - at_kill >= _KILLS_WITHOUT_PROGRESS:
            pacing_until(lambda ahead: ahead or self.scored > scored, "progress")
            self._progress = (kills_done, self.scored)
        end = time.monotonic() + seconds
        pacing_until(lambda _: time.monotonic() > end, "the next kill")

    def _ahead(self, kills_done):
        for commit in self._journal.read():
            outcomes = [outcome for file in commit.scores for outcome in read_outcomes(self._folder, file)]
            self.scored += sum(outcome.status == "scored" for outcome in outcomes)
        ahead = self.scored >= (kills_done + 1) * _TASKS_PER_KILL * _GROUP_SIZE
        (self._run.hold if ahead else self._run.release)()
        return ahead


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100, help=f"at least {len(WEIGHTS)}, one of each kind")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    with LocalCluster() as cluster:
        for name in "ab":
            cluster.add_node(name, cpus=2, gpus=2, labels=LABELS)
        model_folder = write_model_folder(cluster.home / "model")
        figures = chaos(cluster, "ab", cluster.home / "chaos", model_folder, flags.kills, flags.seed)
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
