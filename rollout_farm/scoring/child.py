"""The program of a reward process: it runs one hook at a time, on its main thread, where signals work."""

import asyncio
import inspect
import os
import pickle
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path
from typing import Any

from rollout_farm.errors import Failure, describe
from rollout_farm.plugins import load_object
from rollout_farm.process import rpc
from rollout_farm.scoring.messages import CODEC, SANDBOX_METHODS, HookReply, HookRequest, TasksetSpec, pack_state
from rollout_farm.scoring.result import HookResult, failed, raised, returned
from rollout_farm.tasksets.hooks import Hook, Hooks, report_exception


class RemoteSandbox:
    def __init__(self, call: Callable[[str, Any], Awaitable[Any]], workdir: str) -> None:
        self._call = call
        self.workdir = workdir
        self.closed = False

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        async def forward(*args: Any, **options: Any) -> Any:
            if self.closed:  # A task that one hook left running must not reach the next attempt's sandbox.
                raise RuntimeError("the hook that was given this sandbox has returned")
            return await self._call(name, (args, options))

        if name not in SANDBOX_METHODS:
            methods = ", ".join(SANDBOX_METHODS)
            raise AttributeError(f"an isolated hook's sandbox has only {methods}; see isolated=False")
        return forward


class StateCopy(dict[str, Any]):
    """An attempt's state, in which reading a value that did not pickle raises an error that says so."""

    def __init__(self, packed: dict[str, bytes | str]) -> None:
        super().__init__({key: pickle.loads(data) for key, data in packed.items() if isinstance(data, bytes)})
        self._absent = {key: why for key, why in packed.items() if isinstance(why, str)}

    def __missing__(self, key: str) -> Any:
        if key in self._absent:
            raise TypeError(f"state[{key!r}] does not pickle ({self._absent[key]}), so it needs isolated=False")
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._absent

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


@cache
def _hooks(spec: TasksetSpec) -> Hooks:
    folder = Path(spec.folder)
    cls = load_object(spec.cls, folder)
    return Hooks(cls.parse(pickle.loads(spec.settings), folder))


def _run(request: HookRequest, scorer: rpc.Peer, loop: asyncio.AbstractEventLoop) -> HookReply:
    try:
        hook = _hooks(request.taskset).named[request.hook]
        arguments = pickle.loads(request.arguments)
        state = StateCopy(request.state or {})
    except Exception as error:
        reason = f"{request.hook} could not be loaded in its worker process: {describe(error)}"
        return HookReply(HookResult(failure=Failure("grader", reason, retry=False)), {}, [])
    if request.state is not None:
        arguments["state"] = state
    if request.workdir is not None:
        arguments["sandbox"] = RemoteSandbox(scorer.call, request.workdir)
    loop.run_until_complete(scorer.call("started"))
    reply = call_hook(hook, arguments, loop)
    signal.alarm(0)
    return reply


def call_hook(hook: Hook, arguments: dict[str, Any], loop: asyncio.AbstractEventLoop) -> HookReply:
    """Its `state`, if it takes one, is a StateCopy, and its `sandbox` a RemoteSandbox. `loop` is not running."""
    state = arguments.get("state", {})
    before = pack_state(state)
    try:
        result = hook.function(**arguments)
        result = returned(hook, loop.run_until_complete(result) if inspect.isawaitable(result) else result)
    except BaseException as error:
        report_exception(error)
        result = raised(hook, error)
    if "sandbox" in arguments:
        arguments["sandbox"].closed = True
    changed = {}
    for key, data in pack_state(state).items():
        if isinstance(data, str):
            result = failed(hook, f"set state[{key!r}], which does not pickle ({data}), so it needs isolated=False")
        elif data != before.get(key):
            changed[key] = data
    return HookReply(result, changed, [key for key in before if key not in state])


def main(descriptor: int) -> None:
    """The event loop stands still while a plain hook runs, so that the hook may run a loop of its own."""

    async def enqueue(_: str, request: HookRequest) -> HookReply:
        reply: asyncio.Future[HookReply] = loop.create_future()
        await requests.put((request, reply))
        return await reply

    os.set_inheritable(descriptor, False)
    loop = asyncio.new_event_loop()
    requests: asyncio.Queue[tuple[HookRequest, asyncio.Future[HookReply]]] = asyncio.Queue(1)
    scorer = rpc.Peer(CODEC, enqueue)
    running = loop.create_task(scorer.run(rpc.streams_of(socket.socket(fileno=descriptor))))
    running.add_done_callback(lambda _: os._exit(1))
    while True:
        request, reply = loop.run_until_complete(requests.get())
        reply.set_result(_run(request, scorer, loop))


if __name__ == "__main__":
    main(int(sys.argv[1]))
