"""The `endpoint` engine: a hosted API, which gives text and no tokens."""

from rollout_farm.engines.base import SERVER_KEYS, Engine, Stage
from rollout_farm.errors import ConfigError


class EndpointEngine(Engine):
    keys = SERVER_KEYS | {"dialect", "reasoning_effort"}
    yields_tokens = False

    def check_settings(self) -> None:
        if len(self.model.base_url) != 1:
            raise ValueError(f"the {self.model.engine!r} engine needs one base_url")

    def command(self, host: str, port: int, stage: Stage | None) -> list[str]:
        raise ConfigError("a hosted API has no replicas to start")
