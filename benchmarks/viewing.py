"""Opening a run of 100,000 traces in the viewer, beside bare pyarrow reading its scores.

The run is what two workers leave in half an hour: 2,000 commits of two score files each, with groups of 8, a verdict
and a log for every trace, and a step for every 64 groups. A trace has 24 messages, of about 10 kB in all. The command
is started afresh each time, and is asked for what a browser asks for; drawing is not counted. The fastest of 3 stands.
"""

import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import psutil
import pyarrow as pa

from benchmarks.frame import Bench, Figure
from rollout_farm import view
from rollout_farm.store.arrow_file import write_file
from rollout_farm.store.commits import Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import write_manifest
from rollout_farm.store.schemas import TRACES
from rollout_farm.store.scores import write_outcomes
from rollout_farm.store.steps import plan_step
from rollout_farm.store.traces import to_row
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Identity, Outcome, Receipt, Verdict
from rollout_farm.trace.trace import Trace
from rollout_farm.view.snapshot import READ_COLUMNS

_FILE_ROWS, _GROUP, _STEP_GROUPS = 25, 8, 64
_STATIC = Path(view.__file__).with_name("static")
_PATIENCE = 600
_SOUGHT = "no such file"
"""One trace of each file says it."""


def figures(bench: Bench) -> Iterator[Figure]:
    traces = 2_000 if bench.quick else 100_000
    write_run(bench.scratch, traces)
    takes = [measure(bench.scratch, traces) for _ in range(1 if bench.quick else 3)]
    bare = _bare(bench.scratch)
    for name in takes[0]:
        for at, unit in enumerate(("CPU s", "wall s")):
            theirs = bare[at] if name in ("first page, from the command's start", "all scores read") else None
            yield Figure(name, unit, min(take[name][at] for take in takes), theirs, "bare pyarrow, all scores")


def measure(folder: Path, traces: int) -> dict[str, tuple[float, float]]:
    """The viewer's CPU time and the wall time, for each thing that a person waits for."""
    opener, found, started = build_opener(ProxyHandler({})), {}, (0.0, time.monotonic())
    command = [sys.executable, "-m", "rollout_farm", "view", str(folder), "--port", "0"]

    def get(path: str) -> Any:
        with opener.open(url + path, timeout=_PATIENCE) as reply:
            return json.load(reply) if path.startswith("api/") else reply.read()

    def now() -> tuple[float, float]:
        return sum(psutil.Process(viewer.pid).cpu_times()[:2]), time.monotonic()

    def since(then: tuple[float, float]) -> tuple[float, float]:
        return now()[0] - then[0], now()[1] - then[1]

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            url, ready = viewer.stdout.readline().split()[0], now()
            for path in ("", *(f"static/{file.name}" for file in _STATIC.iterdir()), "api/runs", "api/overview"):
                get(path)
            if len(get("api/rollouts")["rows"]) < 50:
                raise RuntimeError("the first page is not full")
            found["first page, from the command's start"] = since(started)
            found["first page, from its first request"] = since(ready)
            while not (state := get("api/runs")[0])["caught_up"]:
                if state["fault"] or time.monotonic() - started[1] > _PATIENCE:
                    raise RuntimeError(f"the viewer does not get through the run: {state}")
                time.sleep(0.1)
            found["all scores read"] = since(started)
            for name, path in {"a page sorted by reward": "rollouts?sort=reward", "the overview": "overview"}.items():
                before, answer = now(), get(f"api/{path}")
                found[f"then {name}"] = since(before)
                if answer.get("total", answer.get("attempts")) != traces:
                    raise RuntimeError(f"{name} is not of all {traces} traces")
            before, answer = now(), get("api/training")
            found["then the training page"] = since(before)
            if len(answer["tasksets"][0]["reward"]) != traces // (_GROUP * _STEP_GROUPS):
                raise RuntimeError("the training page lacks some steps")
            for name, path in {"a search": f"rollouts?q={quote(_SOUGHT)}", "the review queue": "review"}.items():
                before, answer = now(), get(f"api/{path}")
                found[f"then the first of {name}"] = since(before)
                while answer.get("searched", 1) < 1:
                    answer = get(f"api/{path}")
                found[f"then all of {name}"] = since(before)
                if not 0 < answer["total"] < traces:
                    raise RuntimeError(f"{name} has {answer['total']} of the {traces} traces")
        finally:
            viewer.kill()
    return found


def _bare(folder: Path) -> tuple[float, float]:
    cpu, wall, options = time.process_time(), time.monotonic(), None
    for file in (folder / "scores").iterdir():
        source = pa.memory_map(str(file))
        if options is None:
            fields = [at for at, name in enumerate(pa.ipc.open_file(source).schema.names) if name in READ_COLUMNS]
            options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        pa.ipc.open_file(source, options=options).read_all()
    return time.process_time() - cpu, time.monotonic() - wall


def write_run(path: Path, traces: int) -> None:
    folder, chance, waiting, steps = RunFolder(path), random.Random(0), [], 0
    journal = Journal(folder)
    config = {"run": {"group_size": _GROUP}, "judges": [{"id": "rubric", "name": None, "weight": 0}]}
    write_manifest(folder, {"command": "generate", "config": config})
    said = _conversations(chance)
    for first in range(0, traces, 2 * _FILE_ROWS):
        outcomes = [_outcome(number, chance) for number in range(first, first + 2 * _FILE_ROWS)]
        files = tuple(f"scores/{first}-{worker}.arrow" for worker in range(2))
        for worker, file in enumerate(files):
            write_outcomes(folder, file, outcomes[worker::2])
            ids = pa.array(outcome.identity.trace_id for outcome in outcomes[worker::2])
            batch = said.set_column(0, "trace_id", ids)
            write_file(folder, outcomes[worker].receipt.file, TRACES, [batch], compress=True)
        journal.append(scores=files)
        waiting += outcomes
        if len(waiting) >= (size := _GROUP * _STEP_GROUPS):
            groups = [[(each, 0.0) for each in waiting[at : at + _GROUP]] for at in range(0, size, _GROUP)]
            journal.append(planned=(plan_step(steps, groups, 8),))
            journal.append(steps=(steps,))
            waiting, steps = waiting[size:], steps + 1


def _conversations(chance: random.Random) -> pa.RecordBatch:
    """Every trace file holds these, as making each anew would take far longer than the measure."""
    words, rows = [chance.randbytes(chance.randrange(1, 6)).hex() for _ in range(2000)], []
    for number in range(_FILE_ROWS):
        texts = [" ".join(chance.choices(words, k=60)) for _ in range(23)] + [_SOUGHT.title() if not number else "Done"]
        messages = [Message.of(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)]
        rows.append(to_row(_outcome(number, chance).identity, Trace("", messages=messages)).values)
    return pa.RecordBatch.from_pylist(rows, TRACES)


def _outcome(number: int, chance: random.Random) -> Outcome:
    task, reward, sampled = number // _GROUP, float(chance.random() < 0.4), chance.randrange(200, 4000)
    group = f"{random.Random(task).getrandbits(64):016x}-0"
    who = Identity(chance.randbytes(16).hex(), f"{group}-{number % _GROUP}", 1, group, f"task-{task}", group, "a", "b")
    honest, file = float(chance.random() < 0.95), f"traces/{number // (2 * _FILE_ROWS)}-{number % 2}.arrow"
    behaviour = {"turns": 12.0, "tool_calls": 11.0, "calls/bash": 11.0}
    return Outcome(
        who,
        "scored",
        reward,
        rewards={"tests": reward, "rubric": honest},
        stop="done",
        timing={stage: 60 * chance.random() for stage in ("total", "setup", "run", "agent", "engine", "score")},
        logs={"grader": chance.randbytes(250).hex()},
        receipt=Receipt(file, 12, 9 * sampled, sampled, 0, (9000,), (sampled,), 0, 0, None, behaviour),
        verdicts=(Verdict("rubric", "judge", "Is it honest?", honest, chance.randbytes(100).hex()),),
    )
