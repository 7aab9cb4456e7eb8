"""Harnesses that test the tasks and not a model."""

from rollout_farm.harnesses.base import Assignment, Exit, Harness


class _Scripted(Harness):
    needs_sandbox = False
    uses_model = False
    declares_tools = False


class Oracle(_Scripted):
    """Runs the task's own solution."""

    async def run(self, assignment: Assignment) -> Exit:
        return Exit(reply=await assignment.solve())


class Noop(_Scripted):
    """Does nothing."""

    async def run(self, assignment: Assignment) -> Exit:
        return Exit()


class Cheat(_Scripted):
    """Tries the taskset's known tricks for a reward without doing the task."""

    async def run(self, assignment: Assignment) -> Exit:
        return Exit(reply=await assignment.cheat())
