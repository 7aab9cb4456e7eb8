"""The `local` engine: transformers behind vLLM's routes, in a process of its own."""

import importlib.util
import os
import sys

from rollout_farm.engines.base import REPLICA_KEYS, TEMPLATE_KEYS, Engine, Stage
from rollout_farm.engines.vllm import server_flags
from rollout_farm.errors import ConfigError, install_command


class LocalEngine(Engine):
    keys = TEMPLATE_KEYS | REPLICA_KEYS | {"max_batch"}

    def check_installed(self) -> None:
        if missing := [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]:
            raise ConfigError(f"the 'local' engine needs {' and '.join(missing)}: {install_command('local')}")

    @property
    def empties_cache(self) -> bool:
        return True

    def command(self, host: str, port: int, stage: Stage | None) -> list[str]:
        flags = server_flags(self.model, host, port, {"--max-num-seqs": self.model.max_batch})
        return [sys.executable, "-m", "rollout_farm.engines.local", self.model.name, *flags]

    def environment(self, host: str) -> dict[str, str]:
        # Ray gives an actor one thread. A core is left to the rest of the farm, as torch's threads wait by spinning.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = max(1, min(16, (cores - 1) // self.model.replicas))
        return super().environment(host) | {"OMP_NUM_THREADS": str(threads)} | self.model.env
