"""An event loop whose clock stands still while the user is in a debugger, so that no time limit passes meanwhile."""

import asyncio
import sys
import threading
import time
import traceback

_SECONDS_BETWEEN_CHECKS = 0.05


class DebuggableLoop(asyncio.SelectorEventLoop):
    """A thread of its own looks for the debugger, since a breakpoint in an `async` hook stops the loop's."""

    def __init__(self) -> None:
        self._clock: tuple[float, float | None] = (0.0, None)
        """The seconds spent in the debugger so far, and the loop's time when the present pause began."""
        self._closing = threading.Event()
        super().__init__()
        threading.Thread(target=self._follow_debugger, name="clock", daemon=True).start()

    def time(self) -> float:
        lost, paused_at = self._clock
        return time.monotonic() - lost if paused_at is None else paused_at

    def close(self) -> None:
        self._closing.set()
        super().close()

    def _follow_debugger(self) -> None:
        while not self._closing.wait(_SECONDS_BETWEEN_CHECKS):
            now = self.time()
            self._clock = (time.monotonic() - now, now if _in_debugger() else None)


def _in_debugger() -> bool:
    """pdb, ipdb and pudb all wait for their commands in a call that comes from the module bdb."""
    return any(
        frame.f_globals.get("__name__") in ("bdb", "pdb")
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
        if frame.f_code.co_name in ("trace_dispatch", "interaction")
    )
