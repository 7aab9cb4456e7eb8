"""Runs a command so that all its processes end with whoever started it, even on SIGKILL.

Start this file as a program in a new session, with a pipe as its standard input, and keep the other end. It becomes
the command, after leaving behind a watcher that ends the session when the pipe closes. The watcher is nobody's child,
because Ray kills an actor's children (and not their children) when the actor exits.
"""

import os
import sys
import time
from contextlib import suppress

import psutil

MARK = "ROLLOUT_FARM_TETHER"
"""An environment variable with a unique value, by which a process is known after it has left the session."""


def end_session(session: int, mark: str, seconds: float = 30) -> list[int]:
    """Kill until none is left, and return the ids of any that outlast `seconds`, as one stuck in a driver can."""
    deadline = time.monotonic() + seconds
    while (left := _members(session, mark)) and time.monotonic() < deadline:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    return [process.pid for process in left]


def _members(session: int, mark: str) -> list[psutil.Process]:
    found = []
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            ours = os.getsid(pid) == session or process.environ().get(MARK) == mark
            # A zombie's other threads may still be giving back its memory.
            if ours and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
                found.append(process)
    return found


def _main(command: list[str]) -> None:
    session, nothing = os.getpid(), os.open(os.devnull, os.O_RDWR)
    if (middle := os.fork()) == 0:
        if os.fork() == 0:
            os.setpgid(0, 0)
            os.dup2(nothing, 1)
            os.dup2(nothing, 2)
            os.read(0, 1)
            end_session(session, os.environ[MARK])
        os._exit(0)
    os.waitpid(middle, 0)
    os.dup2(nothing, 0)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    _main(sys.argv[1:])
