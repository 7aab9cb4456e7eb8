"""The interface of an engine: which keys of `[model]` it reads, what it can do, and how a replica of it starts."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from rollout_farm.engines.settings import Model

TEMPLATE_KEYS = frozenset({"tokenizer", "chat_template", "template_args", "tool_format", "reasoning", "routed_experts"})
REPLICA_KEYS = frozenset({"replicas", "gpus", "labels", "env", "start_timeout", "hang_timeout", "lora", "dtype"})
SERVER_KEYS = frozenset({"base_url", "api_key_env"})


@dataclass(frozen=True, slots=True)
class Stage:
    """One node's part of a replica with `pipeline_parallel` above 1. Stage 0 serves, and the others call its node."""

    rank: int
    master_addr: str
    master_port: int


class Engine(ABC):
    """Starts a server that speaks vLLM's token route. Routing, retries and new weights are the same for all engines."""

    keys: ClassVar[frozenset[str]] = TEMPLATE_KEYS | REPLICA_KEYS | SERVER_KEYS | {"executable", "args"}
    """The keys of `[model]` that it honours, beyond those that every engine has. A config may set no others."""
    yields_tokens: ClassVar[bool] = True
    """False for a hosted API, which has no replicas and is called in `model.dialect`."""
    takes_schemas: ClassVar[bool] = False
    """Whether it can hold a reply to a JSON schema."""
    takes_seeds: ClassVar[bool | None] = True
    """Whether a request may carry a seed. None has each server asked."""

    def __init__(self, model: "Model") -> None:
        self.model = model

    @abstractmethod
    def command(self, host: str, port: int, stage: Stage | None) -> list[str]:
        """The program of one replica. It must listen on `host` and `port`, and demand the key in `VLLM_API_KEY`."""

    def environment(self, host: str) -> dict[str, str]:
        """All the environment variables of a replica, apart from its key."""
        quiet = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
        return {**os.environ, **quiet, **self.model.env}

    def check_settings(self) -> None:  # noqa: B027
        """Raise ValueError if the keys of `[model]` do not fit together. It runs wherever the config is loaded."""

    def check_installed(self) -> None:  # noqa: B027
        """Raise ConfigError if this node cannot start a replica."""

    def default_gpus(self, available: bool) -> int:
        """The GPUs of a replica where `model.gpus` is not set. `available` says that there is one for each replica."""
        return int(available)

    @property
    def gpu_memory_share(self) -> float:
        """How much of each GPU's memory must be free before a replica starts."""
        return 0.2

    @property
    def max_lora_rank(self) -> int | None:
        """The highest rank of an adapter that it loads, if that is known."""
        return None

    @property
    def empties_cache(self) -> bool:
        """Whether a replica forgets all that it has cached when it loads full weights. If not, a salt hides that."""
        return False

    @property
    def ranks(self) -> int:
        """The workers of one replica, which each take a GPU and a place in an NCCL group."""
        return self.model.tensor_parallel * self.model.pipeline_parallel

    @property
    def takes_nccl_weights(self) -> bool:
        return False
