"""`python -m rollout_farm.engines.local MODEL`, with flags named as vLLM's."""

import argparse
import asyncio
import gc
import os
import sys

from rollout_farm.engines.server import serving, terminated
from rollout_farm.errors import FarmError, describe


async def main() -> None:
    parser = argparse.ArgumentParser(description="Serves a Hugging Face model through vLLM's token route.")
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--tokenizer")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--max-num-seqs", type=int, default=64)
    parser.add_argument("--enable-return-routed-experts", action="store_true")
    flags = parser.parse_args()
    gc.disable()  # A third of the start would go on looking for garbage in torch and transformers.
    from rollout_farm.engines.local.backend import LocalBackend
    from rollout_farm.engines.local.network import Network

    try:
        network = Network(flags.model, flags.dtype, flags.enable_return_routed_experts)
        backend = LocalBackend(network, flags.tokenizer, flags.max_model_len, flags.max_num_seqs)
    except (FarmError, OSError) as error:
        sys.exit(f"error: {describe(error)}")
    gc.freeze()
    gc.enable()
    async with serving(backend, flags.host, flags.port, os.environ.get("VLLM_API_KEY")):
        tasks = [asyncio.create_task(backend.run()), asyncio.create_task(terminated())]
        for done in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            done.result()
    os._exit(0)  # A step under way would hold up a normal exit, and nothing here needs saving.


if __name__ == "__main__":
    asyncio.run(main())
