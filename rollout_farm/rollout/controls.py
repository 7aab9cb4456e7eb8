"""Runs a task's own solution, to learn whether its grader works on this node and what it downloads.

A trial is made only when a verdict hangs on it, and is remembered. A rollout that earns something saves the trial.
"""

import asyncio
import math
import time
import uuid
from collections import OrderedDict
from dataclasses import dataclass, field, replace

from msgspec.structs import replace as replace_fields

from rollout_farm.harnesses.oracle import Noop, Oracle
from rollout_farm.programs.base import Agent
from rollout_farm.rollout.attempt import LiveAttempt
from rollout_farm.scoring.blame import Trial
from rollout_farm.store.scores import slim
from rollout_farm.trace.outcome import Outcome

_TASKS = 20_000
_SECONDS_FOR_BAD_NEWS = 60
"""What went wrong in a trial may mend, so it is believed only so long."""
_LOG_CHARACTERS = 4000


@dataclass(slots=True)
class _Known:
    """Of one task, on this node."""

    earned: bool = False
    """Whether any rollout has got more than the floor."""
    optional: set[str] = field(default_factory=set)
    """Hosts that failed a grading which passed all the same."""
    hosts: set[str] | None = None
    """Those that the trial's grading asked for; None if it did not get so far."""
    downloaded: bool = False
    """Whether that grading got all that it needed."""
    trial: Trial | None = None
    idle: Outcome | None = None
    """With no solution: how an agent that does nothing fared, without its logs."""
    log: str = ""
    expires: float = -math.inf
    trying: asyncio.Lock = field(default_factory=asyncio.Lock)


class Controls:
    """One for each worker."""

    def __init__(self) -> None:
        self._tasks: OrderedDict[tuple[str, str], _Known] = OrderedDict()

    def doubts(self, attempt: LiveAttempt, reward: float | None) -> bool:
        """Take note of a taskset's own reward, and say whether it needs a control."""
        if reward is None or not attempt.sandboxes.used:
            return False
        known, taskset = self._known(attempt), attempt.context.taskset
        known.earned |= reward > taskset.floor
        if attempt.context.passes(reward):
            known.optional |= {host for host, each in attempt.grading.downloads.items() if each.failures}
        return reward == taskset.floor and not known.earned and taskset.has_solution(attempt.task)

    async def needed(self, attempt: LiveAttempt, hosts: set[str]) -> set[str]:
        """Those of `hosts` that the grader downloads from whatever the agent did, and cannot do without."""
        if hosts <= self._known(attempt).optional:
            return set()
        known = await self._tried(attempt)
        return (hosts if known.hosts is None else hosts & known.hosts) - known.optional

    async def downloads_work(self, attempt: LiveAttempt) -> bool:
        """Good news is not taken from memory."""
        if (known := self._known(attempt)).downloaded:
            known.expires = -math.inf
        return (await self._tried(attempt)).downloaded

    async def solution(self, attempt: LiveAttempt) -> Trial | None:
        if not attempt.context.taskset.has_solution(attempt.task):
            return None
        if self._known(attempt).earned:
            return Trial("earns", "the task has earned a reward on the same node")
        return (await self._tried(attempt)).trial

    async def idle(self, attempt: LiveAttempt) -> Outcome | None:
        return (
            (await self._tried(attempt)).idle if attempt.task.sandbox or attempt.context.harness.needs_sandbox else None
        )

    def _known(self, attempt: LiveAttempt) -> _Known:
        key = attempt.identity.taskset, attempt.identity.task_digest
        known = self._tasks.setdefault(key, _Known())
        self._tasks.move_to_end(key)
        if len(self._tasks) > _TASKS:
            self._tasks.popitem(last=False)
        return known

    async def _tried(self, asker: LiveAttempt) -> _Known:
        known = self._known(asker)
        async with known.trying:
            if time.monotonic() > known.expires:
                async with asker.stage("control", "worker"):
                    await self._try(asker, known)
                    if known.trial and known.trial.result != "earns":  # A task is not set aside for one fluke.
                        await self._try(asker, known)
        if known.log:
            asker.logs["control"] = known.log
        return known

    async def _try(self, asker: LiveAttempt, known: _Known) -> None:
        """With no solution, doing nothing still shows what the grader downloads."""
        floor, solves = asker.context.taskset.floor, asker.context.taskset.has_solution(asker.task)
        attempt, outcome = await _play(asker, solves)
        if solves and outcome.status == "failed" and outcome.component == "harness" and not outcome.retry:
            attempt, outcome = await _play(asker, solves := False)
        downloads = attempt.grading.downloads
        faults = [each.fault for each in downloads.values() if each.failures]
        earns = outcome.reward is not None and outcome.reward > floor and not outcome.floored
        self.doubts(attempt, outcome.reward if earns else None)
        known.hosts = None if outcome.status == "failed" else {*downloads, *(known.hosts or ())}
        known.downloaded = outcome.status != "failed" and (earns or not faults)
        known.trial = _trial(outcome, earns, faults) if solves else None
        known.idle = None if solves else slim(outcome)
        is_good = earns or not (solves or faults or outcome.status == "failed")
        known.expires = math.inf if is_good else time.monotonic() + _SECONDS_FOR_BAD_NEWS
        logs = (f"[{name}]\n{log[-_LOG_CHARACTERS:]}" for name, log in outcome.logs.items())
        known.log = "" if is_good else "\n".join(logs)


async def _play(asker: LiveAttempt, solves: bool) -> tuple[LiveAttempt, Outcome]:
    """A rollout that is stored nowhere. The run's limit on an agent's time is not for a solution."""
    context = replace(
        asker.context,
        harness=Oracle(id="oracle") if solves else Noop(id="noop"),
        limits=asker.context.limits.model_copy(update={"timeout": None}),
        judges=(),
        program=None,
        controls=None,
    )
    identity = replace_fields(asker.identity, trace_id=uuid.uuid4().hex, agent="control")
    attempt = LiveAttempt(identity, asker.given_task, asker.seed, context, asker.proxy, agent=Agent(trainable=False))
    outcome = await attempt.run()
    asker.consultations.outcomes += outcome.others  # What its rewards asked of a model is paid for.
    return attempt, outcome


def _trial(outcome: Outcome, earns: bool, faults: list[str]) -> Trial:
    if earns:
        return Trial("earns", f"the task's own solution scores {outcome.reward:g} on the same node")
    if outcome.status == "failed" or faults:
        return Trial("unknown", f"the task's own solution could not be tried: {outcome.error or faults[0]}")
    if outcome.floored and outcome.blame:
        return Trial("earns_nothing", f"the task's own solution cannot be graded either: {outcome.blame.evidence}")
    return Trial("earns_nothing", f"the task's own solution scores {outcome.reward:g} on the same node")
