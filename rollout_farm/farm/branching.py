"""When and where the rollouts of one group begin, if it is a tree. It has no Ray, sockets or clock inside."""

from collections.abc import Mapping, Sequence

from rollout_farm.config.tree import Tree
from rollout_farm.farm.origin import Origin
from rollout_farm.store.steps import is_trainable
from rollout_farm.trace.outcome import Outcome


class Branching:
    def __init__(self, tree: Tree, rollout_ids: Sequence[str]) -> None:
        self._parents = {
            id: (rollout_ids[parent[0]], parent[1]) for at, id in enumerate(rollout_ids) if (parent := tree.parent(at))
        }
        self._waiting: dict[str, list[tuple[str, int]]] = {}

    def waits(self, rollout_id: str, attempt: int, ended: Mapping[str, Outcome]) -> bool:
        """Whether its parent has yet to end. If so, `released` gives it then."""
        if (parent := self._parents.get(rollout_id)) is None or parent[0] in ended:
            return False
        self._waiting.setdefault(parent[0], []).append((rollout_id, attempt))
        return True

    def released(self, parent_id: str) -> list[tuple[str, int]]:
        """The rollouts that waited for it, each with the number of its attempt."""
        return self._waiting.pop(parent_id, [])

    def origin(self, rollout_id: str, ended: Mapping[str, Outcome]) -> Origin | None:
        """A parent that ended too soon, or whose turns take no loss, passes on its own origin."""
        while parent := self._parents.get(rollout_id):
            rollout_id, turn = parent
            outcome = ended.get(rollout_id)
            receipt = outcome.receipt if outcome and is_trainable(outcome) and not outcome.floored else None
            if outcome and receipt and receipt.num_turns > turn:
                return Origin(outcome.identity.trace_id, receipt.file, turn)
        return None
