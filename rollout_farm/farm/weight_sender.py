"""Sends weights to those of the policy's replicas whose turn it is, and later to any that must catch up."""

from collections.abc import Awaitable, Callable, Collection, Mapping

from rollout_farm.engines.weights import Weights
from rollout_farm.farm.scheduler.rotation import Rotation


class WeightSender:
    def __init__(
        self,
        rotation: Rotation,
        versions: Callable[[], Mapping[str, int]],
        update: Callable[[Weights, Collection[str] | None], Awaitable[str | None]],
    ) -> None:
        """`versions` and `update` are those of a `ReplicaPool`."""
        self._rotation, self._versions, self._update = rotation, versions, update
        self._newest: Weights | None = None
        """The checkpoint that some replicas may lack."""

    async def send(self, weights: Weights, to_all: bool = False) -> str | None:
        """Gives the reason if the weights are refused."""
        # A transfer by NCCL may bring only some tensors, and all replicas take part in it.
        if weights.kind == "nccl" and not await self.level():
            return "a replica could not load the last checkpoint, which a transfer by NCCL builds on"
        held = self._versions()
        in_turn = weights.kind == "checkpoint" and not to_all
        takers = self._rotation.takers(weights.version, held) if in_turn else list(held)
        others = held.keys() - takers
        refusal = await self._update(weights, takers if others else None)
        if refusal is not None and others:  # The fault may lie with the takers' nodes.
            refusal = await self._update(weights, others)
        if refusal is None:
            self._newest = weights if in_turn else None
        self._rotation.note(self._versions())
        return refusal

    async def catch_up(self) -> None:
        """Call it between offers."""
        if self._newest:
            await self._bring(self._newest, self._rotation.overdue(self._newest.version, self._versions()))

    async def level(self) -> bool:
        """Bring every replica to the newest version, and say whether all that serve now have it."""
        if newest := self._newest:
            await self._bring(newest, self._behind(newest))
        return not (newest and self._behind(newest))

    def _behind(self, weights: Weights) -> list[str]:
        return [url for url, version in self._versions().items() if version < weights.version]

    async def _bring(self, weights: Weights, urls: Collection[str]) -> None:
        if urls:
            await self._update(weights, urls)
            self._rotation.note(self._versions())
