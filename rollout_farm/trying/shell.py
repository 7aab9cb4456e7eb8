"""`rollout-farm shell`: replays a stored rollout in this process, and runs a command in its sandbox at some turn."""

import asyncio
import dataclasses
import signal
import uuid
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, cast

from msgspec.structs import replace

from rollout_farm.config.config import Config
from rollout_farm.config.masking import without_masked_entries
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, Failure, RunError, counted
from rollout_farm.farm.contexts import contexts
from rollout_farm.farm.forks.recorded import (
    edited_code,
    explaining_paths,
    find_outcome,
    harness_of,
    replayable,
    source_of,
    with_overrides,
)
from rollout_farm.farm.models import local_proxy
from rollout_farm.farm.plan import rollout_seed
from rollout_farm.proxy.answerers import http_session
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.rollout.context import sandbox_spec
from rollout_farm.rollout.resuming import paused_at
from rollout_farm.runtimes.base import Owner
from rollout_farm.store.reader import Run
from rollout_farm.store.spool import TraceSpool
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.trace.prefix import Prefix
from rollout_farm.trying.attach import attach
from rollout_farm.trying.rollout import UnstoredTraces


async def open_shell(
    run: Run,
    trace_id: str,
    turn: int | None,
    command: Sequence[str],
    file: Path | None,
    overrides: Sequence[str],
    say: Callable[[str], None],
) -> int:
    """Gives the exit status of the command, or of the shell. The policy is never called, and nothing is stored."""
    outcome = find_outcome(run, trace_id)
    who, source = outcome.identity, source_of(run, [outcome], Path.cwd(), file)
    values: dict[str, Any] = source.values | {
        "judges": [],
        "run": source.values.get("run", {}) | {"output": run.folder.uri},
    }
    for name in {"model", "models"} & values.keys():  # As a rule they are not started, so they need no keys.
        values[name] = without_masked_entries(values[name], (name,))
    source = with_overrides(Source(values, source.folder), overrides)
    with explaining_paths(source.folder):
        config = Config.load(source)
        [rollout] = replayable(run, [outcome], config, same_model=False)
    rollout.check_turn(turn := rollout.end.turn if turn is None else turn)
    config = config.alone(taskset := config.taskset(who.taskset))
    config = config.model_copy(update={"harnesses": (harness := harness_of(config, who),)})
    if not sandbox_spec(rollout.task, Hooks(taskset), harness, config.runtime):
        raise ConfigError(f"the task {who.task_id!r} has no sandbox under the harness {who.harness!r}")
    await config.runtime.probe()
    for warning in edited_code(run, config, source.folder):
        say(warning)

    trace = run.trace(outcome, tokens=False)
    assert trace is not None
    prefix = Prefix(trace, turn, model=rollout.end.model, context_window=rollout.end.context_window)
    # A taskset may have models of its own, as for a tool.
    roles = {"policy" if name is None else f"models.{name}" for name in taskset.model_names()}
    say(f"replaying {counted(turn, 'turn')} of {who.task_id} under {who.harness}")
    this_task = asyncio.current_task()
    assert this_task is not None
    for ending in (signal.SIGTERM, signal.SIGHUP):  # So that these too close the sandbox.
        asyncio.get_running_loop().add_signal_handler(ending, this_task.cancel)
    try:
        async with AsyncExitStack() as stack:
            spool = cast(TraceSpool, UnstoredTraces())
            host = await stack.enter_async_context(local_proxy(config, source.folder, spool, say, roles))
            http, owner = await stack.enter_async_context(http_session()), Owner(uuid.uuid4().hex[:16], "shell")
            made = await stack.enter_async_context(contexts(config, source.folder, owner, http))
            identity, seed = replace(who, trace_id=uuid.uuid4().hex), rollout_seed(who.rollout_id, config.run.seed)
            context = dataclasses.replace(made[who.taskset, who.harness], group_size=1)
            attempt = await stack.enter_async_context(
                paused_at(prefix, identity, rollout.task, seed, context, ProxyClient(host.address))
            )
            user, env = (attempt.assignment.user, attempt.assignment.env) if attempt.assignment else (None, {})
            return await attach(attempt.sandbox, command, env, user)
    except Failure as failure:
        raise RunError(f"cannot give the sandbox of {who.trace_id} at turn {turn}: {failure.message}") from None
    except asyncio.CancelledError:
        raise RunError("stopped; the sandbox has been removed") from None
