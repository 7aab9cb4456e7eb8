"""What is stored of an attempt beside its score, and what becomes of one in which something went wrong."""

import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rollout_farm.errors import Component, Failure, Unexplained
from rollout_farm.proxy.control import Sealed
from rollout_farm.scoring import blame
from rollout_farm.scoring.pipeline import answer_to_store
from rollout_farm.tasksets.hooks import report_exception
from rollout_farm.tasksets.toolbox import clip
from rollout_farm.trace.outcome import Identity, Mishap, Outcome
from rollout_farm.trace.secrets import Secrets
from rollout_farm.trace.trace import Stop, Trace

if TYPE_CHECKING:
    from rollout_farm.rollout.attempt import LiveAttempt

MAX_LOG_CHARACTERS = 8 << 20
_NODE = socket.gethostname()
_LAST_OUTPUT = 4000
_ERROR = re.compile(r"^[\w.]*(Error|Exception)\b")
_VARYING = re.compile(r"/[^\s'\"]+|\b[0-9a-f-]{8,}\b|\d{4,}")


def completed(attempt: "LiveAttempt", outcome: Outcome) -> Outcome:
    """`outcome` with the attempt's logs, timing and mishaps, and with its secrets masked."""
    sealed, mask = attempt.sealed, Secrets(attempt.context.taskset.secrets()).mask
    mishaps = (*outcome.mishaps, *attempt.mishaps, *(_cut_off(sealed.trace) if sealed else ()))
    return replace(
        outcome,
        stop=sealed.trace.stop if sealed else None,
        receipt=sealed.receipt if sealed else None,
        timing=attempt.timing | ({"engine": sealed.waited} if sealed else {}),
        logs={name: clip(mask(log), MAX_LOG_CHARACTERS) for name, log in attempt.logs.items() if log},
        artifacts=attempt.artifacts.files,
        answer=answer_to_store(attempt.context.taskset, attempt.task),
        error=outcome.error and mask(outcome.error),
        blame=outcome.blame and replace(outcome.blame, evidence=mask(outcome.blame.evidence)),
        mishaps=tuple(replace(each, cause=mask(each.cause), traceback=mask(each.traceback)) for each in mishaps),
        tools_returned=tuple(sorted(attempt.tools_returned)),
        trainable=attempt.agent.trains,
        node=_NODE,
        others=tuple(attempt.consultations.outcomes),
    )


@contextmanager
def blaming(component: Component) -> Iterator[None]:
    """Any exception that names no other component becomes a Failure of this one."""
    try:
        yield
    except Failure:
        raise
    except (Exception, SystemExit) as error:
        report_exception(error)
        raise blame.of_exception(component, error) from error


def floored(attempt: "LiveAttempt", failure: Failure) -> Outcome | None:
    """The floor, pending a control, if the agent has acted and may have caused `failure`."""
    context, sealed = attempt.context, attempt.sealed
    acted = attempt.agent_began and sealed and (sealed.trace.num_turns or not _must_call_model(attempt))
    if not (isinstance(failure, Unexplained) and acted and (context.pipeline.reward_names or context.program)):
        return None
    return context.pipeline.floored(attempt.scored_so_far, failure)


def failed_outcome(identity: Identity, failure: Failure) -> Outcome:
    return replace(blame.voided(Outcome(identity, "unscored"), failure), node=_NODE)


async def stop_after(attempt: "LiveAttempt", failure: Failure) -> Stop:
    """What to seal a trace with after `failure`. One that may yet get the floor must stay fit for training."""
    may_get_floor = isinstance(failure, Unexplained) and attempt.agent_began
    if may_get_floor and (not _must_call_model(attempt) or (await attempt.trace()).num_turns):
        return attempt.stop if attempt.stop not in (None, "failed") else "crashed"
    return attempt.stop if failure.component == "grader" and attempt.stop else "failed"


def never_called_model(attempt: "LiveAttempt", sealed: Sealed, stop: Stop) -> Failure | None:
    """A harness that ends before the model has said anything leaves nothing of the model's to score."""
    if stop == "failed" or sealed.trace.num_turns or not _must_call_model(attempt):
        return None
    if sealed.refusal:
        return Failure("harness", f"its first model call was refused: {sealed.refusal}", retry=False)
    output = attempt.logs.get("harness", "").strip()[-300:]
    return Failure("harness", f"it ended ({stop}) without calling the model. {output}".strip())


def _must_call_model(attempt: "LiveAttempt") -> bool:
    if not (attempt.was_run or attempt.stop):
        return False  # An agent of a team that was never asked anything.
    if attempt.context.taskset.drives_model:
        return not attempt.consultations.outcomes
    return attempt.context.harness.uses_model


def add_mishap(mishaps: list[Mishap], new: Mishap) -> None:
    """Those of one kind and cause are added up."""
    for index, earlier in enumerate(mishaps):
        if (earlier.kind, earlier.cause) == (new.kind, new.cause):
            mishaps[index] = replace(earlier, count=earlier.count + new.count)
            return
    mishaps.append(new)


def crash(harness: str, log: str) -> Mishap:
    """Its cause is the line that says why the program died, without what differs from one attempt to the next."""
    lines = [line.strip() for line in log[-_LAST_OUTPUT:].splitlines() if line.strip()] or ["it left no word"]
    line = next((line for line in reversed(lines) if _ERROR.search(line)), lines[-1])
    return Mishap("crash", f"{harness}: {_VARYING.sub('...', line[:200])}", log[-_LAST_OUTPUT:])


def _cut_off(trace: Trace) -> Iterator[Mishap]:
    if count := sum(call.finish == "length" and call.kind != "side" for call in trace.calls):
        yield Mishap("cut_off", "a reply reached its limit of tokens", count=count)
