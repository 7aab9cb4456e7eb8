"""Helpers for the steps that read a stored run, and a taskset whose items are its traces."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo

from rollout_farm.forge.item_taskset import ItemTaskset
from rollout_farm.settings import beside_config
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.traces import TraceFile
from rollout_farm.trace.outcome import Outcome
from rollout_farm.trace.trace import Trace

_LOG = 2000


def _uri_or_beside_config(path: str, info: ValidationInfo) -> str:
    return path if "://" in path else str(beside_config(Path(path), info))


RunPath = Annotated[str, AfterValidator(_uri_or_beside_config)]


def passes(outcome: Outcome, pass_reward: float) -> bool:
    """A rollout that a judge held back does not pass, whatever its reward."""
    return outcome.reward is not None and outcome.reward >= pass_reward and not outcome.flagged


def item_of(outcome: Outcome) -> dict[str, Any]:
    """Where its trace lies, and how it was scored."""
    assert outcome.receipt is not None
    who = outcome.identity
    logs = {name: log[-_LOG:] for name, log in outcome.logs.items() if name != "harness"}
    reasons = [verdict.reason for verdict in outcome.verdicts]
    grading = {"reward": outcome.reward, "rewards": outcome.rewards, "stop": outcome.stop, "logs": logs}
    item = {"id": who.trace_id, "taskset": who.taskset, "task_id": who.task_id, "file": outcome.receipt.file}
    return item | {"grading": grading | {"judges": reasons}}


class TraceTaskset(ItemTaskset):
    run: str
    max_tokens: int

    async def trace_of(self, item: dict[str, Any]) -> Trace:
        return (await asyncio.to_thread(lambda: TraceFile(RunFolder(self.run), item["file"]).read(item["id"])))[1]
