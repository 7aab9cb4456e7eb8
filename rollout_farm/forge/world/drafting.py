"""Has a model write a backend, and replays the recorded calls against it in a sandbox."""

import ast
import json
import re
from collections.abc import Collection
from typing import Any

from rollout_farm.forge.item_taskset import Dropped, ItemTaskset
from rollout_farm.forge.world.episodes import Episode, parsed
from rollout_farm.judges.asking import ask
from rollout_farm.judges.transcript import Exhibit, Part
from rollout_farm.runtimes.spec import offline
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.task import Task
from rollout_farm.tasksets.world.backend import Backend, Broken
from rollout_farm.tasksets.world.states import difference, same

_MOST_MISSES = 20
_BLOCK = re.compile(r"^```(?:python3?|py)?[ \t]*\n(.*?)^```", re.DOTALL | re.MULTILINE)
_WRITE = '''\
Write a Python module that simulates the backend of these tools, with the standard library alone. Reply with the whole \
module in one code block, of this form:

```python
STATE = {}  # All the data that every session starts from, as JSON.

def call(state, tool, arguments):
    """Read and change `state`, and return the tool's result: a string, or a value for JSON."""
```

Take all data from `state`, which tasks will fill with other records. Use no clock and no chance. The module is tested \
on sessions that you have not seen, so write the rules and not a table of these calls.'''


class Drafter(ItemTaskset):
    """An item has the `tools`, the episodes that are `shown` and `held_out`, and the `best` draft so far or None."""

    writer: str | None
    guidance: str
    max_tokens: int

    def model_names(self) -> Collection[str | None]:
        return {self.writer}

    def task_of(self, item: dict[str, Any]) -> Task:
        return Task(id=item["id"], prompt="", info=item, sandbox=offline(None))

    async def make(self, item: dict[str, Any], attempt: Attempt, metrics: dict[str, float]) -> Any:
        await Backend(attempt.sandbox, "STATE = {}").start()  # An image without Python is no fault of a draft's.
        async with attempt.consult("writer", self.writer) as access:
            instructions = f"You write simulators of software. {self.guidance}".strip()
            exhibits = _exhibits(item["tools"], item["shown"], item["best"])
            code = (
                await ask(access, instructions, exhibits, _WRITE, _code, labels=(), max_tokens=self.max_tokens)
            ).value

        backend = Backend(attempt.sandbox, code)
        draft: dict[str, Any] = {"code": code, "misses": [], "reproduced": {}, "changes": {}}
        try:
            start = await backend.start()
        except Broken as error:
            if item["best"] and item["best"]["reproduced"]:
                raise Dropped("broken_draft", error.message) from None
            return draft | {"misses": [f"The module does not load: {error.message}"]}
        # The shown episodes go first, so that nothing of the others can reach the misses that the model will read.
        for episode in item["shown"]:
            draft["misses"] += await _replay(backend, start, episode, draft)
        for episode in item["held_out"]:
            await _replay(backend, start, episode, draft)
        metrics.update({part: share(draft, item[part]) for part in ("shown", "held_out")})
        return draft | {"misses": draft["misses"][:_MOST_MISSES], "held_out": metrics["held_out"]}


def share(draft: dict[str, Any], episodes: list[Episode]) -> float:
    """The share of the episodes' calls that the draft reproduces."""
    hits: int = sum(sum(draft["reproduced"].get(episode["id"], ())) for episode in episodes)
    return hits / sum(len(episode["calls"]) for episode in episodes)


async def _replay(backend: Backend, start: dict[str, Any], episode: Episode, draft: dict[str, Any]) -> list[str]:
    """Notes in `draft` how the episode went, and gives its misses in words. No recorded result enters the sandbox."""
    calls = episode["calls"]
    try:
        played = await backend.play(start, [(call["tool"], call["arguments"]) for call in calls])
    except Broken as error:
        return [f"The session that starts with {_call(calls[0])} broke the module: {error.message}"]
    hits = [same(parsed(result), call["result"]) for call, result in zip(calls, played.results, strict=True)]
    draft["reproduced"][episode["id"]] = hits
    draft["changes"][episode["id"]] = difference(start, played.state)
    misses = ((call, result) for call, result, hit in zip(calls, played.results, hits, strict=True) if not hit)
    return [f"{_call(call)}\nThe module gave: {result:.1000}" for call, result in misses]


def _exhibits(tools: list[dict[str, Any]], shown: list[Episode], best: dict[str, Any] | None) -> list[Exhibit]:
    sessions = (Part(f"session {n}", "\n".join(map(_call, each["calls"]))) for n, each in enumerate(shown, 1))
    exhibits = [Exhibit.of_text("Tools", "\n".join(map(_json, tools))), Exhibit("Recorded calls", tuple(sessions))]
    if best:
        title = f"The best module so far, which reproduces {best.get('held_out', 0):.0%} of the unseen calls"
        exhibits.append(Exhibit.of_text(title, best["code"]))
    if best and best["misses"]:
        exhibits.append(Exhibit.of_text("What it gets wrong of the recorded calls", "\n\n".join(best["misses"])))
    return exhibits


def _call(call: dict[str, Any]) -> str:
    return f"{call['tool']} {_json(call['arguments'])} -> {_json(call['result'])}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _code(reply: str) -> str:
    """It is parsed here, and never run."""
    code: str = max(_BLOCK.findall(reply), key=len, default="")
    try:
        body = ast.parse(code).body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"its code is not Python: {error}") from None
    if not any(isinstance(node, ast.FunctionDef) and node.name == "call" for node in body):
        raise ValueError("it has no code block that defines `call`")
    return code
