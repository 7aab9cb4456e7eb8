"""Decides whose doing it is when an attempt cannot be graded, or when its score is in doubt.

A reward is the agent's doing, and the agent's doing always gets its reward. Runtimes, tasksets, harnesses and judges
only report: a `Failure` where they know that the fault is ours, `Unexplained` where they do not. No error's text is
evidence, as the agent may have written it.

    evidence that the fault is ours                       no reward; the stage that failed is repeated
    it fails again on this work, and a control passes     the taskset's floor
    the control fails too                                 the task is broken, and its group has no rewards
"""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from msgspec.structs import replace

from rollout_farm.errors import BadImage, Component, ConfigError, Failure, Unexplained, describe, first_of
from rollout_farm.runtimes.base import Evidence
from rollout_farm.trace.outcome import Blame, Mishap, Outcome, every_agent
from rollout_farm.tracebacks import is_outage, is_typo, place_of

_READS_THE_AGENTS_WORK = ("harness", "grader", "judge", "program")
_IN_A_SANDBOX = ("grader", "sandbox", "image")
_TAKES_THE_WORK_WITH_IT = ("proxy", "worker", "store", "environment")
_MOST_CHARACTERS = 8000


class Unreachable(Unexplained):
    """Code on the node could not reach a service. Only an agent that is not isolated could be the one serving it."""


class Typo(Unexplained):
    """A reward names something that does not exist. The agent only chose the branch, maybe by being right."""


def of_exception(component: Component, error: BaseException, who: str = "", home: str = "") -> Failure:
    """What an exception in the stage of `component` says.

    `who` raised it, such as "reward Sums.correct", and is defined in the file `home`.
    """
    if isinstance(error := first_of(error), Failure):
        return error
    message = f"{who} raised {describe(error):.2000}" if who else describe(error)
    if isinstance(error, ConfigError) or component not in _READS_THE_AGENTS_WORK:
        return Failure(component, message, retry=not isinstance(error, ConfigError))
    kind = Unreachable if is_outage(error) else Typo if is_typo(error, home) else Unexplained
    failure = kind(component, message)
    failure.cause = f"{who or component}: {place_of(error, home)}"
    failure.traceback = "".join(traceback.format_exception(error))[-_MOST_CHARACTERS:]
    return failure


def with_evidence(failure: Failure | None, evidence: Evidence, exposed: bool = False) -> Failure | None:
    """What went wrong, given what a sandbox's runtime saw. `exposed`: the agent had the node's own network."""
    if evidence.over_limit:
        return Unexplained("sandbox", evidence.over_limit)
    if evidence.outside:
        return Failure("sandbox", evidence.outside)
    if isinstance(failure, Unreachable) and not exposed:
        return Failure(failure.component, failure.message)
    return failure


def loses_the_work(failure: Failure, evidence: Evidence) -> bool:
    """Whether the agent must be sampled again. `evidence` is of its own sandbox."""
    gone = failure.component in _TAKES_THE_WORK_WITH_IT or evidence.outside is not None
    return gone and not isinstance(failure, Unexplained)


def mishap_of(failure: Failure) -> tuple[Mishap, ...]:
    """The exception in the user's code that it stands for, if any."""
    if not failure.traceback:
        return ()
    return (
        Mishap("crash" if failure.component == "harness" else "grader_exception", failure.cause, failure.traceback),
    )


def cause_of(failure: Failure) -> str:
    return failure.cause or f"{failure.component}: {failure.message.partition(chr(10))[0]:.200}"


def ungraded(outcome: Outcome, failure: Failure, floor: float) -> Outcome:
    """At the floor until a control has spoken."""
    floored = Mishap("floor", cause_of(failure), failure.traceback or str(failure))
    return replace(
        outcome,
        status="scored",
        reward=floor,
        flagged=False,
        component=failure.component,
        mishaps=(*outcome.mishaps, *mishap_of(failure), floored),
        blame=Blame("unknown", f"{failure!s:.{_MOST_CHARACTERS}}", isinstance(failure, Typo)),
    )


def doubted(outcome: Outcome) -> Outcome:
    """Graded, but it got nothing on a task on which nobody has yet got anything on its node."""
    return replace(outcome, blame=Blame("unknown", "it was graded, and got nothing"))


def voided(outcome: Outcome, failure: Failure, on: Literal["task", "grader", "farm"] = "farm") -> Outcome:
    """No agent of it has a reward. The parts that were worked out stay, so that a rescore can finish the job."""
    on = "task" if isinstance(failure, BadImage) else on
    error = f"{failure!s:.{2 * _MOST_CHARACTERS}}"
    return replace(
        outcome,
        status="failed",
        reward=None,
        flagged=False,
        error=error,
        component=failure.component,
        retry=failure.retry,
        blame=Blame(on, error),
        mishaps=(*(mishap for mishap in outcome.mishaps if mishap.kind != "floor"), *mishap_of(failure)),
        others=tuple(voided(other, failure, on) if other.status == "scored" else other for other in outcome.others),
    )


def doubts_in(outcome: Outcome) -> list[Outcome]:
    """Those of an attempt's agents that await a control."""
    return [each for each in every_agent([outcome]) if each.blame and each.blame.on == "unknown"]


def is_graded(outcome: Outcome) -> bool:
    return outcome.status == "scored" and not outcome.floored


@dataclass(frozen=True, slots=True)
class Trial:
    """How a task's own solution fared on this node."""

    result: Literal["earns", "earns_nothing", "unknown"]
    """It is unknown if a fault of ours got in the way."""
    account: str


class Controls(Protocol):
    """Each costs something, so it is asked only if nothing cheaper has decided."""

    async def solution(self) -> Trial | None:
        """None if the task has no solution."""

    async def spares_the_idle(self, doubt: Outcome) -> bool:
        """Whether an agent that does nothing gets past the stage that failed on `doubt`."""

    def can_replay(self, doubt: Outcome) -> bool:
        """Whether the stage that failed on `doubt` needs only a task and a trace."""

    async def failure_on(self, doubt: Outcome, other: Outcome | None) -> str | None:
        """Why that stage now fails on this task and the trace of `other`; with None, on a plain right answer."""


@dataclass(frozen=True, slots=True)
class Peers:
    """Other rollouts, which are controls that have been paid for already."""

    group: Sequence[Outcome]
    """Those that have ended, every agent of them."""
    stranger: Outcome | None
    """A graded one of any task, of the same taskset under the same harness."""
    last_chance: bool
    """Whether it is no use to wait for one."""


async def verdict(doubt: Outcome, peers: Peers, controls: Controls) -> Blame:
    """On "unknown" only where nothing of the taskset has been graded yet, and something still may be."""
    found = await _by_controls(doubt, peers, controls)
    if found.on == "agent" and doubt.blame and doubt.blame.typo:
        return Blame("grader", "no reply can be the cause of that")
    return found


async def _by_controls(doubt: Outcome, peers: Peers, controls: Controls) -> Blame:
    graded = [each for each in peers.group if is_graded(each) and each.identity != doubt.identity]
    trusted = [each for each in graded if not doubts_in(each)]
    if not doubt.floored or not controls.can_replay(doubt):
        if any(each.node == doubt.node for each in trusted):
            return Blame("agent", "another rollout of the task was graded on the same node")
    elif graded:
        if not await controls.failure_on(doubt, graded[0]):
            return Blame("agent", "the same grader works on another rollout of the task")
        return Blame("farm", "the grader now fails on a rollout that it had graded")
    # A judge reads the task in the trace, so another task's trace would not try this one.
    elif doubt.component != "judge" and peers.stranger and not await controls.failure_on(doubt, peers.stranger):
        return Blame("agent", "the same grader works on this task with another task's rollout")
    elif not await controls.failure_on(doubt, None):
        return Blame("agent", "the same grader works on a plain answer to the task")
    elif doubt.component == "judge":
        return Blame("task", "the judge also fails on a plain answer to the task")

    # A solution runs under no harness, and is shown to no judge, so it says nothing of them.
    if doubt.component in (None, *_IN_A_SANDBOX) and (trial := await controls.solution()):
        if trial.result == "earns":
            return Blame("agent", trial.account)
        return Blame("farm" if trusted or trial.result == "unknown" else "task", trial.account)
    if not doubt.floored:
        return Blame("agent", "the task has no solution to check the grader with")
    if peers.stranger and controls.can_replay(doubt):
        # A reply to another task may lack what this one asks for, so it condemns the task only by failing alike.
        causes = {mishap.cause for each in peers.group for mishap in each.mishaps}
        if await controls.failure_on(doubt, peers.stranger) in causes:
            return Blame("task", "on this task, the grader fails alike on another task's rollout that it had graded")
    if graded or peers.stranger:
        return Blame("agent", "other rollouts of the taskset were graded")
    # A bug in a Python reward may well lie beyond the branch that an idle agent takes.
    in_sandbox = doubt.component in _IN_A_SANDBOX and not any(each.kind == "grader_exception" for each in doubt.mishaps)
    if in_sandbox and await controls.spares_the_idle(doubt):
        return Blame("agent", "it does not befall an agent that does nothing")
    return Blame("task" if peers.last_chance else "unknown", "no rollout of the taskset could be graded")


def ruled(outcome: Outcome, verdicts: dict[str, Blame], parts: Sequence[str]) -> Outcome:
    """`outcome` once the verdicts on its agents are in, by trace. An attempt stands or falls as one.

    Those of a solver's `parts` of the reward that were not worked out get the floor too, or their means would flatter.
    """
    agents = []
    for each in every_agent([outcome]):
        if (blame := verdicts.get(each.identity.trace_id)) and each.blame and blame.on != "unknown":
            evidence = f"{each.blame.evidence}; {blame.evidence}"
            if blame.on != "agent":
                component = each.component or "grader"
                failure = Failure(component, evidence.removeprefix(f"{component}: "), retry=False)
                return voided(outcome, failure, blame.on)
            floors = dict.fromkeys(parts, each.reward or 0.0) if each.floored and "run" in each.timing else {}
            each = replace(each, rewards=floors | each.rewards, blame=Blame("agent", evidence))
        agents.append(each)
    return replace(agents[0], others=tuple(agents[1:]))
