"""Which replicas can take weights by NCCL. A group has a fixed size, and a broadcast fails if any member is absent.

So the trainer may form one group with each replica: `init_info` is then a list, with None where a group stands.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rollout_farm.engines.settings import Model
from rollout_farm.engines.weights import Weights
from rollout_farm.errors import RunError


class NcclGroups:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.replicas = len(model.base_url) or model.replicas
        self._joined: set[int] = set()
        self._formed = self._shared = False
        """Until an offer has had `init_info`, the trainer may have set a group up with its own servers directly."""

    def started(self, index: int, holds: Sequence[Weights]) -> None:
        self._joined.discard(index)
        if any(weights.kind == "nccl" for weights in holds):
            self._joined.add(index)

    def loaded(self, index: int, weights: Weights) -> None:
        if weights.kind == "nccl":
            self._joined.add(index)

    def is_shared(self, weights: Weights) -> bool:
        joining = weights.transfer.get("init_info")
        return self.replicas > 1 and (isinstance(joining, dict) if joining else self._shared)

    def refusal(self, weights: Weights, running: Mapping[int, bool]) -> str | None:
        """Call it for each offer. `running` says of each replica that runs whether it is up to date."""
        shared = self.is_shared(weights)
        if absent := [
            index
            for index in range(self.replicas)
            if shared and not (running.get(index) and self._can_receive(weights, index, up_to_date=True))
        ]:
            return (
                f"replica {absent[0]} cannot take part in the NCCL group that all share, so none was paused; publish "
                "again with a list as init_info, which gives each replica a group of its own"
            )
        self._shared, self._formed = shared, self._formed or bool(weights.transfer.get("init_info"))
        return None

    def for_replica(self, weights: Weights, index: int, up_to_date: bool) -> Weights:
        """With the `init_info` of this replica alone. Raises RunError if it cannot take them."""
        if not self._can_receive(weights, index, up_to_date):
            raise RunError(f"replica {index} is in no NCCL group; give it an entry in the list transfer['init_info']")
        transfer = {key: value for key, value in weights.transfer.items() if key != "init_info"}
        if joining := self._init_info(weights, index):
            transfer["init_info"] = joining
        return replace(weights, transfer=transfer, must_be_whole=not up_to_date)

    def _can_receive(self, weights: Weights, index: int, up_to_date: bool) -> bool:
        return bool(self._init_info(weights, index)) or index in self._joined or (up_to_date and not self._formed)

    def _init_info(self, weights: Weights, index: int) -> dict[str, object] | None:
        joining = weights.transfer.get("init_info")
        if isinstance(joining, list):
            return {"rank_offset": 1, **joining[index]} if joining[index] else None
        if not joining:
            return None
        # In a shared group, each replica's ranks follow those of the replica before it.
        return {**joining, "rank_offset": joining.get("rank_offset", 1) + index * self._model.plugin.ranks}
