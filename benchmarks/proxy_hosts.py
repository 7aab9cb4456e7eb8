"""Our proxy, or a bare forwarder, as a process that prints its address and ends when its input does."""

import asyncio
import sys
from pathlib import Path

import aiohttp
import msgspec
import uvloop
from aiohttp import web

from rollout_farm.proxy.listening import listening


async def ours(model, output, turns="unlogged"):
    """As a run hosts it, but for the wait before a file of traces is closed. Turns are "logged" on request."""
    from rollout_farm.config.config import Config
    from rollout_farm.config.source import Source
    from rollout_farm.farm.proxy_host import EngineAccess, hosted_proxy
    from rollout_farm.store.folder import RunFolder
    from rollout_farm.store.spool import Batching

    sections = {"model": msgspec.json.decode(model), "tasksets": [{"id": "arithmetic"}], "run": {"output": output}}
    config = Config.load(Source(sections, Path.cwd()))
    engines = {"policy": EngineAccess(None, config.model.context_window, config.model.base_url)}
    where = config, Path.cwd(), RunFolder(output), engines, "127.0.0.1"
    async with hosted_proxy(*where, Batching(seconds=0), logs_turns=turns == "logged") as host:
        await _announce(msgspec.json.encode(host.address).decode())


async def floor(url):
    """Reads nothing, and records nothing."""

    async def forward(request):
        async with http.post(url + request.path, data=await request.read()) as reply:
            if reply.content_type != "text/event-stream":
                return web.Response(body=await reply.read(), content_type=reply.content_type)
            response = web.StreamResponse(headers={"content-type": reply.content_type})
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            return response

    app = web.Application(client_max_size=1 << 30)
    app.router.add_post("/{path:.*}", forward)
    async with aiohttp.ClientSession() as http, listening(app, "127.0.0.1") as address:
        await _announce(address)


async def _announce(address):
    print(address, flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run({"ours": ours, "floor": floor}[sys.argv[1]](*sys.argv[2:]))
