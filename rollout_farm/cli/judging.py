"""The commands that score a stored run again, and that show it to a person."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from rollout_farm.cli.arguments import NewRun, RunPath, overrides_such_as
from rollout_farm.cli.running import run_async
from rollout_farm.cli.summary import print_summary, print_table, raise_if_stopped
from rollout_farm.errors import ConfigError, counted
from rollout_farm.terminal import say

if TYPE_CHECKING:
    from rollout_farm.judges.review import Review
    from rollout_farm.store.labels import Grade

_SHOWN_TRACES = 50
_SHOWN_CHARACTERS = 200_000
_SHORT_ID = 12


def rescore(
    run: RunPath,
    output: NewRun,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its sections for scoring replace the stored ones.")
    ] = None,
    overrides: Annotated[list[str] | None, overrides_such_as("judges.weight=2")] = None,
) -> None:
    """Apply new rewards or judges to a run's traces, into a new run."""
    from rollout_farm.cli.display import Display
    from rollout_farm.farm.stored import rescore as rescoring
    from rollout_farm.store.folder import RunFolder
    from rollout_farm.store.reader import open_run

    old, new = open_run(run), RunFolder(output)
    with Display() as display:
        summary = run_async(rescoring.rescore(old, new, config, overrides or (), display))
    print_summary(summary, new.uri)
    raise_if_stopped(summary)


def review(
    run: RunPath,
    trace: Annotated[
        str | None, typer.Argument(metavar="[TRACE]", help="The start of a trace's id: show it, or label it.")
    ] = None,
    label: Annotated[str | None, typer.Option(metavar="good|bad|hack", help="What you make of TRACE.")] = None,
    note: Annotated[str | None, typer.Option(metavar="TEXT", help="Stored with the label.")] = None,
) -> None:
    """List doubtful traces, label them, and score the judges."""
    from rollout_farm.judges.review import Review
    from rollout_farm.store.reader import open_run

    if (label is not None and trace is None) or (note and label is None):
        raise ConfigError("to label a trace, give its id and --label: review RUN TRACE --label good [--note TEXT]")
    opened = Review(open_run(run))
    if trace is None:
        _print_queue(opened)
        _print_agreement(opened)
    elif label is None:
        _print_trace(opened, trace)
    else:
        say(f"{opened.label(trace, cast('Grade', label), note).trace_id} is labelled {label}")


def _print_queue(review: "Review") -> None:
    queue, rows = review.queue, []
    for queued in queue[:_SHOWN_TRACES]:
        who, why = queued.outcome.identity, "; ".join(queued.reasons)
        rows.append((who.trace_id[:_SHORT_ID], who.task_id, _number(queued.outcome.reward), queued.kind, why[:200]))
    if rows:
        print_table(("trace", "task", "reward", "doubt", "why"), rows)
    shown = f" (the first {len(rows)} are shown)" if len(rows) < len(queue) else ""
    waiting, labelled = counted(len(queue), "trace awaits", "traces await"), counted(len(review.labels), "has", "have")
    say(f"{waiting} review{shown}, and {labelled} a label")


def _print_agreement(review: "Review") -> None:
    rows = [(r.judge, r.compared, _number(r.agreed), _number(r.kappa), r.false_passes) for r in review.agreement()]
    if rows:
        say("")
        print_table(("judge", "compared", "agreed", "kappa", "false passes"), rows)


def _print_trace(review: "Review", trace_id: str) -> None:
    from rollout_farm.judges.transcript import Exhibit, present

    outcome = review.find(trace_id)
    who, trace = outcome.identity, review.run.trace(outcome, tokens=False)
    assert trace is not None
    say(present([Exhibit.of_trace("Transcript", trace, reasoning=True)], _SHOWN_CHARACTERS)[0])
    rewards = outcome.error or ", ".join(f"{name} {value:g}" for name, value in outcome.rewards.items()) or "none"
    say(f"\ntask {who.task_id!r} of {who.taskset}: reward {_number(outcome.reward)} ({rewards})")
    if outcome.verdicts:
        rows = ((v.judge, v.model, v.question, _number(v.value), v.reason) for v in outcome.verdicts)
        print_table(("judge", "model", "question", "value", "reason"), rows)
    if label := review.labels.get(who.trace_id):
        say(f"labelled {label.grade}{label.note and ': '}{label.note}")


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
