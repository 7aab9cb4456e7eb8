"""What it costs a proxy to refuse a 20 MB tool result, with a context of 131,072 tokens.

Each dialect gets a fresh proxy, which has answered one turn. Memory is how far its peak then rises above what it held.
"""

import asyncio
import itertools
import json
import re
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import msgspec

from benchmarks import proxy_work as work
from benchmarks.frame import Figure
from benchmarks.proxy import OurProxy
from rollout_farm.proxy.listening import listening

SIZE, WINDOW = 20_000_000, 131_072
MOST_MEGABYTES, MOST_SECONDS = 200, 0.5
# One emoji makes Python hold the whole text at four bytes a character.
CASES = {
    "Chat": (lambda: work.ChatAgent(stream=False), ""),
    "Chat, with an emoji": (lambda: work.ChatAgent(stream=False), "\N{SNAKE}"),
    "Responses": (work.ResponsesAgent, ""),
    "Messages": (work.MessagesAgent, ""),
}


def _megabytes(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


async def _refusal(proxy, agent, result):
    url, key = await proxy.open("trace", "tokens")

    async def post():
        headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
        async with proxy.http.post(url + agent.route, data=_pieces(agent.body()), headers=headers) as response:
            return response.status, await response.read()

    agent.take((await post())[1], result)
    Path(f"/proc/{proxy.pid}/clear_refs").write_text("5")  # Forgets the peak so far.
    held, started = _megabytes(proxy.pid, "VmRSS"), proxy.cpu()
    status, reply = await post()
    assert (status, b"prompt is too long" in reply) == (400, True), reply[:500]
    return _megabytes(proxy.pid, "VmHWM") - held, proxy.cpu() - started


async def _pieces(body):
    """aiohttp warns of a large body that is sent at once."""
    data = msgspec.json.encode(body)
    for start in range(0, len(data), 1 << 20):
        yield data[start : start + (1 << 20)]


async def _costs(bench):
    size, cases = (SIZE // 10, ["Chat"]) if bench.quick else (SIZE, CASES)
    turns, tokenizer = next(work.rollouts(500)), bench.scratch / "tokenizer"
    source = itertools.cycle(turn.result.encode("ascii", "ignore").decode() for turn in turns)
    text = "".join(itertools.islice(source, size // 3000))[:size]
    server = work.Server(work.write_tokenizer(tokenizer, real=not bench.quick))
    server.turn, costs = turns[0], {}
    async with listening(server.app, "127.0.0.1") as url, aiohttp.ClientSession() as http:
        model = {"name": work.MODEL, "base_url": url, "context_window": WINDOW, "engine": "vllm"}
        host = sys.executable, "-m", "benchmarks.proxy_hosts", "ours", json.dumps(model | {"tokenizer": str(tokenizer)})
        for case in cases:
            async with AsyncExitStack() as stack:
                proxy = await OurProxy(http, bench.scratch / case).start(stack, *host, bench.scratch / case)
                costs[case] = await _refusal(proxy, CASES[case][0](), text + CASES[case][1])
    return costs


def figures(bench):
    for case, (megabytes, seconds) in asyncio.run(_costs(bench)).items():
        for unit, ours, limit in (("MB", megabytes, MOST_MEGABYTES), ("CPU-s", seconds, MOST_SECONDS)):
            yield Figure(f"Refusing 20 MB, {case}", unit, ours, limit, "the limit", within=True, reach=1)
