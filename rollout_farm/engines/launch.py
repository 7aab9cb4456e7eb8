"""The command and the environment of a replica, and what its node must have."""

import asyncio
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rollout_farm.engines import middleware
from rollout_farm.engines.settings import Model
from rollout_farm.errors import ConfigError, RunError

MAX_LORA_RANK = 64
GPU_WAIT_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class Stage:
    """One node's part of a replica with `pipeline_parallel` above 1. Stage 0 serves, and the others call its node."""

    rank: int
    master_addr: str
    master_port: int


def check_installed(model: Model) -> None:
    if model.engine == "local":
        if missing := [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]:
            raise ConfigError(f"the 'local' engine needs {' and '.join(missing)}; install the `local` extra")
    elif model.engine == "vllm" and not model.base_url:
        _executable(model)


def command(model: Model, host: str, port: int, stage: Stage | None) -> list[str]:
    flags: dict[str, object] = {
        "--host": host,
        "--port": port,
        "--tokenizer": model.tokenizer,
        "--dtype": model.dtype,
        "--max-model-len": model.context_window,
        "--enable-return-routed-experts": model.routed_experts,
    }
    if model.engine == "local":
        program = [sys.executable, "-m", "rollout_farm.engines.local"]
        flags["--max-num-seqs"] = model.max_batch
    else:
        program = [_executable(model), *model.executable[1:], "serve"]
        flags |= {
            "--served-model-name": model.name,
            "--logprobs-mode": "processed_logprobs",
            "--enable-scale-out": True,
            "--enable-prompt-tokens-details": True,
            "--disable-uvicorn-access-log": True,
            "--tensor-parallel-size": model.tensor_parallel,
            "--pipeline-parallel-size": model.pipeline_parallel,
        }
        if model.tensor_parallel * model.pipeline_parallel > 1:
            # Inside a Ray actor, vLLM would otherwise ask Ray for GPUs that the actor already holds.
            flags["--distributed-executor-backend"] = "mp"
        if model.lora:
            # Replies that began under one adapter go on beside those under the next.
            flags |= {"--enable-lora": True, "--max-loras": 2, "--max-lora-rank": MAX_LORA_RANK}
        if stage:
            flags |= {
                "--nnodes": model.pipeline_parallel,
                "--node-rank": stage.rank,
                "--master-addr": stage.master_addr,
                "--master-port": stage.master_port,
                "--headless": stage.rank > 0,
            }
    words = [*program, model.name]
    if model.engine == "vllm":
        # The last is the outermost. Those in `model.args` are added to them.
        for name in ["SeparateAdapters"] * model.lora + ["RequireKey"]:
            words += ["--middleware", f"rollout_farm_middleware.{name}"]
    for flag, value in flags.items():
        if value is not None and value is not False and model.flag(flag) is None:
            words += [flag] if value is True else [flag, str(value)]
    return [*words, *model.args]


def environment(model: Model, host: str, api_key: str | None) -> dict[str, str]:
    ours = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
    if model.engine == "local":
        # Ray gives an actor one thread. A core is left to the rest of the farm, as torch's threads wait by spinning.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        ours["OMP_NUM_THREADS"] = str(max(1, min(16, (cores - 1) // model.replicas)))
    else:
        ours |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_SERVER_DEV_MODE": "1", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "600"}
        if host != "0.0.0.0":
            ours["VLLM_HOST_IP"] = host
        if model.lora:
            ours["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    merged = {**os.environ, **ours, **model.env}
    if model.engine == "vllm":
        merged["PYTHONPATH"] = os.pathsep.join(filter(None, [merged.get("PYTHONPATH"), *middleware.__path__]))
    merged.pop("VLLM_API_KEY", None)
    return {**merged, "VLLM_API_KEY": api_key} if api_key else merged


async def wait_for_gpus(model: Model, env: Mapping[str, str]) -> None:
    """A replica that has just died holds its memory for a moment, and an orphan of someone else's for good."""
    devices, program = env.get("CUDA_VISIBLE_DEVICES"), shutil.which("nvidia-smi", path=env.get("PATH"))
    if not devices or not program:
        return
    needed = float(model.flag("--gpu-memory-utilization") or 0.9) if model.engine == "vllm" else 0.2
    deadline = time.monotonic() + GPU_WAIT_SECONDS
    while True:
        memory = await asyncio.to_thread(_gpu_memory, program, devices)
        taken = [f"GPU {gpu} has {free} of {total} MiB free" for gpu, free, total in memory if free < needed * total]
        if not taken:
            return
        if time.monotonic() >= deadline:
            raise RunError(f"{'; '.join(taken)}, and a replica needs {needed:.0%}; nvidia-smi shows what holds it")
        await asyncio.sleep(min(1, GPU_WAIT_SECONDS))


def _gpu_memory(program: str, devices: str) -> list[tuple[int, ...]]:
    query = [program, f"--id={devices}", "--query-gpu=index,memory.free,memory.total", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
        return [tuple(int(cell) for cell in line.split(",")) for line in output.splitlines()]
    except subprocess.TimeoutExpired:
        raise RunError(f"nvidia-smi does not answer about GPU {devices}; the node's driver may be stuck") from None
    except (subprocess.CalledProcessError, ValueError):
        return []  # MIG slices and unified memory report no figures.


def _executable(model: Model) -> str:
    name = model.executable[0] if model.executable else ""
    # An environment's own programs are not on PATH unless it was activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), model.env.get("PATH", os.environ.get("PATH", ""))])
    if not (found := shutil.which(name, path=path)):
        raise ConfigError(f"there is no {name!r} to run; install vLLM, or name its command in model.executable")
    return found
