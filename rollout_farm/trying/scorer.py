"""Runs isolated hooks in this process, where a debugger can reach them, but otherwise as a reward process would.

They get a taskset that is made anew, copies of the task and the state, their module's lists and dicts as they were at
import, no running event loop, and the main thread for their signals. So a hook that would fail in a run for want of
the real state fails here too.
"""

import asyncio
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from copy import copy, deepcopy
from functools import cache, partial
from math import isfinite
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any

from rollout_farm.runtimes.base import Sandbox
from rollout_farm.scoring.child import RemoteSandbox, StateCopy, call_hook
from rollout_farm.scoring.messages import HookReply, pack_state
from rollout_farm.scoring.result import HookResult, failed
from rollout_farm.scoring.scorer import Scorer
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.hooks import Hook, Hooks
from rollout_farm.tasksets.thread import HookThread
from rollout_farm.trying.clock import DebuggableLoop


class InProcessScorer(Scorer):
    def __init__(self, folder: Path, timeout: float, main: "MainThread | None") -> None:
        super().__init__(folder, timeout)
        self._own_thread, self._main = HookThread(), main
        self._copy: Hooks | None = None

    async def __aexit__(self, *_: object) -> None:
        self._own_thread.close()

    async def call_isolated(
        self, taskset: Taskset, hook: Hook, arguments: dict[str, Any], timeout: float
    ) -> HookResult:
        if self._copy is None:
            settings = taskset.model_dump(by_alias=True, exclude_unset=True, round_trip=True, warnings=False)
            self._copy = Hooks(type(taskset).parse(settings, self._folder))
        copiers: dict[str, Callable[[Any], Any]] = {
            "state": lambda state: StateCopy(pack_state(state)),
            "sandbox": _for_another_loop,
        }
        copies = {name: copiers.get(name, deepcopy)(value) for name, value in arguments.items()}
        call = partial(copy_context().run, _call, self._copy.named[hook.name], copies)
        try:
            async with self._own_thread.lock, asyncio.timeout(timeout if isfinite(timeout) else None):
                reply: HookReply = await (self._main or self._own_thread).run(call)
        except TimeoutError:
            return failed(hook, f"did not finish in {timeout:g} s")
        return reply.applied(hook, arguments.get("state", {}))


def _call(hook: Hook, arguments: dict[str, Any]) -> HookReply:
    with closing(DebuggableLoop()) as loop, _as_imported(hook):
        return call_hook(hook, arguments, loop)


@cache
def copy_globals(module: ModuleType) -> dict[str, Any]:
    """Call it first before any hook has run. The copies are the isolated hooks' own from then on."""
    held = vars(module).items()
    return {name: copy(value) for name, value in held if isinstance(value, dict | list | set) and name[:2] != "__"}


@contextmanager
def _as_imported(hook: Hook) -> Iterator[None]:
    """A reward process imports the module itself, so it never sees what a tool has put in a global."""
    if (module := inspect.getmodule(hook.function)) is None:
        yield
        return
    copies, names = copy_globals(module), vars(module)
    originals = {name: names.get(name) for name in copies}
    names.update(copies)
    try:
        yield
    finally:
        names.update(originals)


def _for_another_loop(sandbox: Sandbox) -> RemoteSandbox:
    loop = asyncio.get_running_loop()

    async def call(method: str, given: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
        work = getattr(sandbox, method)(*given[0], **given[1])
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))

    return RemoteSandbox(call, sandbox.workdir)


class StoppedHere(BaseException):
    """Raised inside a hook that is out of time, where a run would kill its process."""


class MainThread:
    """Lends the main thread to the rollout, which runs on another."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], HookReply], Future[HookReply]] | None] = SimpleQueue()
        self._running: Future[HookReply] | None = None
        self._abandoned: Future[HookReply] | None = None

    @classmethod
    def if_free(cls) -> "MainThread | None":
        """None if the caller is on another thread, or in an event loop."""
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            return None
        return cls() if threading.current_thread() is threading.main_thread() else None

    def serve_until(self, end: Future[Any]) -> None:
        end.add_done_callback(lambda _: self._calls.put(None))
        earlier = signal.signal(signal.SIGUSR2, self._interrupt)
        try:
            while call := self._calls.get():
                function, future = call
                with suppress(StoppedHere):
                    self._running = future
                    if future.set_running_or_notify_cancel():
                        future.set_result(function())
                    self._running = None
        finally:
            self._running = None
            signal.signal(signal.SIGUSR2, earlier or signal.SIG_DFL)

    async def run(self, function: Callable[[], HookReply]) -> HookReply:
        future: Future[HookReply] = Future()
        self._calls.put((function, future))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if self._running is future and not future.done():
                self._abandoned = future
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
            raise

    def _interrupt(self, *_: object) -> None:
        if self._running and self._running is self._abandoned:
            self._running = None
            raise StoppedHere("the hook was here when it ran out of time")
