"""A step of 256 rollouts of 125,000 tokens with routed experts: memory, disk and a reader's peak.

A real `generate` runs them all at once, against a scripted engine with the synthetic experts of `routing.py`. It
holds each rollout's last call until all have come, so every context is full at one moment and all seal together.
The step needs up to 30 GB of disk. For fewer rollouts: `python -m benchmarks.real_size ROLLOUTS`.
"""

import argparse
import asyncio
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import uvloop

from benchmarks import proxy_work, routing
from benchmarks.__main__ import describe
from benchmarks.commands import Ours, family, running
from benchmarks.frame import Bench, Figure
from rollout_farm import open_run
from rollout_farm.engines import wire
from rollout_farm.engines.server import Completion
from rollout_farm.store.steps import shard_path
from rollout_farm.testing.engine import ScriptedEngine, logprob_of
from rollout_farm.trainers.sample import Sample

ROLLOUTS, TOKENS, TURNS, WINDOW = 256, 125_000, 35, 131_072
_PER_RANK = 32
_COLUMNS = ["sample_id", "token_ids", "routed_experts", "routed_experts_dtype", "routed_experts_shape"]
_THOUGHT = "I have read that page, and it does not yet say what each part of the library does. " * 12
_READER = """
import re, sys, torch, rollout_farm as rf, rollout_farm.trainers.dataset
from rollout_farm.trainers.step import Step

def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

step = Step(rf.open_run(sys.argv[1]), 0, 0)
import pyarrow; pyarrow.array([0])  # It imports pandas, if that is installed.
before = kilobytes("VmRSS")
for batch in step.micro_batches(int(sys.argv[2])):
    assert batch["routed_experts"].shape[1] == batch["input_ids"].shape[1]
print(1024 * (kilobytes("VmHWM") - before))
"""


class _Engine(ScriptedEngine):
    """Asks for pages until the context has `tokens`. The experts of a position are the same in every rollout."""

    def __init__(self, folder, rollouts, tokens):
        super().__init__(folder, lambda prompt: "", context_window=WINDOW, routed_experts=True, record=False)
        self.routes, self.all_full = routing.routes(min(WINDOW, 2 * tokens)), asyncio.Event()
        self.may_end, self._filling, self._full, self._pages = asyncio.Event(), rollouts, tokens, 0

    async def generate(self, request):
        if request.request_id.startswith(wire.PROBE_PREFIX):
            return await super().generate(request)
        self._pages += 1
        text = f'{_THOUGHT}\n<tool_call>\n{{"name": "read", "arguments": {{"page": {self._pages}}}}}\n</tool_call>'
        completion = Completion(request.token_ids, finish="stop")
        if len(request.token_ids) >= self._full:
            text, self._filling = "Done.", self._filling - 1
            if not self._filling:
                self.all_full.set()
            await self.may_end.wait()
        for token in self._tokenizer.encode(f"{text}<|im_end|>").ids:
            completion.append(token, logprob_of(token), self.label)
        end = len(request.token_ids) + len(completion.ids) - 1
        completion.experts = self.routes[request.sampling_params.routed_experts_prompt_start : end]
        return completion.response(request)


class _Meter:
    """The most that each kind of actor and each folder of the run has held, in bytes.

    An actor's memory is what is resident without mapped files, which processes share and the kernel can drop.
    """

    def __init__(self, pid, run):
        self._pid, self._run, self._actors, self.peaks, self.cpu = pid, run, {}, Counter(), {}

    def look_around(self):
        """Find the actors, and measure the folders. That costs too much for each reading."""
        for process in family(self._pid):
            with suppress(psutil.Error):
                title = "".join(process.cmdline()[:1])
                if kind := re.match(r"ray::(Proxy|Writer)Actor", title):
                    self._actors[process] = kind[1]
        self.peaks |= _sizes(self._run)

    def read(self):
        now = Counter()
        for process, kind in self._actors.items():
            with suppress(psutil.Error):
                memory = process.memory_info()
                now.update({kind: memory.rss - memory.shared, f"{kind} RSS": memory.rss})
                self.cpu[kind, process.pid] = sum(process.cpu_times()[:2])
        self.peaks |= now
        return now

    async def keep_reading(self):
        with suppress(psutil.NoSuchProcess):
            while True:
                self.look_around()
                for _ in range(40):
                    self.read()
                    await asyncio.sleep(0.25)

    def seconds(self, kind):
        return sum(seconds for (each, _), seconds in self.cpu.items() if each == kind)


def _sizes(run):
    sizes = Counter()
    for name in ("turns", "traces", "samples"):
        for parent, _, files in os.walk(run / name):
            for file in files:
                with suppress(FileNotFoundError):
                    sizes[name] += Path(parent, file).stat().st_size
    return sizes


async def _play(bench, rollouts):
    tokens, group = 3000 if bench.quick else TOKENS, min(rollouts, 16)
    proxy_work.write_tokenizer(folder := bench.scratch / "tokenizer", real=not bench.quick)
    pages = {"count": rollouts // group, "characters": 500 if bench.quick else 11_700}
    async with _Engine(folder, rollouts, tokens - tokens // TURNS // 2) as engine:
        command = Ours.of(
            "generate",
            bench.scratch / "ours",
            0,
            tasksets=[{"id": f"{Path(__file__).with_name('long_tasks.py')}:Pages", **pages}],
            model={"name": str(folder), "engine": "vllm", "base_url": engine.url, "routed_experts": True},
            run={"group_size": group, "concurrency": rollouts},
            shards={"groups_per_step": pages["count"], "ranks": -(-rollouts // _PER_RANK)},
        )
        async with running(command) as process:
            meter = _Meter(process.pid, command.folder / "run")
            reading = asyncio.create_task(meter.keep_reading())
            waits = [asyncio.create_task(each.wait()) for each in (engine.all_full, process)]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.sleep(3)
            meter.look_around()
            full = meter.read()
            print(f"Every context is full, and the proxies hold {full['Proxy'] / 1e6:,.0f} MB.", flush=True)
            engine.may_end.set()
        reading.cancel()
    command.check(rollouts)
    return meter, full, command.folder / "run", engine.routes


def _checked_tokens(run, routes):
    """The step's tokens, once every one of them has been found to have the experts that the engine gave."""
    tokens = 0
    for batch in open_run(run).iter_samples(0, columns=_COLUMNS):
        for sample in (Sample(batch, row) for row in range(batch.num_rows)):
            length = len(sample.array("token_ids"))
            if not np.array_equal(sample.experts()[:-1], routes[: length - 1]):
                raise RuntimeError(f"sample {sample['sample_id']} does not have the engine's experts")
            tokens += length
    return tokens


def figures(bench, rollouts=ROLLOUTS):
    rollouts = 2 if bench.quick else rollouts
    meter, full, run, routes = uvloop.run(_play(bench, rollouts))
    tokens, sizes, peaks = _checked_tokens(run, routes), _sizes(run), meter.peaks
    raw = tokens * routing.LAYERS * routing.TOP_K / 1e6
    note = f"{rollouts} rollouts, {tokens:,} tokens. {full['Proxy'] / 1e6:,.0f} MB with every context full"
    note += f"; peak RSS {peaks['Proxy RSS'] / 1e6:,.0f} MB; {meter.seconds('Proxy'):.0f} CPU-s."
    limit = 3000 * -(-rollouts // 32) / 8
    yield Figure("The proxies' peak", "MB", peaks["Proxy"] / 1e6, limit, "the limit", reach=1, aim=2, note=note)
    note = f"{sum(kind == 'Writer' for kind, _ in meter.cpu)} of them, with {meter.seconds('Writer'):.0f} CPU-s."
    yield Figure("The shard writers' peak", "MB", peaks["Writer"] / 1e6, note=note)
    yield Figure("Durable turns at their peak", "MB", peaks["turns"] / 1e6, raw, "the experts as sent")
    yield Figure("Traces", "MB", sizes["traces"] / 1e6, raw, "the experts as sent")
    unpacked = raw + tokens * 8.375 / 1e6  # An id, a logprob and three masks.
    yield Figure("Shards", "MB", sizes["samples"] / 1e6, unpacked, "unpacked", reach=1.5, aim=2)
    rise = int(subprocess.check_output([sys.executable, "-c", _READER, run, str(WINDOW)])) / 1e6
    shard = (run / shard_path(0, 0)).stat().st_size / 1e6
    yield Figure("The rise in a reader's peak", "MB RSS", rise, shard, "its shard", within=True, reach=1.2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rollouts", type=int)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        for figure in figures(Bench(Path(scratch), Path(scratch), None), flags.rollouts):
            print(describe(figure), flush=True)
