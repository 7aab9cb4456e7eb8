"""Checks the engine model against real vLLM on a CPU: fit its five costs on some loads, and predict others.

    python -m benchmarks.simulator.against_vllm

It needs .ci/install-vllm and .ci/install-models. Time is the CPU time of vLLM's engine processes, which compute on one
thread, so that other work on the machine counts for little.
"""

import argparse
import asyncio
import json
import os
import random
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp
import numpy as np
import psutil

from benchmarks.simulator.engine import Costs, Engine, Hardware, Request
from rollout_farm.engines import wire
from rollout_farm.engines.replica import Replica
from rollout_farm.engines.settings import Model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BLOCKS, _BLOCK_TOKENS = 64, 32
# vLLM keeps one block for itself. A request's last block is half empty on average, which the model leaves out.
_CPU = Hardware((_BLOCKS - 1) * _BLOCK_TOKENS, _BLOCK_TOKENS, 256, 16, Costs(0.03, 1e-3, 5e-3, 1e-6, 1e-7))


@dataclass(frozen=True)
class Load:
    """Agents that call again as soon as they have a reply."""

    name: str
    agents: int
    prompt: int
    reply: int
    turns: int = 1
    result: int = 0
    group_size: int = 1

    def replies(self, agent):
        """From half of `reply` to one and a half, so that agents fall out of step."""
        chance = random.Random(f"{self.name}/{agent}")
        return [round(self.reply * chance.uniform(0.5, 1.5)) for _ in range(self.turns)]


FITTED = [
    Load("one short", 1, 8, 40),
    Load("four short", 4, 8, 24),
    Load("sixteen short", 16, 8, 12),
    Load("short prompts", 8, 60, 2),
    Load("one long prompt", 1, 900, 2),
    Load("a group on a long prompt", 12, 770, 16, group_size=12),
]
PREDICTED = [
    Load("one agent, 5 turns", 1, 150, 8, turns=5, result=50),
    Load("2 groups of 4, 3 turns", 8, 130, 8, turns=3, result=30, group_size=4),
    Load("more than a batch", 24, 16, 10),
    Load("5 agents that fit the cache", 5, 180, 6, turns=3, result=30),
    Load("10 agents that overflow it", 10, 200, 6, turns=3, result=30),
]


def modelled(load, hardware):
    """The engine after it has served `load`."""
    engine, replies = Engine(hardware), {agent: load.replies(agent) for agent in range(load.agents)}

    def call(agent, tokens, now):
        engine.submit(Request(agent, f"{agent // load.group_size}", load.prompt, tokens, replies[agent].pop(0)), now)

    for agent in replies:
        call(agent, load.prompt, 0)
    while engine.running or engine.waiting:
        now = engine.due
        for request in engine.advance():
            if replies[request.conversation]:
                call(request.conversation, request.tokens + load.result, now)
    return engine


async def _served(load, url, http):
    """The share of prompt tokens that vLLM found in its cache."""
    usages = []

    def text(key, count):
        return random.Random(f"{load.name}/{key}").choices(range(1000, 40_000), k=count)

    async def agent(number):
        ids = text(number // load.group_size, load.prompt)
        for turn, reply in enumerate(load.replies(number)):
            body = {"token_ids": ids, "sampling_params": {"max_tokens": reply, "ignore_eos": True, "logprobs": 0}}
            async with http.post(url + wire.GENERATE, json=body, raise_for_status=True) as response:
                answer = await response.json()
            usages.append(answer["usage"])
            ids = ids + answer["choices"][0]["token_ids"] + text(f"{number}/{turn}", load.result)

    await asyncio.gather(*map(agent, range(load.agents)))
    cached = sum((usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)


def _engine_seconds():
    engines = [each for each in psutil.Process().children(recursive=True) if each.name().startswith("VLLM::")]
    return sum(sum(each.cpu_times()[:2]) for each in engines)


async def measure():
    from huggingface_hub import snapshot_download

    tools = Path(os.environ.get("ROLLOUT_FARM_TEST_TOOLS") or Path.home() / ".cache/rollout-farm-tests")
    flags = {"max-num-seqs": _CPU.batch_requests, "max-num-batched-tokens": _CPU.batch_tokens}
    flags |= {"block-size": _BLOCK_TOKENS, "num-gpu-blocks-override": _BLOCKS}
    model = Model(
        name=snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"], local_files_only=True),
        engine="vllm",
        context_window=1024,
        dtype="float32",  # Many CPUs emulate bfloat16, several times slower.
        executable=(str(tools / "vllm/bin/vllm"),),
        args=("--enforce-eager", *(f"--{name}={value}" for name, value in flags.items())),
        env={"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        | dict.fromkeys(("VLLM_CPU_KVCACHE_SPACE", "OMP_NUM_THREADS", "TORCHDYNAMO_DISABLE"), "1"),
    )
    measured = {}
    async with Replica(model) as replica, aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(3600)) as http:
        await replica.ready()
        await _served(Load("warm-up", 4, 40, 4), replica.url, http)
        for load in (*FITTED, *PREDICTED):
            before = _engine_seconds()
            cached = await _served(load, replica.url, http)
            measured[load.name] = {"seconds": _engine_seconds() - before, "cached": cached}
            print(load.name, measured[load.name], file=sys.stderr, flush=True)
    return measured


def fitted(measured):
    """Least squares on the relative error. A cost that comes out negative is taken as 0."""
    rows = np.array([np.array(modelled(load, _CPU).work) / measured[load.name]["seconds"] for load in FITTED])
    kept = np.ones(len(Costs._fields), bool)
    while True:
        costs = np.zeros(len(kept))
        costs[kept] = np.linalg.lstsq(rows[:, kept], np.ones(len(rows)), rcond=None)[0]
        if costs.min() >= 0:
            return replace(_CPU, costs=Costs(*costs.tolist()))
        kept[costs.argmin()] = False


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, help="a file for the measurements; if it exists, they are read from it")
    keep = parser.parse_args().keep
    found = json.loads(keep.read_text()) if keep and keep.exists() else asyncio.run(measure())
    if keep:
        keep.write_text(json.dumps(found))
    hardware = fitted(found)
    print(hardware.costs)
    print("| Load | Use | vLLM, s | Model, s | Error | Cached in vLLM | Cached in the model |\n" + "|---" * 7 + "|")
    for load in (*FITTED, *PREDICTED):
        real, engine = found[load.name], modelled(load, hardware)
        print(
            f"| {load.name} | {'fitted' if load in FITTED else 'predicted'} | {real['seconds']:.1f} "
            f"| {engine.busy_seconds:.1f} | {engine.busy_seconds / real['seconds'] - 1:+.0%} "
            f"| {real['cached']:.0%} | {engine.cached_tokens / engine.prompt_tokens:.0%} |"
        )


if __name__ == "__main__":
    main()
