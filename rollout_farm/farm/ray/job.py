"""A driver's side of the supervisor that starts it again under `ray job submit`. It does not import Ray."""

import json
import os
import secrets
import sys
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any

from rollout_farm.config.source import Source

COMMAND = "ROLLOUT_FARM_DRIVER_COMMAND"
CONNECTION = "ROLLOUT_FARM_SUPERVISOR_FD"
RAY_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""Ray sets this variable for a job's entry point."""
_OUR_PROGRAMS = ("/rollout-farm", "/rollout_farm/__main__.py")


@dataclass(frozen=True, slots=True)
class JobState:
    """What a driver leaves to the next. It is only ever in the memory of the two, and of their supervisor."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    replica_key: str = field(default_factory=lambda: secrets.token_hex(24), repr=False)
    source: Source | None = field(default=None, repr=False)
    """The config as the first driver read it."""
    has_begun: bool = False
    """Whether a driver has written run.json, so that `--fresh` and `--keep-scores` have had their effect."""
    deaths: int = 0
    """How many drivers have died since a rollout last ended without failing."""


class Job:
    """Each call blocks until the supervisor has answered, which it does at once."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.state: JobState = self.ask("state")

    def ask(self, method: str, *arguments: object) -> Any:
        self._connection.send((method, arguments))
        return self._connection.recv()

    def note(self, **changes: Any) -> None:
        if (state := replace(self.state, **changes)) != self.state:
            self.state = self.ask("note", state)


_job: Job | None = None


def this_job() -> Job | None:
    """None unless this process is a driver under a supervisor."""
    return _job


def supervise_in_ray_job() -> None:
    """In a Ray job, this process becomes the supervisor, and the call returns in each driver that it starts.

    A user's own program that calls the command line is left alone, as it would run again from its start.
    """
    global _job
    if number := os.environ.pop(CONNECTION, None):
        os.set_inheritable(int(number), False)
        _job = Job(Connection(int(number)))
    elif RAY_JOB_CONFIG in os.environ and f"/{sys.argv[0]}".endswith(_OUR_PROGRAMS):
        # Not as arguments, so that whoever looks for the driver by its command line finds only the driver.
        env = os.environ | {COMMAND: json.dumps([sys.executable, *sys.orig_argv[1:]])}
        os.execve(sys.executable, [sys.executable, "-P", "-m", "rollout_farm.farm.ray.supervisor"], env)
