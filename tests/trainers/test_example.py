import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import read_source
from rollout_farm.store.audit import audit
from rollout_farm.store.reader import open_run

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_grpo.py"


def train(folder, *overrides):
    command, env = [sys.executable, EXAMPLE, *overrides], os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_the_examples_held_out_sums_share_no_pair_of_operands_with_its_training_sums():
    config = Config.load(read_source(EXAMPLE.with_suffix(".toml")))
    trained, held_out = (
        {frozenset(re.findall(r"\d+", task.prompt)) for task in taskset.tasks()}
        for taskset in (*config.tasksets, *config.held_out)
    )
    assert trained and held_out and not trained & held_out


@pytest.mark.heavy
def test_two_ranks_train_two_steps_and_the_second_is_sampled_from_the_first_ones_weights(smollm, tmp_path):
    small = ["run.group_size=4", "shards.groups_per_step=3", "held_out.count=4", f"model.name={smollm}"]
    done = train(tmp_path, "serve.steps=2", "serve.max_staleness=0", "shards.ranks=2", "serve.tasks=requested", *small)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.fullmatch(r"held-out reward: [\d.]+ -> [\d.]+", done.stdout.splitlines()[-1])

    (folder,) = (tmp_path / "runs").iterdir()
    run = open_run(folder / "run")
    assert [run.ranks(step) for step in run.steps] == [2, 2]
    assert [set(run.samples(step)["policy_start"].to_pylist()) for step in run.steps] == [{0}, {1}]
    assert [point["version"] for point in run.summary["held_out"]] == [0, 2]
    assert audit(run).ok
    asked = [set(line.split(", ")) for line in re.findall(r"asking for (.*)", done.stdout)]
    assert [set(run.samples(step)["task_id"].to_pylist()) for step in run.steps] == asked
    # With these advantages the weights moved, so the trainer's logprobs match only if the engine took them.
    assert any(run.samples(0)["advantage"].to_pylist())
    drifts = [float(drift) for drift in re.findall(r"logprob drift ([\d.]+)", done.stdout)]
    assert len(drifts) == 2 and max(drifts) < 0.002
