"""Makes a fork ready: an `eval` of the forked run's config, whose groups begin at turns of its traces."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.config.taskset_run import without_own
from rollout_farm.errors import ConfigError
from rollout_farm.farm.forks.plan import ForkPlan
from rollout_farm.farm.forks.recorded import (
    Recorded,
    edited_code,
    explaining_paths,
    is_same_model,
    only_harnesses,
    replayable,
)
from rollout_farm.farm.stored.old_run import refuse_output_within
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.reader import Run
from rollout_farm.trace.outcome import Outcome


@dataclass(frozen=True, slots=True)
class Fork:
    """Give `source` and `plan` to `launch`."""

    source: Source
    plan: ForkPlan
    warnings: list[str]

    def report(self, rollout: Recorded) -> dict[str, Any]:
        """What has been measured of one rollout."""
        who, values = rollout.outcome.identity, self.plan.values[rollout.end.trace_id]
        return {
            "trace_id": who.trace_id,
            "taskset": who.taskset,
            "task_id": who.task_id,
            "reward": rollout.outcome.reward,
            "num_turns": rollout.end.turn,
            "turns": [asdict(values[turn]) for turn in sorted(values)],
            "lost_at": self.plan.search(rollout).lost_at if self.plan.searches else None,
        }


def prepare_fork(
    run: Run, outcomes: Sequence[Outcome], source: Source, turns: Sequence[int] | None, count: int, output: str
) -> Fork:
    """Without `turns`, it is a search. It starts nothing, and raises ConfigError for all that it can foresee."""
    refuse_output_within(run, folder := RunFolder(output))
    if not isinstance(section := source.values.get("run", {}), dict):
        raise ConfigError("run: write it as a [run] section")
    values = source.values | {"run": section | {"output": folder.uri, "group_size": count}}
    values["tasksets"] = without_own(values["tasksets"], ("group_size", "advantages", "tree"))
    with explaining_paths(source.folder):
        config = Config.load(Source(values, source.folder))
        same_model = is_same_model(run, config, source.folder)
        rollouts = replayable(run, outcomes, config, same_model)
    for rollout in rollouts:
        for turn in turns or ():
            rollout.check_turn(turn)
        if turns is None and (reason := why_no_search(rollout.outcome, config.run.pass_reward)):
            raise ConfigError(f"there is no lost turn to search for in {rollout.end.trace_id}: {reason}")

    warnings = edited_code(run, config, source.folder)
    # Every group has a best rollout and the same mean, so a ranking says nothing of the turn that they share.
    judges = list(zip(values.get("judges", ()), config.judges, strict=True))
    values["judges"] = [section for section, judge in judges if not judge.ranks_groups]
    warnings += [f"warning: the judge {j.label} is left out, as it only ranks" for _, j in judges if j.ranks_groups]
    version = max(each.receipt.policy_end or 0 for each in outcomes if each.receipt)
    if version and same_model:
        warnings.append(
            f"warning: weights of version {version} made the trace, but the endings come from the model as the config "
            "names it; for those weights, add model.name=THEIR_FOLDER"
        )
    source = only_harnesses(Source(values, source.folder), config, {each.identity.harness for each in outcomes})
    return Fork(source, ForkPlan(config, rollouts, turns), warnings)


def why_no_search(outcome: Outcome, pass_reward: float) -> str | None:
    if outcome.reward is None:
        return "it has no reward"
    if outcome.reward >= pass_reward and not outcome.flagged:
        return f"its reward of {outcome.reward:g} is a pass; raise run.pass_reward to ask for more"
    return None if outcome.receipt and outcome.receipt.num_turns else "it has no turn"
