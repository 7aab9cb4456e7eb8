"""Trains a small model with GRPO against `rollout-farm serve`, on the CPU.

    python examples/train_grpo.py [KEY=VALUE ...]

It starts the farm on train_grpo.toml, with any overrides, and one trainer process for each of `shards.ranks`.
With `serve.tasks=requested`, the trainer chooses its own tasks: see curriculum.py.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from curriculum import Curriculum

import rollout_farm as rf

LEARNING_RATE = 1e-5
MICRO_BATCH_TOKENS = 512
MAX_RATIO = 2.0


def summed_loss(model, batch):
    """Policy gradient, weighted by how much likelier each token is now than under the weights that sampled it."""
    at = batch["loss_mask"][0].nonzero()[:, 0]
    # Position i describes token i, which the logits at i - 1 predict. Packed samples are told apart by position_ids.
    output = model(batch["input_ids"], position_ids=batch["position_ids"], logits_to_keep=at - 1, use_cache=False)
    logprobs = rf.sampled_logprobs(output.logits[0], batch, at)
    drift = logprobs.detach() - batch["logprobs"][0, at]
    loss = -drift.exp().clamp(max=MAX_RATIO) * batch["advantages"][0, at] * logprobs
    if "rl_weights" in batch:
        loss = loss * batch["rl_weights"][0, at]
    return loss.sum(), drift.abs().sum()


def train(rank, folder):
    feed = rf.Feed(folder / "run", rank)
    # The engine computes at the same time, on the other half of the cores.
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // (2 * feed.ranks)))
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", (folder / "ranks").as_uri(), rank=rank, world_size=feed.ranks)
    model = transformers.AutoModelForCausalLM.from_pretrained(feed.run.config["model"]["name"], dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0.0, fused=True)
    curriculum = Curriculum(feed) if rank == 0 and feed.run.config["serve"]["tasks"] == "requested" else None

    for step in feed.steps():
        if curriculum:
            curriculum.learn_from(step)
        batches, drift = step.micro_batches(MICRO_BATCH_TOKENS), torch.zeros(())
        for batch in batches:
            loss, batch_drift = summed_loss(model, batch)
            (loss / batches.loss_tokens).backward()
            drift += batch_drift / batches.loss_tokens
        for tensor in (drift, *(parameter.grad for parameter in model.parameters())):
            dist.all_reduce(tensor)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        if rank == 0:
            rewards = feed.run.samples(step.number, columns=["reward"])["reward"].to_numpy()
            print(f"step {step.number}: reward {rewards.mean():.3f}, logprob drift {drift:.4f}", flush=True)
            version = step.number + 1
            model.save_pretrained(folder / f"weights-{version}")
            feed.publish(version, folder / f"weights-{version}")
            # Only now may the older weights go: until this moment, a restarted engine would have loaded them.
            shutil.rmtree(folder / f"weights-{version - 1}", ignore_errors=True)
    dist.destroy_process_group()


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    Path("runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="grpo-", dir="runs")).absolute()
    config = Path(__file__).with_suffix(".toml")
    serve = [sys.executable, "-m", "rollout_farm", "serve", config, *sys.argv[1:], f"run.output={folder / 'run'}"]
    print(f"the run, the weights and farm.log go to {folder}", flush=True)

    with (folder / "farm.log").open("w") as log, subprocess.Popen(serve, stdout=log, stderr=log) as farm:
        try:
            while not (folder / "run" / "run.json").exists() and farm.poll() is None:
                time.sleep(0.2)
            if farm.poll() is None:
                feed = rf.Feed(folder / "run")
                torch.multiprocessing.spawn(train, (folder,), nprocs=feed.ranks, daemon=True)
                farm.wait(timeout=1800)  # It ends once it has evaluated the last weights.
        finally:
            farm.terminate()
    if farm.returncode:
        sys.exit((folder / "farm.log").read_text()[-2000:])

    curve = feed.run.summary["held_out"]
    for point in curve:
        print(f"version {point['version']}: {point['mean_reward']:.3f} on {point['scored']} held-out tasks")
    print(f"held-out reward: {curve[0]['mean_reward']:.3f} -> {curve[-1]['mean_reward']:.3f}")


if __name__ == "__main__":
    main()
