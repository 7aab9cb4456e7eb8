"""Joins this process's standard streams to a command in a sandbox, or to a shell there."""

import asyncio
import os
import shutil
import sys
import termios
import threading
import tty
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from functools import partial

from rollout_farm.runtimes.base import Process, Sandbox
from rollout_farm.runtimes.shell import ShellSandbox

_SHELL = "if command -v bash >/dev/null; then exec bash {0}; else exec sh {0}; fi"
_PYTHON_PTY = (
    "import pty, sys; s = pty.spawn(['/bin/sh', '-c', sys.argv[1]]); sys.exit(s & 127 and 128 + (s & 127) or s >> 8)"
)


async def attach(sandbox: Sandbox, command: Sequence[str], env: Mapping[str, str], user: str | None) -> int:
    """Gives the exit status. Without a command it is a shell, with a terminal if we have one and the image allows."""
    in_terminal = None
    if not command and os.isatty(0):
        in_terminal = await _shell_in_terminal(sandbox, user)
        env = {"TERM": os.environ.get("TERM", "xterm"), **env}
    command = command or in_terminal or ["/bin/sh", "-c", _SHELL.format("-i" if os.isatty(0) else "")]
    spawned: AbstractAsyncContextManager[Process]
    if isinstance(sandbox, ShellSandbox):
        spawned = sandbox.spawn(command, env=env, user=user, stderr=partial(_write, 2))
    else:
        spawned = sandbox.spawn(["/bin/sh", "-c", 'exec "$@" 2>&1', "sh", *command], env=env, user=user)
    with _raw_terminal() if in_terminal else nullcontext():
        async with spawned as process:
            # A read of stdin cannot be cancelled, and a file cannot be polled.
            threading.Thread(target=_feed, args=(process, asyncio.get_running_loop()), daemon=True).start()
            while data := await process.read():
                if not await _written(1, data):
                    return 141  # As for SIGPIPE.
            return await process.wait()


async def _shell_in_terminal(sandbox: Sandbox, user: str | None) -> list[str] | None:
    """A sandbox gives only pipes, so a program inside has to make the terminal."""
    columns, rows = shutil.get_terminal_size()
    shell = f"stty rows {rows} cols {columns} 2>/dev/null; {_SHELL.format('-i')}"
    for before, after in ((["script", "-qec"], ["/dev/null"]), (["python3", "-c", _PYTHON_PTY], [])):
        if (await sandbox.exec([*before, "test -t 1", *after], user=user, timeout=20)).exit_code == 0:
            return [*before, shell, *after]
    return None


def _feed(process: Process, loop: asyncio.AbstractEventLoop) -> None:
    with suppress(RuntimeError, CancelledError):  # The loop has closed.
        with suppress(OSError):
            while data := os.read(0, 1 << 16):
                asyncio.run_coroutine_threadsafe(process.write(data), loop).result()
        asyncio.run_coroutine_threadsafe(process.close_stdin(), loop).result()


async def _write(descriptor: int, data: bytes) -> None:
    await _written(descriptor, data)


async def _written(descriptor: int, data: bytes) -> bool:
    """False if nobody reads it any more."""
    try:
        while data:
            data = data[await asyncio.to_thread(os.write, descriptor, data) :]
    except OSError:
        return False
    return True


@contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)
