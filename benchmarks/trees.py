"""The tokens that are sampled for each ending, in a tree and in a flat group.

`generate` runs groups of 8 under `bash` in `bubblewrap`, through Ray. A scripted model takes 12 turns of equal length,
and the tree goes two ways after turns 3, 6 and 9. Tokens are summed over the calls that were not replayed, whose number
is held against the engine's own count.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import uvloop

from benchmarks.commands import Ours, running
from benchmarks.frame import Bench, Figure
from rollout_farm import open_run
from rollout_farm.testing.engine import Prompt, ScriptedEngine
from rollout_farm.testing.model_folder import write_model_folder

_TURNS, _GROUP = 12, 8


def figures(bench: Bench) -> Iterator[Figure]:
    write_model_folder(model := bench.scratch / "model")
    tasks = bench.scratch / "tasks.jsonl"
    rows = ({"prompt": f"Task {number}", "answer": "Done."} for number in range(1 if bench.quick else 4))
    tasks.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    per_ending = uvloop.run(_run(bench.scratch / "trees", model, tasks))
    tree, flat = per_ending["tree"], per_ending["flat"]
    yield Figure("tokens sampled for each ending", "tokens", tree[0], flat[0], "flat", reach=1.5)
    yield Figure("model calls for each ending", "calls", tree[1], flat[1], "flat")


def _script(prompt: Prompt) -> str:
    turn = prompt.text.count("<|im_start|>assistant")
    call = {"name": "bash", "arguments": {"command": f"echo {prompt.sampling.seed % 1000:03} >> log"}}
    return f"<tool_call>{json.dumps(call)}</tool_call>" if turn < _TURNS else f"{json.dumps(call)} was the last. Done."


async def _run(folder: Path, model: Path, tasks: Path) -> dict[str, tuple[float, float]]:
    """By taskset: the tokens and the calls for each ending."""
    table = {"id": "table", "path": str(tasks)}
    async with ScriptedEngine(model, _script) as engine:
        command = Ours.of(
            "generate",
            folder,
            0,
            model={"name": str(model), "engine": "vllm", "base_url": engine.url},
            tasksets=[table | {"name": "flat"}, table | {"name": "tree", "run": {"tree": {"turns": [3, 6, 9]}}}],
            harnesses=[{"id": "bash"}],
            run={"group_size": _GROUP, "concurrency": 8},
        )
        async with running(command):
            pass
        asked = sum("Task" in prompt.text for prompt in engine.requests)
    sampled: dict[str, list[list[int]]] = {"flat": [], "tree": []}
    for outcome, trace in open_run(folder / "run").rollouts("all", tokens=False):
        if outcome.status != "scored":
            raise RuntimeError(f"the run was not healthy: {outcome.error}")
        sampled[outcome.identity.taskset].append(
            [call.usage.output_tokens for call in trace.calls if not call.replayed]
        )
    if (stored := sum(len(ending) for endings in sampled.values() for ending in endings)) != asked:
        raise RuntimeError(f"the engine answered {asked} calls, but the traces hold {stored}")
    return {name: (sum(map(sum, each)) / len(each), sum(map(len, each)) / len(each)) for name, each in sampled.items()}
