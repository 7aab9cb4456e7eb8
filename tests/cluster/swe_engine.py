"""Stands in for `vllm serve` on the cluster of apart.py. Its agent mends the task's bug, and names its weights.

The variable FAULTS plants faults, as a list of NODE:FAULT.
"""

import argparse
import asyncio
import json
import os
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import safe_open

from rollout_farm.engines.server import terminated
from rollout_farm.testing import ScriptedEngine

NODE = os.environ["LOCAL_NODE"]
FAULTS = {each.partition(":")[2] for each in os.environ.get("FAULTS", "").split() if each.startswith(f"{NODE}:")}
MEND = {"name": "bash", "arguments": {"command": "sed -i 's/x + 2/x * 2/' calc.py"}}


class Engine(ScriptedEngine):
    value = 0

    async def reload(self, path):
        if "reload" in FAULTS:
            raise MemoryError("no room for the new weights")
        with safe_open(Path(path) / "model.safetensors", "numpy") as file:
            self.value = int(file.get_tensor("weight")[-1])
        with Path.home().joinpath("loaded").open("a") as log:
            print(self.value, path, file=log)

    async def generate(self, request):
        response = await super().generate(request)
        if "logprobs" in FAULTS and response.prompt_logprobs:
            for row in filter(None, response.prompt_logprobs):
                for entry in row.values():
                    entry.logprob -= 1
        return response


async def serve():
    def script(prompt):
        if '"bash"' in prompt.text and "<tool_response>" not in prompt.text:
            return f"<tool_call>{json.dumps(MEND)}</tool_call>"
        return f"Done with the weights {engine.value}."

    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("command", "model", "--host", "--port", "--max-model-len"):
        parser.add_argument(name)
    flags, others = parser.parse_known_args()
    if "start" in FAULTS:
        sys.exit("RuntimeError: CUDA out of memory")
    engine = Engine(
        snapshot_download(flags.model, allow_patterns="*.json"),
        script,
        name=flags.model,
        context_window=int(flags.max_model_len),
        routed_experts="--enable-return-routed-experts" in others,
        api_key=os.environ["VLLM_API_KEY"],
        host=flags.host,
        port=int(flags.port),
    )
    async with engine:
        await terminated()


if __name__ == "__main__":
    asyncio.run(serve())
