"""The agent loop that verl's workers run for each session. The farm has played it already."""

from functools import lru_cache
from typing import Any

from verl.experimental.agent_loop import AgentLoopOutput

from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.sample import Sample
from rollout_farm.trainers.verl import output_fields, sessions_of


class FarmAgentLoop:
    def __init__(self, trainer_config: Any, **_: Any) -> None:
        self._run = trainer_config.config.farm.run

    async def run(
        self, sampling_params: Any, *, global_steps: int, farm_position: Any, session_id: int, **_: Any
    ) -> list[AgentLoopOutput]:
        # verl counts steps from 1.
        samples = _sessions(self._run, global_steps - 1)[int(farm_position), session_id]
        return [AgentLoopOutput(**output_fields(sample)) for sample in samples]


@lru_cache(1)
def _sessions(run: str, number: int) -> dict[tuple[int, int], list[Sample]]:
    return sessions_of(Feed(run, None).step(number))
