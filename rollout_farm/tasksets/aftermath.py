"""Work in a sandbox that the agent has used, and may have wrecked."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollout_farm.errors import Failure
from rollout_farm.runtimes.base import Sandbox


@asynccontextmanager
async def after_the_agent(sandbox: Sandbox) -> AsyncIterator[None]:
    """A live sandbox that runs no command, as with its shell removed, is a failure of grading and not of the runtime.

    So `run.grader_failure = "zero"` covers it. The engine's own errors, which have a cause, stay the runtime's.
    """
    try:
        yield
    except Failure as failure:
        if failure.component == "sandbox" and failure.retry and not failure.__cause__ and await sandbox.alive():
            raise Failure("grader", f"the agent's sandbox is no longer usable: {failure.message}") from failure
        raise
