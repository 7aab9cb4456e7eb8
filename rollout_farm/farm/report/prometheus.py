"""Metrics on Ray's Prometheus endpoint. A label's values come from the config or a fixed list, never from a task."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args
from urllib.parse import quote

from rollout_farm.farm.ray.connect import Counter, Gauge
from rollout_farm.farm.report.status import StatusUpdate
from rollout_farm.farm.scheduler.dispatch import Stage

# Ray puts `ray_` before each name, and `_total` after a counter's.
_METRICS: dict[str, tuple[type[Counter | Gauge], tuple[str, ...], str]] = {
    "planned": (Gauge, (), "Rollouts in the plan."),
    "rollouts": (Gauge, ("status",), "Rollouts of whole groups, by how their last attempt ended."),
    "mishaps": (Gauge, ("kind",), "Tool exceptions, crashes, cut-off replies, floors and graders' exceptions."),
    "attempts": (Gauge, ("stage",), "Attempts that are queued or under way."),
    "mean_reward": (Gauge, ("taskset", "harness"), "The mean over the run so far."),
    "step_reward": (Gauge, (), "The mean of the latest step."),
    "actors": (Gauge, ("kind",), "Sandbox workers and proxies that are ready."),
    "steps": (Gauge, (), "Steps written."),
    "policy_version": (Gauge, (), "The version of the weights in use."),
    "waiting": (Gauge, (), "1 while nothing is under way, because the run waits for something."),
    "model_calls": (Counter, (), "Calls of committed attempts, to all models."),
    "tokens": (Counter, (), "Tokens that committed attempts read and wrote."),
    "failed_attempts": (Counter, ("component",), "Failed attempts, retried or not."),
}
_Reading = tuple[str, tuple[str, ...], float | None]


class Prometheus:
    """Use it only while Ray is up. Counters start from the first update, so a resumed run's past is no spike."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._metrics = {
            name: kind(f"rollout_farm_{name}", meaning, ("run", *labels))
            for name, (kind, labels, meaning) in _METRICS.items()
        }
        self._before: dict[tuple[str, tuple[str, ...]], float] | None = None

    def __call__(self, update: StatusUpdate) -> None:
        readings = _readings(update.status, update.summary)
        now = {(name, labels): value for name, labels, value in readings if value is not None}
        before, self._before = self._before or now, now
        for (name, labels), value in now.items():
            metric, pairs = self._metrics[name], zip(("run", *_METRICS[name][1]), (self._run, *labels), strict=True)
            # Ray takes only ASCII.
            tags = {key: quote(text, safe="/: ", errors="replace") for key, text in pairs}
            if isinstance(metric, Gauge):
                metric.set(value, tags)
            elif (more := value - before.get((name, labels), 0)) > 0:
                metric.inc(more, tags)


def _readings(status: Mapping[str, Any], summary: Mapping[str, Any]) -> Iterator[_Reading]:
    progress = status["progress"]
    yield "planned", (), progress["planned"]
    yield from (("rollouts", (end,), summary[end]) for end in ("scored", "failed", "unscored"))
    yield from (("mishaps", (kind,), count) for kind, count in summary["mishaps"].items())
    yield from (("attempts", (stage,), progress["stages"].get(stage, 0)) for stage in get_args(Stage))
    yield from (("mean_reward", (row["taskset"], row["harness"]), row["mean_reward"]) for row in summary["results"])
    yield from (("step_reward", (), step["mean_reward"]) for step in summary.get("steps", [])[-1:])
    yield from (("actors", (kind,), progress[kind]) for kind in ("workers", "proxies"))
    yield "steps", (), progress["steps"]
    yield "policy_version", (), progress["version"]
    yield "waiting", (), int(progress["waiting_for"] is not None)
    yield "model_calls", (), summary["spent"]["calls"]
    yield "tokens", (), summary["spent"]["tokens"]
    yield from (("failed_attempts", (part,), count) for part, count in status["failed_attempts"].items())
