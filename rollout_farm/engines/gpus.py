"""Waits until a replica's GPUs have room for it."""

import asyncio
import shutil
import subprocess
import time
from collections.abc import Mapping

from rollout_farm.errors import RunError

GPU_WAIT_SECONDS = 60.0


async def wait_for_gpus(needed: float, env: Mapping[str, str]) -> None:
    """Wait until the share `needed` of each is free. A replica that has just died holds its memory for a moment."""
    devices, program = env.get("CUDA_VISIBLE_DEVICES"), shutil.which("nvidia-smi", path=env.get("PATH"))
    if not devices or not program:
        return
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
