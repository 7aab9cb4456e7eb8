"""verl itself, in an environment of its own, with its FSDP engine on the CPU."""

import asyncio
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tomli_w

from rollout_farm.store.audit import audit
from tests.fixtures.served import TASKS
from tests.needs import TOOLS, need
from tests.trainers.played import Farm

pytestmark = pytest.mark.heavy
PYTHON = TOOLS / "verl/bin/python"
SMALL = """
    data.train_batch_size=2 data.dataloader_num_workers=0 data.seed=1
    actor_rollout_ref.rollout.n=4 actor_rollout_ref.rollout.agent.num_workers=1
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8
    actor_rollout_ref.actor.ppo_mini_batch_size=2 actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8
    actor_rollout_ref.actor.optim.lr=0.01 actor_rollout_ref.actor.strategy=fsdp2
    actor_rollout_ref.actor.use_torch_compile=False actor_rollout_ref.actor.fsdp_config.use_torch_compile=False
    actor_rollout_ref.model.use_remove_padding=False +actor_rollout_ref.model.override_config.attn_implementation=sdpa
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    algorithm.rollout_correction.rollout_is=token
    trainer.device=cpu trainer.n_gpus_per_node=1 trainer.total_epochs=1 trainer.logger=[file]
    ray_kwargs.ray_init.num_cpus=8 +ray_kwargs.ray_init.num_gpus=1 +ray_kwargs.ray_init.include_dashboard=False
    +ray_kwargs.ray_init.address=local +ray_kwargs.ray_init.object_store_memory=100000000
"""
TWICE = """
class Twice(Sums):
    async def conduct(self, attempt):
        if attempt.task.id == "add-2":
            await attempt.run_agent("What is 1 + 1?")
        await attempt.run_agent(attempt.task.prompt)
"""


@pytest.fixture
def verl(tmp_path):
    need(PYTHON.exists(), "verl: run .ci/install-trainers")
    env = os.environ | {
        "PYTHONPATH": f"{Path(__file__).parents[2]}:{Path(__file__).parent}",
        "VERL_USE_EXTERNAL_MODULES": "verl_on_cpu",
        "VERL_ENGINE_DEVICE": "cuda",
        "VERL_FILE_LOGGER_PATH": str(tmp_path / "metrics.jsonl"),
        "TORCHDYNAMO_DISABLE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_worker_register_timeout_seconds": "300",
        # Its sockets need a short path.
        "RAY_TMPDIR": tempfile.mkdtemp(),
    }

    def run(*overrides):
        command = [PYTHON, "-m", "rollout_farm.trainers.verl", *SMALL.split(), *overrides]
        return subprocess.run(command, cwd=tmp_path, env=env, text=True, capture_output=True, timeout=900)

    yield run
    shutil.rmtree(env["RAY_TMPDIR"], ignore_errors=True)


@pytest.mark.timeout(1000)
async def test_verl_trains_two_steps_on_its_own_prompts_and_its_weights_come_back(served, verl, tiny_llama, tmp_path):
    from safetensors.torch import load_file

    rows = [(4, None), (5, None), (2, "add-2"), (6, "add-6")]
    table = [
        {
            "prompt": [{"role": "user", "content": f"What is {n} and {n} again?"}],
            "data_source": "sums",
            "reward_model": {"ground_truth": str(2 * n)},
            "extra_info": {"task_id": id},
        }
        for n, id in rows
    ]
    pq.write_table(pa.Table.from_pylist(table), tmp_path / "train.parquet")
    calls = defaultdict(itertools.count)

    def every_other_is_wrong(prompt):
        n = int(found[1]) if (found := re.search(r"What is (\d+)", prompt.text)) else 0
        return str(2 * n + next(calls[prompt.text]) % 2)

    served.engine.script = every_other_is_wrong
    (tmp_path / "tasks.py").write_text(TASKS + TWICE)
    served.config["tasksets"], served.config["run"]["group_size"] = [{"id": "tasks.py:Twice"}], 2
    (tmp_path / "farm.toml").write_text(tomli_w.dumps(served.config))
    overrides = ["+farm.run=run", "data.train_files=train.parquet", f"actor_rollout_ref.model.path={tiny_llama}"]
    with subprocess.Popen([Path(sys.executable).with_name("rollout-farm"), "serve", "farm.toml"], cwd=tmp_path) as farm:  # noqa: ASYNC220
        try:
            # As if verl had drawn other prompts, and died.
            await asyncio.to_thread(served.feed().request, 0, ["add-1"])
            done = await asyncio.to_thread(verl, *overrides)
        finally:
            farm.terminate()
            await asyncio.to_thread(farm.wait)
    assert done.returncode == 0, done.stderr[-9000:]

    feed = served.feed(None)
    steps = [feed.step(number).requested() for number in range(2)]
    groups = {group.task_id: group for step in steps for group in step}
    assert [len(step) for step in steps] == [2, 2] and len(groups) == 4 and {"add-2", "add-6"} < groups.keys()
    assert {len(group.rollouts) for group in groups.values()} == {4}
    assert sorted(group.rollouts.count([]) for group in groups.values()) == [0, 0, 0, 2]
    assert [len(rollout) for rollout in groups["add-2"].rollouts] == [2] * 4
    metrics = [json.loads(line)["data"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    for number, (step, logged) in enumerate(zip(steps, metrics, strict=True)):
        samples = [sample for group in step for rollout in group.rollouts for sample in rollout]
        assert {sample["policy_start"] for sample in samples} == {number}
        assert logged["critic/score/mean"] == pytest.approx(sum(each["reward"] for each in samples) / len(samples))
        assert logged["critic/advantages/max"] == pytest.approx(max(each["advantage"] for each in samples))
        assert logged["actor/grad_norm"] > 0
    folders = list(dict.fromkeys(map(Path, served.engine.reloads)))
    assert [folder.name for folder in folders] == ["version-0", "version-1", "version-2"]
    first, second, third = (load_file(next(each.glob("*.safetensors")))["lm_head.weight"] for each in folders)
    assert first.equal(load_file(tiny_llama / "model.safetensors")["lm_head.weight"])
    assert not first.equal(second) and not second.equal(third)
    assert (await asyncio.to_thread(audit, feed.run)).ok


def test_one_error_names_every_setting_of_verls_that_would_train_wrongly(verl, folder):
    Farm(folder)
    wrong = ["algorithm.adv_estimator=rloo", "trainer.test_freq=5", "actor_rollout_ref.model.lora_rank=8"]
    done = verl("+farm.run=run", *wrong)
    assert done.returncode == 1
    for words in ('serve.tasks = "requested"', "farm's [advantages]", "[[held_out]]", "lora.merge=True"):
        assert words in done.stderr.splitlines()[-1]
