"""The proxy's CPU over a 100-turn rollout, relayed and with tokens, and the size of its trace on disk.

Each proxy is a process of its own. Its CPU time, of all threads and the kernel's share too, is read from outside, from
before the trace opens until it is on disk. The sides take turns on the same rollouts, and the median is reported.
"""

import asyncio
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import aiohttp
import msgspec

from benchmarks import proxy_work as work
from benchmarks.frame import Figure
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.proxy.control import Address, Open, Seal
from rollout_farm.proxy.listening import listening
from rollout_farm.trace.outcome import Identity

TURNS, REPEATS = 100, 3
_START_SECONDS = 600


@dataclass(frozen=True)
class Case:
    engine: Literal["relay", "tokens"]
    agent: Callable
    sides: tuple[str, ...] = ("ours",)
    turns: int = TURNS
    pause: float = 0.0


_PLAIN, _STREAMING = (partial(work.ChatAgent, stream=stream) for stream in (False, True))
_ALL = "ours", "verifiers", "floor"
CASES = {
    "relayed": Case("relay", _PLAIN, _ALL),
    "relayed, streamed": Case("relay", _STREAMING, _ALL),
    "with tokens": Case("tokens", _PLAIN, ("ours", "verifiers")),
    "Chat": Case("tokens", _STREAMING),
    "Responses": Case("tokens", work.ResponsesAgent),
    "Messages": Case("tokens", work.MessagesAgent),
    "paced": Case("relay", _STREAMING, _ALL, turns=10, pause=0.002),
}
_COMPARED = "relayed", "relayed, streamed", "with tokens"


@dataclass(frozen=True)
class Cost:
    seconds: float
    by_turn: list[float]
    size: int


class _Side:
    def __init__(self, http):
        self.http = http

    async def start(self, stack, *command, environ=os.environ):
        pipe, root = asyncio.subprocess.PIPE, Path(__file__).parent.parent
        self._process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, env=environ, cwd=root)
        stack.push_async_callback(self._stop)
        self.pid = self._process.pid
        self.address = (await asyncio.wait_for(self._process.stdout.readline(), _START_SECONDS)).decode().strip()
        assert self.address, f"{command} ended before it was ready"
        return self

    async def _stop(self):
        self._process.stdin.close()
        try:
            await asyncio.wait_for(self._process.wait(), 60)
        except TimeoutError:
            self._process.kill()

    def cpu(self):
        """From the clock that `clock_getcpuclockid` names on Linux. /proc counts only in steps of 10 ms."""
        return time.clock_gettime(~self.pid << 3 | 2)


class Floor(_Side):
    async def open(self, name, engine):
        return self.address, ""

    async def seal(self, name, turns):
        return 0


class _Verifiers(_Side):
    async def open(self, name, engine):
        opened = await self._post("open", name=name, engine=engine, model=work.MODEL)
        return opened["url"], opened["key"]

    async def seal(self, name, turns):
        sealed = await self._post("seal", name=name)
        assert (sealed["turns"], sealed["branches"]) == (turns, 1), sealed
        return sealed["size"]

    async def _post(self, route, **order):
        async with self.http.post(f"{self.address}/{route}", json=order, raise_for_status=True) as response:
            return await response.json()


class OurProxy(_Side):
    def __init__(self, http, output):
        super().__init__(http)
        self._output = output

    async def open(self, name, engine):
        self._client = ProxyClient(msgspec.json.decode(self.address, type=Address))
        opened = await self._client.open(Open(Identity(name, name, 1, name, "task", "", "benchmark", "agent"), seed=0))
        return f"{self._client.address.agents}/r/{name}", opened.key

    async def seal(self, name, turns):
        sealed = await self._client.seal(Seal(name, "done"))
        await self._client.stored(sealed.receipt.file)
        assert (sealed.trace.num_turns, len(sealed.trace.leaves), sealed.trace.untrainable) == (turns, 1, None)
        return (self._output / sealed.receipt.file).stat().st_size


async def play(side, server, name, case, rollout):
    """One rollout, with checks that the side did all of the work."""
    agent, rollout, server.pause = case.agent(), rollout[: case.turns], case.pause
    started, by_turn = side.cpu(), []
    url, key = await side.open(name, case.engine)
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    for turn in rollout:
        server.turn, before = turn, side.cpu()
        async with side.http.post(
            url + agent.route, data=msgspec.json.encode(agent.body()), headers=headers
        ) as response:
            reply = await response.read()
        assert response.status == 200, reply
        text, arguments = agent.take(reply, turn.result)
        assert (text.strip(), json.loads(arguments)) == (turn.thought, json.loads(turn.arguments)), reply
        by_turn.append(side.cpu() - before)
    size = await side.seal(name, len(rollout))
    seconds, prompt = side.cpu() - started, server.last_prompt()
    assert all(turn.result.strip() in prompt and turn.thought in prompt for turn in rollout[:-1])
    return Cost(seconds, by_turn, size)


async def _costs(bench, cases):
    turns, repeats = (2, 1) if bench.quick else (TURNS, REPEATS)
    warm_up, *rollouts = itertools.islice(work.rollouts(turns), repeats + 1)
    tokenizer = bench.scratch / "tokenizer"
    server = work.Server(work.write_tokenizer(tokenizer, real=not bench.quick))
    engines = {"relay": {"engine": "endpoint"}, "tokens": {"engine": "vllm", "tokenizer": str(tokenizer)}}
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(listening(server.app, "127.0.0.1"))
        http = await stack.enter_async_context(aiohttp.ClientSession())
        host = sys.executable, "-m", "benchmarks.proxy_hosts"
        shared = {"floor": await Floor(http).start(stack, *host, "floor", url)}
        if peer := bench.peer:
            command = (
                peer.python,
                "-P",
                Path(__file__).with_name("peer_proxy.py"),
                url,
                tokenizer,
                bench.scratch / "peer",
            )
            shared["verifiers"] = await _Verifiers(http).start(stack, *command, environ=peer.environ)
        sides, ours = {}, {}
        for case, setting in cases.items():
            # Ours keeps the words that it has tokenised, so each case needs a process that has not seen the text.
            if (which := setting.engine if bench.quick or setting.engine == "relay" else case) not in ours:
                model = {"name": work.MODEL, "base_url": url, "context_window": work.WINDOW} | engines[setting.engine]
                output = bench.scratch / which
                ours[which] = await OurProxy(http, output).start(stack, *host, "ours", json.dumps(model), output)
            sides[case, "ours"] = ours[which]
            sides |= {(case, name): shared[name] for name in setting.sides if name in shared}

        costs, numbers = {key: [] for key in sides}, itertools.count()
        for rollout in (warm_up[:10], *rollouts):
            for (case, name), side in sides.items():
                costs[case, name].append(await play(side, server, f"trace-{next(numbers)}", cases[case], rollout))
    return {key: measured[1:] for key, measured in costs.items()}


def figures(bench):
    costs = asyncio.run(_costs(bench, CASES))

    def median(case, side, field="seconds"):
        measured = costs.get((case, side))
        return measured and statistics.median(getattr(cost, field) for cost in measured)

    def spread(case):
        seconds = [cost.seconds for cost in costs[case, "ours"]]
        return f"ours from {min(seconds):.3f} to {max(seconds):.3f}"

    for case in _COMPARED:
        ours, theirs, floor = (median(case, side) for side in ("ours", "verifiers", "floor"))
        yield Figure(f"A rollout, {case}", "CPU-s", ours, theirs, floor=floor, reach=5, aim=10, note=spread(case))
    ours, theirs, floor = (median("paced", side) for side in _ALL)
    yield Figure("Ten turns, relayed, streamed with 2 ms between events", "CPU-s", ours, theirs, floor=floor)
    for case in ("Responses", "Messages"):
        name, ours = f"A rollout through {case}, with tokens, streamed, edited", median(case, "ours")
        chat = median("Chat", "ours")
        yield Figure(name, "CPU-s", ours, chat, "our Chat", within=True, reach=1.5, aim=1.1, note=spread(case))
    ours, theirs = (median("with tokens", side, "size") for side in ("ours", "verifiers"))
    yield Figure("A trace with tokens, on disk", "kB", ours / 1000, theirs and theirs / 1000, reach=4, aim=6)
    _plot(costs, bench.out / "cost-by-turn.svg")


def _plot(costs, file):
    import matplotlib
    from matplotlib.figure import Figure

    colours = {"verifiers": "#d55e00", "ours": "#0072b2", "floor": "#777777"}
    labels = {"verifiers": "verifiers", "ours": "rollout_farm", "floor": "bare forwarder"}
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, len(_COMPARED), sharey=True)
    for case, panel in zip(_COMPARED, panels, strict=True):
        for side in (side for side in colours if (case, side) in costs):
            by_turn = zip(*(cost.by_turn for cost in costs[case, side]), strict=True)
            milliseconds = [1000 * statistics.median(each) for each in by_turn]
            panel.plot(range(1, len(milliseconds) + 1), milliseconds, color=colours[side], label=labels[side])
        panel.set(title=case.capitalize(), xlabel="Turn", xlim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="Proxy CPU per turn (ms)", ylim=(0, None))
    panels[0].legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rollout_farm"}):
        figure.savefig(file, metadata={"Date": None})
