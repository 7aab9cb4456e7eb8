"""The proxy's CPU with and without its log of turns.

Both proxies carry the same rollouts side by side. Each rollout waits between turns for as long as a batch takes, so
every turn is written alone in its trace, which is the costliest way. The rest is as in the measure `proxy`.
"""

import asyncio
import itertools
import json
import sys
from contextlib import AsyncExitStack

import aiohttp
import msgspec

from benchmarks import proxy_work as work
from benchmarks.frame import Figure
from benchmarks.proxy import OurProxy
from rollout_farm.proxy.listening import listening
from rollout_farm.store.turns import BATCH_SECONDS

ROLLOUTS, TURNS = 32, 30


async def _turn(side, agent, place, result):
    url, key = place
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    body = msgspec.json.encode(agent.body())
    async with side.http.post(url + agent.route, data=body, headers=headers, raise_for_status=True) as response:
        agent.take(await response.read(), result)


async def _seconds(bench):
    count, turns = (2, 2) if bench.quick else (ROLLOUTS, TURNS)
    rollouts = list(itertools.islice(itertools.cycle(itertools.islice(work.rollouts(turns), 4)), count))
    tokenizer = bench.scratch / "tokenizer"
    server = work.Server(work.write_tokenizer(tokenizer, real=not bench.quick))
    engines = {"relayed": {"engine": "endpoint"}, "with tokens": {"engine": "vllm", "tokenizer": str(tokenizer)}}
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(listening(server.app, "127.0.0.1"))
        http, sides, agents = await stack.enter_async_context(aiohttp.ClientSession()), {}, {}
        for case, log in itertools.product(engines, ("logged", "unlogged")):
            model = {"name": work.MODEL, "base_url": url, "context_window": work.WINDOW} | engines[case]
            output = bench.scratch / f"{case}-{log}"
            command = sys.executable, "-m", "benchmarks.proxy_hosts", "ours", json.dumps(model), output, log
            side = sides[case, log] = await OurProxy(http, output).start(stack, *command)
            agents[side] = [(work.ChatAgent(stream=False), await side.open(f"t{at}", case)) for at in range(count)]
        started = {key: side.cpu() for key, side in sides.items()}
        for number in range(turns):
            for side, its_agents in agents.items():
                for rollout, (agent, place) in zip(rollouts, its_agents, strict=True):
                    server.turn = rollout[number]
                    await _turn(side, agent, place, server.turn.result)
            await asyncio.sleep(BATCH_SECONDS)
        for side, at in itertools.product(agents, range(count)):
            await side.seal(f"t{at}", turns)
        return {key: side.cpu() - started[key] for key, side in sides.items()}


def figures(bench):
    seconds = asyncio.run(_seconds(bench))
    for case in ("relayed", "with tokens"):
        ours, without = seconds[case, "logged"], seconds[case, "unlogged"]
        yield Figure(f"Rollouts with durable turns, {case}", "CPU-s", ours, without, "no log", within=True, reach=1.15)
