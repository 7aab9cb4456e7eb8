"""Lets the driver's own scheduling step run under a virtual clock, with no event loop."""

from itertools import islice

from rollout_farm.proxy.control import Address

NOWHERE = Address(*[""] * len(Address.__struct_fields__))


class InstantSource:
    """A task source that never waits."""

    def __init__(self, groups):
        self._groups, self.ended = iter(groups), False

    async def take(self, count):
        groups = list(islice(self._groups, count))
        self.ended = len(groups) < count
        return groups


def at_once(coroutine):
    """The result of a coroutine that never waits."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("it waited")


def start_jobs(schedule, dispatcher, source, now, requirements):
    """Gives what the workers are assigned. `requirements` says what a job needs."""
    jobs = schedule.next_jobs(source, dispatcher.room(now), now, dispatcher.under_way, len(dispatcher.jobs))
    for job in at_once(jobs):
        dispatcher.take(job, requirements(job))
    return dispatcher.dispatch(now)
