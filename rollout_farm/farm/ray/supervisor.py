"""The entry point of a Ray job. It runs the driver as its child, and starts it again if it is killed or crashes.

It owns the replicas' actors. So they outlive a driver, and Ray ends them with the job, however that ends.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from rollout_farm.errors import FarmError, RunError
from rollout_farm.farm.ray.connect import connected
from rollout_farm.farm.ray.job import COMMAND, CONNECTION, RAY_JOB_CONFIG, JobState
from rollout_farm.farm.ray.replica_keeper import ReplicaKeeper
from rollout_farm.process import lifetime
from rollout_farm.terminal import printable

MOST_DEATHS = 5
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL_SECONDS = 0.1


class Supervisor:
    def __init__(self, command: Sequence[str], keeper: ReplicaKeeper) -> None:
        self._command, self._keeper, self._env = list(command), keeper, dict(os.environ)
        self._folder, self._state = Path.cwd(), JobState()
        self._stopping = False

    def stop(self, *_: object) -> None:
        self._stopping = True

    def run(self) -> int:
        """Gives the job's exit status. A driver that exits, with any status, has ended on purpose."""
        status = -signal.SIGTERM.value
        while not self._stopping:
            status = self._run_driver()
            if status >= 0 or -status in _STOP_SIGNALS or self._stopping:
                break
            self._state = replace(self._state, deaths=self._state.deaths + 1)
            cause = f"signal {-status}{' (as when its node runs out of memory)' * (status == -signal.SIGKILL)}"
            if self._state.deaths >= MOST_DEATHS:
                raise RunError(
                    f"{MOST_DEATHS} drivers in a row died before they finished a rollout, the last of {cause}; "
                    "mend the cause, and submit the job again, without --fresh, to resume"
                )
            print(f"the driver died of {cause}, and is started again", file=sys.stderr)
            self._keeper.await_claims()
        return status if status >= 0 else 128 - status

    def _run_driver(self) -> int:
        """The driver ends with this process, and whatever it has started ends with it."""
        ours, theirs = Pipe()
        with (
            ours,
            subprocess.Popen(
                lifetime.watched(self._command),
                cwd=self._folder,
                env=self._env | {CONNECTION: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                start_new_session=True,
            ) as driver,
        ):
            theirs.close()
            told = False
            while driver.poll() is None:
                if self._stopping and not told:
                    told = True
                    driver.terminate()  # `ray job stop` signals it too, and a second SIGINT would end it at once.
                self._keeper.end_unclaimed()
                try:
                    self._answer(ours)
                except (EOFError, ConnectionError):
                    with suppress(subprocess.TimeoutExpired):
                        driver.wait(_POLL_SECONDS)
        return driver.returncode

    def _answer(self, connection: Connection) -> None:
        if connection.poll(_POLL_SECONDS):
            method, arguments = connection.recv()
            methods: dict[str, Any] = {
                "state": lambda: self._state,
                "note": self._note,
                "take": self._keeper.take,
                "end": self._keeper.end,
            }
            connection.send(methods[method](*arguments))

    def _note(self, state: JobState) -> JobState:
        self._state = state
        return state


def main() -> None:
    supervisor = Supervisor(json.loads(os.environ.pop(COMMAND)), ReplicaKeeper())
    for number in _STOP_SIGNALS:
        signal.signal(number, supervisor.stop)
    # Or every node would unpack the job's folder now, and one that shares our disk would replace it under the driver.
    job = json.loads(os.environ[RAY_JOB_CONFIG])
    job.setdefault("runtime_env", {}).setdefault("config", {})["eager_install"] = False
    os.environ[RAY_JOB_CONFIG] = json.dumps(job)
    try:
        with connected():
            sys.exit(supervisor.run())
    except FarmError as error:
        sys.exit(f"error: {printable(str(error))}")


if __name__ == "__main__":
    main()
