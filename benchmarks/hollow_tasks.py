"""Importing this takes out the work that the driver never sees: a rollout ends at once, and a shard is not written.

Orders, reports, score files, step plans and commits are as in any run, and go through the same Ray actors.
"""

import time

import rollout_farm as rf
from rollout_farm.farm.ray import writer_pool as writers
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.rollout.attempt import LiveAttempt
from rollout_farm.trace.outcome import Outcome, Receipt


class Hollow(rf.Taskset):
    count: int

    def tasks(self):
        return (rf.Task(id=str(number), prompt=f"Square {number}.") for number in range(self.count))

    @rf.reward
    def correct(self) -> float:
        raise NotImplementedError


async def _run(rollout):
    identity = rollout.identity
    reward = (int(identity.task_id) % 4 + 1) / 4
    receipt = Receipt(f"traces/{time.time():.0f}.arrow", 1, 20, 10, 0, (30,), (10,), 0, 0, None)
    timing = dict.fromkeys(("setup", "agent", "run", "score", "engine", "total"), 0.1)
    return Outcome(identity, "scored", reward, {"correct": reward}, stop="done", timing=timing, receipt=receipt)


async def _stored(client, file):
    pass


def _idle_writer():
    """Made in a function, so that Ray sends the class itself and not its name."""

    class WriterActor:
        def __init__(self, run_context):
            pass

        def write(self, plan, rank, metadata):
            pass

    return WriterActor


LiveAttempt.run, ProxyClient.stored, writers.WriterActor = _run, _stored, _idle_writer()
