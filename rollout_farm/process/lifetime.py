"""Runs a program so that all its processes end with their owner, even if the owner gets SIGKILL.

The owner starts this file in a new session, with the command line that `watched` or `supervised` gives, and holds one
end of a pipe or a socket: the lifeline. When the lifeline closes or the owner is gone, the processes are killed.
Finding them takes Linux; on other systems, the program's process group is killed.

Each command of a `subprocess` sandbox starts this file, so it imports only what is quick to load.
"""

import _thread
import os
import select
import sys
import time

MARK = "ROLLOUT_FARM_MARK"
"""An environment variable with a unique value, by which a process is known after it has left its session."""

_PR_SET_CHILD_SUBREAPER = 36
_SIGKILL = 9
_CATCHABLE = set(range(1, 32)) - {_SIGKILL, 19 if sys.platform == "linux" else 17}  # Nor SIGSTOP.
_STATE, _PARENT, _SESSION, _THREADS = 0, 1, 3, 17  # Fields of /proc/PID/stat, after the name.


def watched(argv: list[str], mark: str = "") -> list[str]:
    """For a program that the owner signals and waits for as its own child. The lifeline is the standard input.

    The process becomes the program, after leaving behind a watcher that will call `end_session`. The watcher is
    nobody's child, because Ray kills an actor's children (and not their children) when the actor exits.
    """
    return _command("watch", "0", mark, *argv)


def supervised(argv: list[str], lifeline: int, grace: float = 0) -> list[str]:
    """For a program whose processes may hide. `lifeline` is the number of a socket that the owner passes on.

    The process stays as the program's parent and adopts its orphans, so neither setsid nor a double fork takes one out
    of its tree. It ends, and so closes the lifeline, when no descendant is left.

    A server that must clean up first gets `grace` seconds to end by itself, under a supervisor that is nobody's child.
    When the server ends, its exit status is written to the lifeline, and its other processes are killed at once.
    """
    return _command("supervise", str(lifeline), str(grace), *argv)


def end_session(session: int, mark: str = "", seconds: float = 30) -> list[int]:
    """Kill a session, and whatever has `mark` as its MARK. Returns the ids of any that outlast `seconds`."""
    if sys.platform != "linux":
        _kill([-session])
        return []
    deadline = time.monotonic() + seconds
    while True:
        left = [
            pid
            for pid, stat in _processes().items()
            if int(stat[_SESSION]) == session or (mark and f"{MARK}={mark}".encode() in _environment(pid))
            # A zombie's other threads may still be giving back its memory.
            if stat[_STATE] != b"Z" or int(stat[_THREADS]) > 1
        ]
        if not left or time.monotonic() > deadline:
            return left
        _kill(left)
        time.sleep(0.02)


def _command(*arguments: str) -> list[str]:
    return [os.path.realpath(sys.executable), "-I", "-S", os.path.realpath(__file__), *arguments]


def _watch(lifeline: int, mark: str, argv: list[str]) -> None:
    owner, session, null = os.getppid(), os.getpid(), os.open(os.devnull, os.O_RDWR)
    if (middle := os.fork()) == 0:
        if os.fork() == 0:
            os.setpgid(0, 0)
            os.dup2(null, 1)
            os.dup2(null, 2)
            # The owner learns of the program's end when its pipes and sockets close, so the watcher holds none.
            os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)  # noqa: PTH208
            _wait_for_hang_up(lifeline, owner)
            end_session(session, mark)
        os._exit(0)
    os.waitpid(middle, 0)
    os.dup2(null, lifeline)
    os.execvpe(argv[0], argv, {**os.environ, MARK: mark} if mark else os.environ)


def _supervise(lifeline: int, grace: float, argv: list[str]) -> None:
    def kill_descendants() -> None:
        if sys.platform != "linux":
            return _kill([-leader])
        while True:  # The children of each one killed become ours. The main thread exits when there are none.
            _kill([pid for pid, stat in _processes().items() if int(stat[_PARENT]) == os.getpid()])

    def kill_after_hang_up() -> None:
        _wait_for_hang_up(lifeline, owner)
        time.sleep(grace)
        kill_descendants()

    owner = os.getppid()
    if grace and os.fork():
        os._exit(0)
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A program would inherit the signals that we ignore or block: Python's SIGPIPE, nohup's SIGHUP, Ray's SIGINT.
    leader = os.posix_spawn(argv[0], argv, os.environ, setsid=True, setsigdef=_CATCHABLE, setsigmask=())
    os.closerange(0, 3)
    _thread.start_new_thread(kill_after_hang_up, ())
    try:
        while True:
            pid, status = os.wait()
            if grace and pid == leader:
                try:  # noqa: SIM105
                    os.write(lifeline, b"%d" % os.waitstatus_to_exitcode(status))
                except OSError:
                    pass
                _thread.start_new_thread(kill_descendants, ())
    except ChildProcessError:
        if sys.platform != "linux":  # Its orphans have not come to us.
            kill_descendants() if grace else kill_after_hang_up()
        os._exit(0)


def _wait_for_hang_up(lifeline: int, owner: int) -> None:
    events = select.poll()
    events.register(lifeline, select.POLLIN)
    try:  # noqa: SIM105
        # A process that the owner has forked, such as one of a pool, would keep the lifeline open.
        events.register(os.pidfd_open(owner), select.POLLIN)
    except (AttributeError, OSError):
        pass
    events.poll()


def _processes() -> dict[int, list[bytes]]:
    """The fields of /proc/PID/stat, for every process but this one."""
    pids = {int(name) for name in os.listdir("/proc") if name.isdigit()} - {os.getpid()}  # noqa: PTH208
    return {pid: stat for pid in pids if (stat := _read(pid, "stat").rpartition(b")")[2].split())}


def _environment(pid: int) -> list[bytes]:
    return _read(pid, "environ").split(b"\0")


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return b""


def _kill(pids: list[int]) -> None:
    for pid in pids:
        try:  # noqa: SIM105
            os.kill(pid, _SIGKILL)
        except OSError:
            pass


if __name__ == "__main__":
    mode, lifeline, option, *program = sys.argv[1:]
    try:
        if mode == "watch":
            _watch(int(lifeline), option, program)
        else:
            _supervise(int(lifeline), float(option), program)
    except OSError as error:
        sys.exit(f"cannot run {program[0]}: {error.strerror}")
