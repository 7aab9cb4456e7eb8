"""The files and commands of docs/tutorial.md, as they stand on the page.

Ray, Docker, the agent, the trainer and the job submission are real. To be quick and offline, the tests change this:

- `[model]` is SmolLM2 in part 1. Elsewhere it is analyst.py, and the trainer's network is a tiny random one.
- Each taskset has a `limit` of 2 tasks, and training takes one step of two groups.
- The install is left out, and `debian:bookworm-slim` is the tests' stand-in for that image.
"""

import os
import re
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import tomli_w

from rollout_farm import open_run
from rollout_farm.config.config import Config
from rollout_farm.config.source import read_source
from rollout_farm.farm.overlap import refuse_overlap
from rollout_farm.testing import write_model_folder
from tests.docs.page import DOCS, blocks, save
from tests.fixtures.agents import installed

PAGE = (DOCS / "tutorial.md").read_text()


def scripted(folder):
    engine = [sys.executable, "-m", "rollout_farm.testing.engine"]
    script = f"{Path(__file__).with_name('analyst.py')}:script"
    return {"name": str(folder), "engine": "vllm", "gpus": 0, "executable": engine, "args": ["--script", script]}


def shrink(file, model):
    config = tomllib.loads(file.read_text())
    config["model"] |= model
    for taskset in (*config["tasksets"], *config.get("held_out", ())):
        taskset["limit"] = 2
    if "serve" in config:
        config["serve"]["steps"], config["shards"]["groups_per_step"] = 1, 2
    file.write_text(tomli_w.dumps(config))


def follow(part, folder, model, env=None):
    """Runs the commands of a part, each with the files as they are by then, and gives what each block printed."""
    section = re.search(rf"^## {part}\. .*?(?=^## )", PAGE, re.MULTILINE | re.DOTALL)
    local = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
    env = env or local | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{local['PATH']}"}
    printed = []
    for found in re.finditer(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", section[0], re.MULTILINE | re.DOTALL):
        save(PAGE[: section.start() + found.start()], folder)
        for file in folder.glob("*.toml"):
            shrink(file, model)
        printed.append(shell(found[1], folder, env))
        for heading in re.findall(r"^taskset .*", found[2] or "", re.MULTILINE):
            assert " ".join(heading.split()) in " ".join(printed[-1].split()), "the page's table is out of date"
    return printed


def shell(commands, folder, env):
    with (folder.parent / "log").open("w+") as log:
        options = {"cwd": folder, "env": env, "stdout": log, "stderr": log, "start_new_session": True}
        with subprocess.Popen(["bash", "-ec", commands], **options) as process:
            try:
                process.wait(600)
            finally:
                with suppress(ProcessLookupError):  # A `serve` whose trainer failed would wait for an hour.
                    os.killpg(process.pid, signal.SIGTERM)
        log.seek(0)
        said = log.read()
    assert process.returncode == 0, said
    return said


def rewards_follow_the_tool(run):
    """The script reports what the tool said, or else that it lost count. Only the first is right."""
    pairs = {("database says" in run.trace(each).last_reply, each.reward) for each in run.outcomes()}
    return pairs == {(True, 1), (False, 0)}


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop").mkdir()
    return tmp_path / "shop"


def test_the_configs_are_valid_at_their_full_size_and_hold_their_tasks_out(shop):
    save(PAGE, shop)
    configs = {file.stem: Config.load(read_source(file, ["run.output=unused"])) for file in shop.glob("*.toml")}
    assert configs.keys() == {"farm", "agent", "train", "cluster"}
    refuse_overlap(configs["train"])


@pytest.mark.heavy
def test_a_real_model_is_evaluated(shop, local_smollm):
    (said,) = follow(1, shop, local_smollm.attached)
    run = open_run(shop / "runs/reading")
    assert (run.summary["scored"], run.summary["failed"]) == (8, 0) and f"{run.summary['mean_reward']:.3f}" in said
    assert all(run.trace(each).last_reply for each in run.outcomes())


@pytest.mark.heavy
def test_try_shows_the_flaw_in_the_tool_and_the_mended_one_works(shop, model_folder):
    tried, _ = follow(3, shop, scripted(model_folder))
    (shown,) = (code for language, code in blocks(PAGE) if code.startswith("task shop-0"))
    for line in shown.splitlines():
        if line.startswith(("task ", "[", "reward ", "total ")) or "OperationalError" in line:
            assert line in tried
    run = open_run(shop / "runs/database")
    assert run.summary["scored"] == 8 and rewards_follow_the_tool(run)


@pytest.mark.heavy
def test_a_real_agent_does_the_task_in_a_container(shop, model_folder, base_image):
    installed("mini-swe-agent")
    _, evaluated = follow(4, shop, scripted(model_folder))
    (sound,) = shop.glob("runs/*/sound-Container.jsonl")
    assert len(sound.read_text().splitlines()) == 2
    run = open_run(shop / "runs/agent")
    assert [(each.reward, run.trace(each).num_turns) for each in run.outcomes()] == [(1, 2), (1, 2)], evaluated


@pytest.mark.heavy
def test_training_makes_the_better_rollouts_likelier_and_the_farm_takes_the_weights(shop, tmp_path):
    import torch
    import transformers

    folder = write_model_folder(tmp_path / "tiny")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    before = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1600, eos_token_id=ends, **sizes))
    before.save_pretrained(folder)

    follow(5, shop, scripted(folder))
    run = open_run(shop / "runs/train")
    assert run.summary["state"] == "finished" and [each["version"] for each in run.summary["held_out"]] == [0, 1]

    @torch.no_grad()
    def objective(model):
        total = 0
        for sample in run.samples(0).to_pylist():
            ids, mask = torch.tensor(sample["token_ids"]), torch.tensor(sample["loss_mask"])
            logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            total += sample["advantage"] * logprobs[mask[1:].bool()].sum()
        return total

    after = transformers.AutoModelForCausalLM.from_pretrained(shop / "runs/weights-1")
    assert objective(after.double()) > objective(before.double())


@pytest.mark.heavy
@pytest.mark.usefixtures("on_cluster")  # It fails the test if a process is left behind.
def test_the_job_is_rehearsed_and_run_on_a_cluster(shop, tmp_path, model_folder, cluster):
    (shop / "runs").mkdir()
    with (shop / "runs/weights").open("wb") as file:
        file.truncate(2**30)  # More than Ray would send.
    env = cluster.env | {"RAY_API_SERVER_ADDRESS": cluster.dashboard, "SHARED": str(tmp_path / "shared")}
    submitted, status = follow(6, shop, scripted(model_folder), env)
    assert submitted.count("' succeeded") == 2 and "finished" in status
    run = open_run(tmp_path / "shared/shop")
    assert run.samples().num_rows == 16 and rewards_follow_the_tool(run)
