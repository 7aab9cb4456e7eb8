"""keeper.py LIFELINE PROGRAM [ARGUMENT ...]: runs a program, and kills all its descendants when LIFELINE closes.

As a subreaper it adopts the orphans, so neither setsid nor a double fork takes a process out of its tree. It ends
when it has no descendant left. Other systems than Linux have no subreapers: there it kills the process group.
"""

import _thread
import ctypes
import os
import sys

PR_SET_CHILD_SUBREAPER = 36
SIGKILL, SIGPIPE, SIGXFSZ = 9, 13, 25


def main(lifeline: int, argv: list[str]) -> None:
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Python ignores these two signals, and a program would inherit that.
    leader = os.posix_spawn(argv[0], argv, os.environ, setsid=True, setsigdef=(SIGPIPE, SIGXFSZ))
    os.closerange(0, 3)
    _thread.start_new_thread(kill_on_hang_up, (lifeline, leader))
    try:
        while True:
            os.wait()
    except ChildProcessError:
        if sys.platform != "linux":
            kill_on_hang_up(lifeline, leader)
        os._exit(0)


def kill_on_hang_up(lifeline: int, leader: int) -> None:
    os.read(lifeline, 1)
    if sys.platform != "linux":
        return kill(-leader)
    # The children of each one killed become ours. The main thread exits when there are none.
    while True:
        for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
            if parent(pid) == os.getpid():
                kill(int(pid))


def parent(pid: str) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:  # noqa: PTH123
            return int(stat.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None


def kill(pid: int) -> None:
    try:  # noqa: SIM105
        os.kill(pid, SIGKILL)
    except OSError:
        pass


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
