"""Repeats a stage of grading for as long as that could help. The agent is never run again here."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.runtimes.base import Evidence
from rollout_farm.scoring import blame

T = TypeVar("T")
_FIRST_PAUSE = 1.0


async def repeated(
    grade: Callable[[], Awaitable[T]], outage_timeout: float, evidence: Callable[[], Evidence] = Evidence
) -> T:
    """Raises Unexplained if `grade` fails twice with no cause in sight, and Failure if an outage does not end in time.

    That Failure asks for another attempt only if the work is gone. `evidence` is of the agent's sandbox.
    """
    deadline, pause, unexplained, waited = time.monotonic() + outage_timeout, _FIRST_PAUSE, False, False
    while True:
        try:
            return await grade()
        except Unexplained:
            if unexplained:
                raise
            unexplained = True
        except Failure as failure:
            if blame.loses_the_work(failure, evidence()):
                raise
            left = deadline - time.monotonic()
            if not failure.retry or (waited and left <= 0):
                failure.retry = False
                raise
            await asyncio.sleep(max(min(pause, left), 0))
            pause, waited = 3 * pause, True
