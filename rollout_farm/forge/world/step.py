"""The `world` step: draft a backend in rounds, and keep the draft that reproduces the most held-out calls."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import msgspec
import xxhash
from pydantic import Field, PositiveInt

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.forge.output import StepOutput, describe_drops
from rollout_farm.forge.runner import Runner, Stopped
from rollout_farm.forge.traces.traffic import FromTraffic
from rollout_farm.forge.world.drafting import Drafter, share
from rollout_farm.forge.world.episodes import Episode, episode_of
from rollout_farm.tasksets.world.backend import write_world

_HELD_OUT = 0.3
"""The share of the traces whose calls the writer never sees."""


class World(FromTraffic):
    tools: tuple[str, ...] = ("*",)
    """Only tools whose names match one of these patterns are simulated."""
    count: int = Field(200, ge=2)
    """At most this many traces are used. Those with the same calls count once."""
    rounds: PositiveInt = 4
    """At most this many drafts are written. Raise it to go on from a finished folder."""
    min_reproduced: float = Field(0.8, gt=0, le=1)
    """A world is kept only if it reproduces this share of the held-out calls."""
    writer: str | None = None
    """The model that writes the drafts, as a name among `[models]`. By default it is `[model]`."""
    guidance: str = ""
    """Use this text to tell the writer what you know of the backend."""
    max_tokens: PositiveInt = 8192
    """Each draft may have this many tokens."""

    async def forge(self, runner: Runner, output: StepOutput) -> None:
        config = runner.config(tasksets=None, judges=None)
        if not config.runtime.isolates:
            raise ConfigError('forge.world runs a model\'s code, so it needs a [runtime] such as id = "docker"')
        tools, episodes = self._read(output)
        episodes.sort(key=lambda episode: xxhash.xxh3_64_intdigest(_key(episode["calls"]), config.run.seed))
        cut = min(max(round(_HELD_OUT * len(episodes)), 1), len(episodes) - 1)
        held_out, shown = episodes[:cut], episodes[cut:]

        keys = self.model_dump(include={"writer", "guidance", "max_tokens"})
        rounds = output.details["rounds"] = []
        best, best_marks = None, (-1.0, -1.0)
        for number in range(1, self.rounds + 1):
            item = {"id": f"draft-{number}", "tools": tools, "shown": shown, "held_out": held_out, "best": best}
            try:
                made = await runner.make(f"draft-{number}", Drafter, [item], keys)
            except Stopped:
                break
            for draft in (each.product for each in made):
                marks = share(draft, held_out), share(draft, shown)
                rounds.append({"round": number, "held_out": marks[0], "shown": marks[1]})
                runner.say(
                    f"draft {number} reproduces {marks[0]:.0%} of the held-out calls and {marks[1]:.0%} of the rest"
                )
                if marks >= best_marks:
                    best, best_marks = draft, marks
                    output.details["held_out"] = _tally(draft, shown, held_out)
            if best_marks == (1, 1) or runner.stopped:
                break

        if best and best_marks[0] >= self.min_reproduced:
            self._keep(output, best, tools, episodes)
        elif not runner.stopped:
            found = f"the best reproduces {best_marks[0]:.0%}" if best else describe_drops(output.dropped)
            raise RunError(
                f"no draft reproduces {self.min_reproduced:.0%} of the held-out calls ({found}); "
                "raise `rounds`, use a stronger writer, or lower `min_reproduced`"
            )

    def _read(self, output: StepOutput) -> tuple[list[dict[str, Any]], list[Episode]]:
        def wanted(name: str) -> bool:
            return name in tools and any(fnmatchcase(name, pattern) for pattern in self.tools)

        redactor, tools, episodes = self.redactor(), dict[str, Any](), dict[bytes, Episode]()
        for trace in self.traces():
            tools |= {tool.name: tool for listed in trace.tool_lists for tool in listed.items}
            episode = episode_of(trace, wanted, redactor)
            if not episode["calls"]:
                output.drop(trace.id, "no_tool_calls")
            elif episodes.setdefault(_key(episode["calls"]), episode) is not episode:
                output.drop(trace.id, "duplicate")
            if len(episodes) == self.count:
                break
        if len(episodes) < 2:
            raise ConfigError(
                f"forge.world needs two traces with different answered calls of {', '.join(self.tools)}, to hold one "
                f"out; {self.path} has {len(episodes)}, and its tools are: {', '.join(tools) or 'none':.300}"
            )
        called = sorted({call["tool"] for episode in episodes.values() for call in episode["calls"]})
        return [redactor.value(msgspec.to_builtins(tools[name])) for name in called], list(episodes.values())

    def _keep(self, output: StepOutput, draft: dict[str, Any], tools: list[Any], episodes: list[Episode]) -> None:
        with output.write_folder("world") as folder:
            write_world(folder, draft["code"], tools)
        rows = list(_tasks(draft, episodes, output))
        output.kept = len(rows)
        path = output.write_rows("tasks.jsonl", rows)
        output.add_taskset({"id": "world", "world": output.folder / "world", "path": path})


def _key(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def _tally(draft: dict[str, Any], shown: list[Episode], held_out: list[Episode]) -> dict[str, int]:
    """A call is new unless a shown episode has the same one with the same result, which a mere table would get."""
    seen = {_key(call) for episode in shown for call in episode["calls"]}
    tally = dict.fromkeys(("calls", "reproduced", "new_calls", "new_reproduced"), 0)
    for episode in held_out:
        hits = draft["reproduced"].get(episode["id"]) or [False] * len(episode["calls"])
        for call, hit in zip(episode["calls"], hits, strict=True):
            for prefix in ("",) if _key(call) in seen else ("", "new_"):
                tally[f"{prefix}calls"] += 1
                tally[f"{prefix}reproduced"] += hit
    return tally


def _tasks(draft: dict[str, Any], episodes: list[Episode], output: StepOutput) -> Iterator[dict[str, Any]]:
    """An episode that the world reproduces shows an end state that can be reached."""
    for episode in episodes:
        id = episode["id"]
        if not all(draft["reproduced"].get(id, [False])):
            output.drop(id, "not_reproduced")
        elif not draft["changes"][id]:
            output.drop(id, "changes_nothing")
        elif "task" not in episode:
            output.drop(id, "several_requests")
        else:
            solution = [{"tool": call["tool"], "arguments": call["arguments"]} for call in episode["calls"]]
            yield {"id": id, **episode["task"], "end_state": draft["changes"][id], "solution": solution}
