"""One rollout in this process, with the proxy, harness, sandbox and scoring of a run. Nothing is stored.

The rollout has a thread of its own. The caller's thread is left for isolated hooks, and for Ctrl-C.
"""

import asyncio
import inspect
import os
import sys
import threading
import uuid
from bdb import BdbQuit
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source, apply_override, read_source
from rollout_farm.dialects.base import Reply, Request
from rollout_farm.errors import ApiError, ConfigError
from rollout_farm.farm.contexts import contexts
from rollout_farm.farm.models import local_proxy
from rollout_farm.farm.plan import group_id, rollout_seed
from rollout_farm.farm.preflight import survey
from rollout_farm.harnesses.base import Harness
from rollout_farm.proxy.answerers import http_session
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.rollout.team import play
from rollout_farm.runtimes.base import Owner
from rollout_farm.store.spool import TraceSpool
from rollout_farm.store.traces import receipt_of
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.hooks import exception_reporter
from rollout_farm.tasksets.source import iter_listed
from rollout_farm.tasksets.task import Refused, Task
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Identity, Outcome, Receipt, every_agent
from rollout_farm.trace.secrets import Secrets
from rollout_farm.trace.trace import Trace
from rollout_farm.trying.clock import DebuggableLoop
from rollout_farm.trying.printing import Printer
from rollout_farm.trying.scorer import InProcessScorer, MainThread, copy_globals

if TYPE_CHECKING:
    from rollout_farm.testing.endpoint import Script

T = TypeVar("T")
Part = TypeVar("Part", Taskset, Harness)
_SEARCHED_OF_ENDLESS = 100_000


@dataclass(frozen=True, slots=True)
class TryResult:
    """How one rollout went."""

    graded: bool
    """False if it failed, or if a run would have asked a control whether it gets the floor."""
    reward: float | None
    """The weighted sum of the rewards. It is None unless the rollout was graded."""
    rewards: dict[str, float]
    """The value of each reward, by its name."""
    metrics: dict[str, float]
    """The value of each metric, by its name."""
    error: str | None
    """Why it was not graded."""
    trace: Trace
    """The trace of the agent, or of a team's lead. It is empty if set-up failed."""


def try_rollout(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *overrides: str,
    task: str | None = None,
    taskset: str | None = None,
    harness: str | None = None,
    script: "Script | None" = None,
    show_prompt: bool = False,
) -> TryResult:
    """Run one rollout of a config file, or of a dict of its sections, in this process. It is printed, and not stored.

        assert rf.try_rollout("farm.toml", task="add-2", script=lambda _: rf.Message.of("assistant", "4")).reward == 1

    It takes the first task, taskset and harness unless you name others. `script` replies in place of `[model]`, as for
    a `ScriptedEndpoint`. Raises ConfigError for a bad config, and whatever `script` raises.
    """
    if isinstance(config, Mapping):
        source = Source(deepcopy(dict(config)), Path.cwd())
        for override in overrides:
            apply_override(source.values, override)
    else:
        source = read_source(Path(config), overrides)
    if isinstance(run := source.values.setdefault("run", {}), dict):
        run.setdefault("output", "unused")
    if script:
        source.values["model"] = {"name": "scripted", "engine": "endpoint", "base_url": "http://127.0.0.1/v1"}
    loaded = Config.load(source)
    for each in (*loaded.tasksets, *loaded.held_out):
        copy_globals(sys.modules[type(each).__module__])
    narrowed, chosen, place = _narrowed(loaded, task, taskset, harness)
    main = MainThread.if_free()
    return _run_on_a_thread(_try(narrowed, source.folder, chosen, place, script, show_prompt, main), main)


async def _try(
    config: Config,
    folder: Path,
    task: Task,
    place: int,
    script: "Script | None",
    show_prompt: bool,
    main: MainThread | None,
) -> TryResult:
    [taskset], [harness], traces = config.tasksets, config.harnesses, UnstoredTraces()
    script_errors: list[Exception] = []
    printer = Printer(Secrets(taskset.secrets()))
    exception_reporter.set(partial(_report, printer, asyncio.current_task()))
    async with AsyncExitStack() as stack:
        if script and config.model:
            from rollout_farm.testing.endpoint import ScriptedEndpoint

            url = (await stack.enter_async_context(ScriptedEndpoint(_checked(script, script_errors)))).url
            config = config.model_copy(update={"model": config.model.model_copy(update={"base_url": (url,)})})
        up_to_task = taskset.model_copy(update={"limit": place})
        found = await survey(config.model_copy(update={"tasksets": (up_to_task,)}), folder, "eval")
        for refused in found.refused[taskset.label]:
            if refused.id == task.id:
                raise ConfigError(f"the task {task.id!r} is refused: {refused.cause}")
        if found.sandboxed:
            await config.runtime.probe()
        for warning in found.warnings:
            printer.section(f"warning: {warning}")

        host = await stack.enter_async_context(local_proxy(config, folder, cast(TraceSpool, traces), printer.section))
        host.proxy.observer = printer.messages
        http = await stack.enter_async_context(http_session())
        made = await stack.enter_async_context(contexts(config, folder, Owner(uuid.uuid4().hex[:16], "try"), http))
        scorer = await stack.enter_async_context(InProcessScorer(folder, config.limits.reward_timeout, main))
        context = replace(made[taskset.label, harness.label], scorer=scorer, group_size=1)

        # These are what a run gives the first rollout of the task.
        group = group_id(taskset.label, harness.label, task.id, 0)
        identity = Identity(
            uuid.uuid4().hex, f"{group}-0", 1, group, task.id, task.digest(), taskset.label, harness.label
        )
        seed = rollout_seed(identity.rollout_id, config.run.seed)
        printer.section(f"task {task.id} of {taskset.label}, under {harness.label}")
        outcome = await play(identity, task, seed, context, ProxyClient(host.address))

    if script_errors:
        raise script_errors[0]
    agents = config.program.agents if config.program else {}
    for each in every_agent([outcome]) if show_prompt else ():
        if (trace := traces.by_id.get(each.identity.trace_id)) and (each.lead or each.identity.role in agents):
            name = agents[each.identity.role].model if each.identity.role in agents else None
            printer.prompt(each.identity.agent, trace, config.model if name is None else config.models[name])
    for judge in context.judges:
        if judge.ranks_groups:
            printer.section(f"the judge {judge.label} is left out, as it compares the rollouts of a group")
    result = _result(outcome, traces.by_id.get(outcome.identity.trace_id) or Trace(id=outcome.identity.trace_id))
    printer.outcome(outcome, result.graded)
    return result


def _checked(script: "Script", errors: list[Exception]) -> "Script":
    """What a test's script raises, such as a failed assertion, goes to `errors`, and is no outage to wait out."""

    async def checked(request: Request) -> Message | Reply:
        try:
            said = await given if inspect.isawaitable(given := script(request)) else given
            if not isinstance(said, Message | Reply):
                raise TypeError(f"the script gave {said!r:.80}; give a message, as rf.Message.of('assistant', '4')")
        except ApiError:
            raise
        except Exception as error:
            errors.append(error)
            raise ApiError("invalid", "the script raised") from error
        return said

    return checked


def _report(printer: Printer, rollout: asyncio.Task[Any] | None, error: BaseException) -> None:
    """Ctrl-C in a hook, or `quit` in a debugger, ends the whole rollout. This may be called on any thread."""
    if rollout and isinstance(error, BdbQuit | KeyboardInterrupt):
        rollout.get_loop().call_soon_threadsafe(rollout.cancel)
    else:
        printer.exception(error)


def _result(outcome: Outcome, trace: Trace) -> TryResult:
    floor = next((m for each in every_agent([outcome]) for m in each.mishaps if m.kind == "floor"), None)
    if outcome.status == "failed" or floor:
        return TryResult(False, None, {}, outcome.metrics, outcome.error or (floor.traceback if floor else None), trace)
    return TryResult(True, outcome.reward, outcome.rewards, outcome.metrics, None, trace)


class UnstoredTraces:
    """The two methods that a proxy calls on its spool, with nothing stored."""

    def __init__(self) -> None:
        self.by_id: dict[str, Trace] = {}

    async def add(self, identity: Identity, trace: Trace) -> Receipt:
        self.by_id[identity.trace_id] = trace
        return receipt_of(trace, "")

    async def stored(self, file: str) -> None:
        pass


def _narrowed(
    config: Config, task_id: str | None, taskset: str | None, harness: str | None
) -> tuple[Config, Task, int]:
    """The config with one harness, and one taskset; the chosen task; and its place among the tasks, from 1."""
    if not (tasksets := (*config.tasksets, *config.held_out)):
        raise ConfigError("the config has no [[tasksets]] section")
    _named(config.harnesses_in_use, harness, "harness")
    seen: list[str] = []
    named = _named(tasksets, taskset, "taskset")
    runs_under = [each for each in named if harness in (None, *(h.label for h in config.of(each.label).harnesses))]
    for each in runs_under or named:
        harnesses = _named(config.of(each.label).harnesses, harness, "harness")[:1]
        tasks = islice(iter_listed(each, config.run.seed), _SEARCHED_OF_ENDLESS if each.endless else None)
        for place, task in enumerate(tasks, 1):
            if isinstance(task, Refused):
                if task_id == task.id:
                    raise ConfigError(f"the task {task.id!r} is refused: {task.cause}")
            elif task_id in (None, task.id):
                return config.alone(each).model_copy(update={"harnesses": harnesses}), task, place
            seen.append(task.id)
    similar = get_close_matches(task_id or "", seen[:10_000]) or seen[:3]
    raise ConfigError(f"no task has the id {task_id!r}; some that exist are {', '.join(map(repr, similar))}")


def _named(parts: Sequence[Part], name: str | None, kind: str) -> tuple[Part, ...]:
    if found := tuple(part for part in parts if name in (None, part.label)):
        return found
    raise ConfigError(f"the config has no {kind} {name!r}; it has {', '.join(repr(part.label) for part in parts)}")


def _run_on_a_thread(work: Coroutine[Any, Any, T], main: MainThread | None) -> T:
    """At Ctrl-C it cancels `work`, and waits until that has closed its sandboxes, or for a second Ctrl-C."""
    loop, ended = DebuggableLoop(), Future[None]()
    task = loop.create_task(work)

    def run() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set_result(None)

    threading.Thread(target=run, name="rollout", daemon=True).start()
    try:
        if main:
            main.serve_until(ended)
        wait([ended])
    except BaseException:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(task.cancel)
        wait([ended])
        raise
    if task.cancelled():
        raise KeyboardInterrupt
    return task.result()
