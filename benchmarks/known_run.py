"""A user's folder with the tasks of known_tasks.py, the commands that run it, and the check of what they stored."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import tomli_w

from benchmarks import known_tasks
from benchmarks.local_cluster import until
from rollout_farm.store.audit import audit
from rollout_farm.store.commits import Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.reader import open_run


class KnownRun:
    """`sections` are merged into the config's, but for a model with a `base_url`. `env` is the driver's."""

    def __init__(self, root, model_folder, env, tasks, taskset=None, engine_env=None, **sections):
        self.folder, self.control, self.log_file = root / "job", root / "control", root / "log"
        self.env, self.tasks, self.driver = env, tasks, None
        self.folder.mkdir(parents=True)
        self.control.mkdir()
        shutil.copy(known_tasks.__file__, self.folder)
        config = {
            "model": {
                "name": str(model_folder),
                "engine": "vllm",
                "executable": [sys.executable, "-m", "rollout_farm.testing.engine"],
                "args": ["--script", f"{self.folder}/known_tasks.py:script"],
                "env": {"CONTROL": str(self.control), **(engine_env or {})},
            },
            "run": {"output": str(root / "output"), "group_size": 2, "concurrency": 8},
            "shards": {"groups_per_step": 2, "ranks": 2},
            "runtime": {"id": "subprocess"},
        }
        config["tasksets"] = [{"id": "known_tasks.py:Known", "count": tasks, "control": str(self.control)}]
        config["tasksets"][0] |= taskset or {}
        for name, values in sections.items():
            config[name] = (
                config.get(name, {}) | values if isinstance(values, dict) and "base_url" not in values else values
            )
        (self.folder / "config.toml").write_text(tomli_w.dumps(config))
        self.output, self.group_size = config["run"]["output"], config["run"]["group_size"]

    def start(self, *overrides, command="generate"):
        self.spawn("rollout-farm", command, "config.toml", *overrides)

    def spawn(self, program, *arguments, env=None):
        with self.log_file.open("ab") as log:
            self.driver = subprocess.Popen(
                [shutil.which(program, path=Path(sys.executable).parent) or program, *arguments],
                cwd=self.folder,
                env=env or self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait(self, status=0, seconds=400):
        try:
            found = self.driver.wait(seconds)
        except subprocess.TimeoutExpired:
            found = "nothing"
        assert found == status, f"the command ended with {found}, not {status}:\n{self.log[-6000:]}"

    def until(self, condition, what, seconds=240):
        """Fails at once if the command ends first."""

        def checked():
            status, value = self.driver.poll(), condition()
            assert value or status is None, f"the command ended with {status} before {what}:\n{self.log[-6000:]}"
            return value

        try:
            return until(checked, what, seconds)
        except TimeoutError as error:
            raise TimeoutError(f"{error}:\n{self.log[-6000:]}") from None

    def kill(self):
        if self.driver:
            self.driver.kill()
            self.driver.wait()

    def hold(self, *tasks):
        """Have the engine answer no call of these tasks, or of any. "second" names each rollout's second turn."""
        for name in [f"hold-{task}" for task in tasks] or ["hold"]:
            (self.control / name).touch()

    def release(self):
        for file in self.control.glob("hold*"):
            file.unlink()

    def notes(self, log):
        """The "attempts" or the engine's "calls" so far."""
        file = self.control / log
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def commits(self):
        return list(Journal(RunFolder(self.output)).read())

    def outcomes(self):
        """Of every committed attempt."""
        return list(open_run(self.output).outcomes("all")) if next(Journal(RunFolder(self.output)).read(), 0) else []

    def scored(self):
        return [outcome for outcome in self.outcomes() if outcome.status == "scored"]

    def samples(self):
        """What a trainer gets, apart from the order and the ids of attempts."""
        columns = ["rollout_id", "token_ids", "loss_mask", "logprobs", "reward", "advantage"]
        return sorted(open_run(self.output).samples(columns=columns).to_pylist(), key=lambda row: row["rollout_id"])

    def check(self):
        """Each planned rollout is scored once and sharded once, in a whole group, with the reward that it deserves."""
        run, outcomes = open_run(self.output), self.outcomes()
        planned = {str(number): self.group_size for number in range(self.tasks)}
        scored = [outcome for outcome in outcomes if outcome.status == "scored"]
        assert Counter(outcome.identity.task_id for outcome in scored) == planned, "a rollout is missing or is twice"
        assert len({outcome.identity.rollout_id for outcome in scored}) == len(scored), "a rollout is scored twice"
        for outcome in outcomes:
            deserved = known_tasks.reward_of(int(outcome.identity.task_id)) if outcome.status == "scored" else None
            assert outcome.reward == deserved, f"a wrong reward: {outcome}"
        samples = run.samples(columns=["trace_id", "task_id", "step", "group_size", "reward"]).to_pylist()
        assert sorted(row["trace_id"] for row in samples) == sorted(outcome.identity.trace_id for outcome in scored)
        assert len({(row["task_id"], row["step"]) for row in samples}) == self.tasks, "a group is split over steps"
        for row in samples:
            assert (row["group_size"], row["reward"]) == (self.group_size, known_tasks.reward_of(int(row["task_id"])))
        assert [run.summary[key] for key in ("state", "scored", "failed")] == ["finished", len(scored), 0]
        assert audit(run).problems == []
