"""The folder that `rescore`, `reshard` or `proxy` writes, and the driver that fills it."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import StorageError
from rollout_farm.farm.driver import Driver
from rollout_farm.farm.in_process import InProcess
from rollout_farm.farm.plan import Group, Mode, Regrade
from rollout_farm.farm.report.logs import CommandLog, secrets_of
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.farm.run_context import RunContext
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.alarm import Alarm
from rollout_farm.farm.scheduler.scheduler import Schedule
from rollout_farm.farm.task_source import TaskSource
from rollout_farm.store.checkpointer import Checkpointer
from rollout_farm.store.commits import Journal
from rollout_farm.store.events import Drop
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.lease import Lease
from rollout_farm.store.manifest import write_summary
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome

_NO_TASK = Task(id="stored", prompt="")


def stored_group(
    outcomes: Sequence[Outcome], regrade: Regrade | None = None, trains: bool = True, dropped: Drop | None = None
) -> Group:
    """What a task source gives the driver for rollouts that have run already."""
    who = outcomes[0].identity
    about = who.group_id, who.taskset, who.harness, _NO_TASK, who.task_digest, len(outcomes)
    return Group(*about, stored=tuple(outcomes), regrade=regrade, trains=trains, dropped=dropped)


class OutputRun:
    """Call `replay`, and then `drive` once or more. Both may be repeated."""

    def __init__(self, config: Config, run_context: RunContext, manifest: Mapping[str, Any], log: CommandLog) -> None:
        self.folder, self.run_context, self.manifest, self.log = run_context.output, run_context, manifest, log
        self.stopping = False
        self.run_state: RunState | None = None
        """The latest that was replayed. The summary is made from it."""
        self.summary: dict[str, Any] = {}
        """Filled in as the command ends. Keys that are put here before are kept, unless the run state has them too."""
        self._config = config
        self._driver: Driver | None = None

    async def replay(self, run_state: RunState) -> None:
        """Fold the folder's commits into `run_state`, which the next drives go on with."""
        # This turns the alarm off: it has struck rollouts run again, which stored ones cannot be.
        run_state.alarm = Alarm(self._config.run.model_copy(update={"max_failed": 1}))
        self._journal = Journal(self.folder)
        await asyncio.to_thread(run_state.replay, self.folder, self._journal)
        self.run_state = run_state

    def count_committed(self) -> set[str]:
        """Add all groups of earlier commands to the summary, for a drive that will not see them. Gives their ids."""
        run_state = self.run_state
        assert run_state is not None
        ids = {*run_state.closed_earlier, *run_state.open_earlier}
        run_state.closed_earlier.clear()
        while run_state.open_earlier:
            run_state.count_group(list(run_state.open_earlier.popitem()[1].values()))
        return ids

    async def drive(self, mode: Mode, source: TaskSource, executor: InProcess | None = None) -> bool:
        """Whether it finished. "eval" only commits the groups, and "generate" also cuts them into steps."""
        config, run_state = self._config, self.run_state
        assert run_state is not None
        if self.stopping:
            return False
        schedule = Schedule(config, mode, run_state)
        executor = executor or InProcess(config, self.run_context, self.manifest, models={})
        self._driver = Driver(config, self.folder, self._journal, run_state, schedule, source, executor, self.log)
        return await self._driver.run()

    def stop(self) -> None:
        self.stopping = True
        if self._driver:
            self._driver.stop()


@asynccontextmanager
async def open_output(
    config: Config, source: Source, manifest: Mapping[str, Any], reporter: Reporter
) -> AsyncIterator[OutputRun]:
    """Holds `run.output`, keeps a log there, and writes its summary however the command ends."""
    folder = RunFolder(config.run.output)
    async with Lease(folder), Checkpointer(folder):
        with CommandLog(reporter, folder, secrets_of(config, source.values)) as log:
            output = OutputRun(config, RunContext.issue(manifest["run_id"], source, folder), manifest, log)
            state = "failed"
            try:
                yield output
                state = "stopped" if output.stopping else "finished"
            finally:
                if output.run_state:
                    output.summary |= output.run_state.summary() | {"state": state}
                    with suppress(*(StorageError,) if state == "failed" else ()):
                        write_summary(folder, output.summary)
