"""The `vllm` engine: `vllm serve`, as replicas that the farm starts or as the user's running servers."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rollout_farm.engines.base import Engine, Stage
from rollout_farm.engines.truncation import MOST_LISTED
from rollout_farm.engines.vllm import middleware
from rollout_farm.errors import ConfigError, install_command

if TYPE_CHECKING:
    from rollout_farm.engines.settings import Model

_MAX_LORA_RANK = 64
_OUR_FLAGS = {
    **dict.fromkeys(["--host", "--port", "--api-key", "--served-model-name", "--logprobs-mode"], ""),
    **dict.fromkeys(["--tensor-parallel-size", "-tp"], "tensor_parallel"),
    **dict.fromkeys(["--pipeline-parallel-size", "-pp"], "pipeline_parallel"),
}
"""Flags that `model.args` may not hold, each with the key to use in its place."""


class VllmEngine(Engine):
    keys = Engine.keys | {"tensor_parallel", "pipeline_parallel"}
    takes_schemas = True
    takes_seeds = None

    def check_settings(self) -> None:
        for arg in self.model.args:
            if (flag := arg.partition("=")[0].replace("_", "-")) in _OUR_FLAGS:
                instead = f"use model.{_OUR_FLAGS[flag]}" if _OUR_FLAGS[flag] else "remove it from args"
                raise ValueError(f"the farm sets {flag} itself; {instead}")
        self._size("data-parallel", "-dp")
        # As in vLLM's `VllmConfig`, which would say so only after a node has been found and the model downloaded.
        against_experts = {
            "pipeline_parallel": self.model.pipeline_parallel > 1,
            "--decode-context-parallel-size": self._size("decode-context-parallel", "-dcp") > 1,
            "--prefill-context-parallel-size": self._size("prefill-context-parallel", "-pcp") > 1,
            "--no-enable-prefix-caching": self._has_flag("--no-enable-prefix-caching"),
        }
        for setting, given in against_experts.items():
            if given and self.model.routed_experts:
                raise ValueError(f"vLLM returns no routed experts with {setting}; remove that, or routed_experts")

    def check_installed(self) -> None:
        if not self.model.base_url:
            self._executable()

    def command(self, host: str, port: int, stage: Stage | None) -> list[str]:
        model = self.model
        flags: dict[str, object] = {
            "--served-model-name": model.name,
            "--logprobs-mode": "processed_logprobs",
            "--max-logprobs": MOST_LISTED,
            "--enable-scale-out": True,
            "--enable-prompt-tokens-details": True,
            "--disable-uvicorn-access-log": True,
            "--tensor-parallel-size": model.tensor_parallel,
            "--pipeline-parallel-size": model.pipeline_parallel,
        }
        if self.ranks > 1:
            # Inside a Ray actor, vLLM would otherwise ask Ray for GPUs that the actor already holds.
            flags["--distributed-executor-backend"] = "mp"
        if model.lora:
            # Replies that began under one adapter go on beside those under the next.
            flags |= {"--enable-lora": True, "--max-loras": 2, "--max-lora-rank": _MAX_LORA_RANK}
        if model.lora and self._size("data-parallel", "-dp") > 1:
            # vLLM would start one for each engine, and then refuse to load adapters while it runs.
            flags["--api-server-count"] = 1
        if stage:
            flags |= {
                "--nnodes": model.pipeline_parallel,
                "--node-rank": stage.rank,
                "--master-addr": stage.master_addr,
                "--master-port": stage.master_port,
                "--headless": stage.rank > 0,
            }
        words = [self._executable(), *model.executable[1:], "serve", model.name]
        # The last is the outermost. Those in `model.args` are added to them.
        for name in ["SeparateAdapters"] * model.lora + ["RequireKey"]:
            words += ["--middleware", f"rollout_farm_middleware.{name}"]
        return [*words, *server_flags(model, host, port, flags), *model.args]

    def environment(self, host: str) -> dict[str, str]:
        ours = {"VLLM_NO_USAGE_STATS": "1", "VLLM_SERVER_DEV_MODE": "1", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "600"}
        if host != "0.0.0.0":
            ours["VLLM_HOST_IP"] = host
        if self.model.lora:
            ours["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        merged = super().environment(host) | ours | self.model.env
        return merged | {"PYTHONPATH": os.pathsep.join(filter(None, [merged.get("PYTHONPATH"), *middleware.__path__]))}

    def default_gpus(self, available: bool) -> int:
        return self.ranks

    @property
    def ranks(self) -> int:
        return super().ranks * self._size("data-parallel", "-dp") * self._size("prefill-context-parallel", "-pcp")

    @property
    def empties_cache(self) -> bool:
        """A cache outside the replica, as a server of the user's may have, can be filled by one with other weights."""
        return not (self.model.base_url or self._has_flag("--kv-transfer-config"))

    @property
    def gpu_memory_share(self) -> float:
        return float(self.model.flag("--gpu-memory-utilization") or 0.92)

    @property
    def max_lora_rank(self) -> int | None:
        return None if self.model.base_url else int(self.model.flag("--max-lora-rank") or _MAX_LORA_RANK)

    @property
    def takes_nccl_weights(self) -> bool:
        return bool(self.model.base_url) or any("weight-transfer-config" in arg for arg in self.model.args)

    def _has_flag(self, name: str) -> bool:
        """A flag that takes JSON may also be given key by key, as in `--kv-transfer-config.kv_role`."""
        return any(re.split("[=.]", arg)[0].replace("_", "-") == name for arg in self.model.args)

    def _size(self, name: str, short: str) -> int:
        value = self.model.flag(f"--{name}-size") or self.model.flag(short) or "1"
        if not value.isdecimal() or not int(value):
            raise ValueError(f"--{name}-size takes a whole number from 1, not {value!r}")
        return int(value)

    def _executable(self) -> str:
        name = self.model.executable[0] if self.model.executable else ""
        # An environment's own programs are not on PATH unless it was activated.
        folders = [str(Path(sys.executable).parent), self.model.env.get("PATH", os.environ.get("PATH", ""))]
        if not (found := shutil.which(name, path=os.pathsep.join(folders))):
            raise ConfigError(
                f"there is no {name!r} to run; name vLLM's command in model.executable, or install it: "
                + install_command("vllm")
            )
        return found


def server_flags(model: "Model", host: str, port: int, more: Mapping[str, object]) -> list[str]:
    """The flags that every server takes, as vLLM spells them, and `more`. Those in `model.args` are left out."""
    flags = {
        "--host": host,
        "--port": port,
        "--tokenizer": model.tokenizer,
        "--dtype": model.dtype,
        "--max-model-len": model.context_window,
        "--enable-return-routed-experts": model.routed_experts,
        **more,
    }
    words = []
    for flag, value in flags.items():
        if value is not None and value is not False and model.flag(flag) is None:
            words += [flag] if value is True else [flag, str(value)]
    return words
