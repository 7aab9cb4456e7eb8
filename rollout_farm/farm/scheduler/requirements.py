"""What a job needs of a node, worked out once for its group."""

from rollout_farm.config.config import Config
from rollout_farm.farm.plan import Group
from rollout_farm.farm.preflight import need_of, pickled
from rollout_farm.farm.scheduler.dispatch import Requirements
from rollout_farm.farm.scheduler.jobs import Job, RegradeJob, ReviewJob
from rollout_farm.rollout.context import sandbox_spec
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.hooks import Hooks


class RequirementsFinder:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._hooks: dict[str, Hooks] = {}
        self._last: tuple[Group, Requirements] | None = None
        """A group's jobs come one after another, but for retries."""

    def of(self, job: Job) -> Requirements:
        if isinstance(job, RegradeJob):
            return Requirements(b"")
        if self._last is None or self._last[0] is not job.group:
            self._last = job.group, self.of_group(job.group)
        needs_no_sandbox = isinstance(job, ReviewJob) and job.work.node is None
        return Requirements(self._last[1].task) if needs_no_sandbox else self._last[1]

    def of_group(self, group: Group) -> Requirements:
        config = (group.revision.config if group.revision else self._config).of(group.taskset)
        taskset = config.taskset(group.taskset)
        hooks = self._hooks[group.taskset] = self._hooks.get(group.taskset) or Hooks(taskset)
        harness = next(each for each in config.harnesses if each.label == group.harness)
        spec = sandbox_spec(group.task, hooks, harness, config.runtime, config.program)
        image = spec.compose or spec.image or spec.build if spec and not config.runtime.is_remote else None
        sets_up = bool(spec or hooks.of("setup")) or type(taskset).attend is not Taskset.attend
        return Requirements(pickled(group.task), need_of(spec, config), str(image) if image else None, sets_up)
