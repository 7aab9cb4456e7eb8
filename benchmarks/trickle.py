"""The proxy's CPU beside a bare forwarder's, when a stream's events come one at a time.

The work and the checks are those of the measure `proxy`: ten turns, with 2 ms between events. The sides take turns on
each of seven rollouts, and each figure is the rollout with the median ratio.
"""

import asyncio
import itertools
import json
import sys
from contextlib import AsyncExitStack

import aiohttp

from benchmarks import proxy_work as work
from benchmarks.frame import Figure
from benchmarks.proxy import CASES, Floor, OurProxy, play
from rollout_farm.proxy.listening import listening

REPEATS = 7


async def _seconds(bench):
    case, server, numbers = CASES["paced"], work.Server(None), itertools.count()
    rollouts = list(
        itertools.islice(work.rollouts(2 if bench.quick else case.turns), 2 if bench.quick else REPEATS + 1)
    )
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(listening(server.app, "127.0.0.1"))
        http, host = await stack.enter_async_context(aiohttp.ClientSession()), ("-m", "benchmarks.proxy_hosts")
        model = json.dumps({"name": work.MODEL, "base_url": url, "context_window": work.WINDOW, "engine": "endpoint"})
        sides = {"floor": await Floor(http).start(stack, sys.executable, *host, "floor", url)}
        for log in ("unlogged", "logged"):
            output = bench.scratch / log
            sides[log] = await OurProxy(http, output).start(stack, sys.executable, *host, "ours", model, output, log)
        costs = [
            {name: (await play(side, server, f"t{next(numbers)}", case, each)).seconds for name, side in sides.items()}
            for each in rollouts
        ]
    return costs[1:]


def figures(bench):
    costs = asyncio.run(_seconds(bench))
    for side, name in (("unlogged", "Ten turns"), ("logged", "Ten durable turns")):
        pairs = sorted(((each[side], each["floor"]) for each in costs), key=lambda pair: pair[0] / pair[1])
        note = f"from {pairs[0][0] / pairs[0][1]:.2f}x to {pairs[-1][0] / pairs[-1][1]:.2f}x"
        ours, floor = pairs[len(pairs) // 2]
        yield Figure(name, "CPU-s", ours, floor, "a bare forwarder", within=True, reach=1.25, aim=1.1, note=note)
