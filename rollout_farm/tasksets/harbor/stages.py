"""Runs the stages of one attempt at a Harbor task: prepare the sandbox, run the agent, and grade."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from statistics import fmean

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.harbor.files import upload
from rollout_farm.tasksets.harbor.plan import Stage
from rollout_farm.tasksets.harbor.readiness import (
    as_root,
    grading_failure,
    make_ready,
    output_of,
    setup_failure,
    wait_until_healthy,
)
from rollout_farm.tasksets.harbor.task import HarborTask
from rollout_farm.tasksets.harbor.variables import HostVariables
from rollout_farm.tasksets.harbor.verifier import Verifier
from rollout_farm.tasksets.hooks import Score
from rollout_farm.tasksets.toolbox import clip
from rollout_farm.trace.outcome import Mishap


@dataclass(slots=True)
class Progress:
    scratch: Path
    """A folder on the node that lasts as long as the attempt."""
    image_has_tests: bool = False
    stage: int = 0
    verifier: Verifier | None = None
    """The current stage's verifier, once its agent has ended."""
    graded: dict[int, dict[str, float]] = field(default_factory=dict)
    """The rewards by stage, so that grading one again replaces its rewards."""
    forged: bool = False


class StageRunner:
    """It keeps its progress in the attempt's state, so each hook can make its own."""

    def __init__(self, attempt: Attempt, variables: HostVariables) -> None:
        assert isinstance(attempt.task, HarborTask)
        self._attempt, self._task, self._plan = attempt, attempt.task, attempt.task.plan
        self._variables = variables

    @property
    def _progress(self) -> Progress:
        progress: Progress = self._attempt.state["harbor"]
        return progress

    @property
    def _stage(self) -> Stage:
        return self._plan.stages[self._progress.stage]

    async def run(self) -> None:
        """Every stage but the last is graded here. The last is left to `score`, when the trace is sealed."""
        attempt, plan, environment = self._attempt, self._plan, self._plan.manifest.environment
        progress = self._progress
        attempt.logs["harbor"] = _notes(self._task)
        progress.image_has_tests = await make_ready(attempt.sandbox, plan.sandbox_plan, plan.folder, setup_failure)
        servers = [
            server.model_copy(update={"headers": self._variables.resolve(server.headers, embedded=True)})
            for server in environment.mcp_servers
        ]
        for progress.stage, stage in enumerate(plan.stages):
            await self._prepare()
            await attempt.run_agent(
                stage.instruction,
                timeout=stage.timeout,
                user=stage.user,
                network=stage.network,
                mcp_servers=servers,
                skills=environment.skills_dir,
            )
            progress.verifier = self._verifier()
            if stage is not plan.stages[-1]:
                await attempt.graded(self._grade)
                rewards = progress.graded.get(progress.stage, {})
                if progress.forged or any(rewards.get(key, -inf) < least for key, least in stage.min_reward.items()):
                    return

    async def score(self, reward_key: str | None, floor: float) -> Score:
        """Each call runs the last stage's tests anew."""
        manifest, progress = self._plan.manifest, self._progress
        if self._stage is self._plan.stages[-1] and not progress.forged:
            await self._grade()
        if progress.forged:
            return Score(floor, {"forged_reward": 1})
        graded = list(progress.graded.values())
        counted = graded[-1:] if manifest.multi_step_reward_strategy == "final" else graded
        values = {key: fmean(each.get(key, 0) for each in counted) for rewards in counted for key in rewards}
        if reward_key and reward_key not in values:
            raise grading_failure(f"reward_key = {reward_key!r} is not among {', '.join(values)}")
        metrics = {key: value for key, value in values.items() if key != "reward"} | {"forged_reward": 0.0}
        if manifest.steps:
            metrics["steps"] = len(progress.graded)
        return Score(values.get(reward_key or "reward", fmean(values.values())), metrics)

    async def solve(self) -> None:
        plan, stage, sandbox = self._plan, self._stage, self._attempt.sandbox
        if not (stage.solution / "solve.sh").is_file():
            raise Failure("harness", f"task {self._task.id!r} has no solution/solve.sh", retry=False)
        try:
            self._variables.check("solution.env", plan.manifest.solution.env)
        except ConfigError as error:
            raise Failure("harness", str(error), retry=False) from None
        await as_root(sandbox, "rm -rf /solution && mkdir /solution", setup_failure)
        await upload(sandbox, [stage.solution], plan.folder, "/solution")
        env = {"DEBIAN_FRONTEND": "noninteractive", **self._variables.resolve(plan.manifest.solution.env)}
        result = await sandbox.exec("/solution/solve.sh", user=stage.user, env=env, timeout=stage.timeout or 3600)
        log = f"{output_of(result)}\n[exit status {result.exit_code}]"
        self._attempt.logs[f"solution/{stage.name}".rstrip("/")] = clip(self._variables.redact(log))

    async def cheat(self) -> None:
        script = Path(__file__).with_name("cheat.sh").read_text()
        result = await self._attempt.sandbox.exec(script, user=self._stage.user)
        self._attempt.logs["cheat"] = clip(self._variables.redact(output_of(result)))

    async def _prepare(self) -> None:
        plan, stage, sandbox = self._plan, self._stage, self._attempt.sandbox
        fault = grading_failure if self._progress.stage else setup_failure
        if self._progress.stage:
            await self._attempt.set_network(plan.manifest.environment.baseline)
        if stage.workdir:
            try:
                await upload(sandbox, [stage.workdir], plan.folder, sandbox.workdir)
            except OSError as error:
                raise fault(f"step {stage.name!r}: its files could not be copied: {error}") from error
        if stage.workdir and (stage.workdir / "setup.sh").is_file():
            result = await sandbox.exec(
                ["bash", "setup.sh"], user=stage.user, timeout=plan.sandbox_plan.spec.build_timeout
            )
            if result.exit_code:
                output = self._variables.redact(output_of(result))[-500:]
                raise fault(f"step {stage.name!r}: setup.sh failed: {output}")
        await wait_until_healthy(sandbox, stage.healthcheck, stage.user, fault)

    def _verifier(self) -> Verifier:
        plan, stage, progress = self._plan, self._stage, self._progress
        return Verifier(
            attempt=self._attempt,
            root=plan.folder,
            grading=stage.grading,
            variables=self._variables,
            log_name=f"verifier/{stage.name}".rstrip("/"),
            scratch=progress.scratch / str(progress.stage),
            last=stage is plan.stages[-1],
            image_has_tests=progress.image_has_tests,
        )

    async def _grade(self) -> float | None:
        """The least of the stage's rewards, or None if they are forged."""
        progress = self._progress
        assert progress.verifier
        if (rewards := await progress.verifier.grade()) is None:
            progress.forged = True
            self._attempt.note(Mishap("floor", "its reward was forged"))
            return None
        progress.graded[progress.stage] = rewards
        return min(rewards.values())


def _is_watched(stage: Stage) -> bool:
    return bool(stage.grading.pass_check and any(stage.grading.pass_check.required.values()))


def _notes(task: HarborTask) -> str:
    """For the record: the time that the task was given, and where this run departs from its task.toml."""
    plan, notes = task.plan, []
    for stage in plan.stages:
        agent = f"{stage.timeout:g} s" if stage.timeout else "no limit"
        notes.append(f"Timeouts of {stage.name or 'the task'}: agent {agent}, verifier {stage.grading.timeout:g} s.")
    notes.append("limits.timeout, if the config sets it, replaces the agent's.")
    if task.overrides:
        notes.append(f"Overridden by the config: {task.overrides}.")
    if not all(stage.grading.separate or _is_watched(stage) for stage in plan.stages):
        notes.append("Its tests cannot all be watched, so an agent that is root may be able to rig their runner.")
    return "\n".join(notes)
