"""Commits for the driver, one record at a time. Nothing counts until it has been through here."""

import asyncio
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.groups import OpenGroup
from rollout_farm.store.commits import Journal
from rollout_farm.store.events import RanUnder
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.scores import write_outcomes
from rollout_farm.trace.outcome import Outcome, every_agent


class Committer:
    def __init__(self, output: RunFolder, journal: Journal, run_state: RunState, committed: Callable[[], None]) -> None:
        self._output, self._journal, self._run_state, self._committed = output, journal, run_state, committed
        self.stored: list[tuple[str, list[Outcome]]] = []
        """Score files that workers have written."""
        self.unstored: list[Outcome] = []
        """Outcomes that no worker will store: those lost with their worker, and final ones from the task source."""
        self.busy = asyncio.Lock()

    @property
    def uncommitted(self) -> int:
        return len(self.unstored) + sum(len(batch) for _, batch in self.stored)

    async def commit(self, **fields: Any) -> None:
        async with self.busy:
            self._run_state.committed(await asyncio.to_thread(self._journal.append, **fields))
        self._committed()

    async def commit_results(self, open_groups: Mapping[str, OpenGroup]) -> list[Outcome]:
        """Gives the outcomes that are now committed."""
        if unstored := self.unstored:
            self.unstored, file = [], f"scores/driver-{uuid.uuid4().hex}.arrow"
            await asyncio.to_thread(write_outcomes, self._output, file, unstored)
            self.stored.append((file, unstored))
        stored, self.stored = self.stored, []
        outcomes = [outcome for _, batch in stored for outcome in batch]
        if stored:
            traces = sorted({outcome.receipt.file for outcome in every_agent(outcomes) if outcome.receipt})
            groups = (open_groups[id].group for id in dict.fromkeys(each.identity.group_id for each in outcomes))
            ran_under = RanUnder({each.id: each.revision.digest(each.taskset) for each in groups if each.revision})
            await self.commit(scores=tuple(file for file, _ in stored), traces=tuple(traces), events=[ran_under])
        return outcomes
