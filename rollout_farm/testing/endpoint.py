"""A hosted API on loopback whose replies come from a function of yours."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Self

from aiohttp import web

from rollout_farm.dialects.base import Dialect, Reply, Request
from rollout_farm.dialects.chat import Chat
from rollout_farm.dialects.gemini import Gemini
from rollout_farm.dialects.interactions import Interactions
from rollout_farm.dialects.messages import Messages
from rollout_farm.dialects.responses import Responses
from rollout_farm.engines.endpoint.estimate import estimate_tokens
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import Usage
from rollout_farm.trace.messages import Message

Script = Callable[[Request], Message | Reply | Awaitable[Message | Reply]]


class ScriptedEndpoint:
    """Speaks every built-in dialect, streamed or not.

        async with ScriptedEndpoint(lambda request: Message.of("assistant", "4")) as endpoint:
            model = Model(name="scripted", engine="endpoint", base_url=endpoint.url)

    A script may raise ApiError. Token counts are estimates, unless it returns a whole Reply.
    """

    url: str
    """Ends in "/v1"."""
    requests: list[Request]
    """Every request that reached the script, in order."""

    def __init__(self, script: Script) -> None:
        self.requests = []
        self._script = script
        app = web.Application(client_max_size=256 << 20)
        app.router.add_get("/v1/models", self._models)
        for dialect in (Chat(), Responses(), Messages(), Interactions(), Gemini()):
            app.router.add_post(dialect.route, partial(self._answer, dialect))
            if dialect.count_route:
                app.router.add_post(dialect.count_route, partial(self._count, dialect))
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": "scripted", "object": "model", "created": 0, "owned_by": "rollout-farm"}
        return web.json_response({"object": "list", "data": [model]})

    async def _answer(self, dialect: Dialect, http: web.Request) -> web.Response:
        try:
            request = dialect.parse_call(await http.read(), {**http.query, **http.match_info})
            self.requests.append(request)
            reply = await self._reply(request)
        except ApiError as error:
            return _json(*dialect.error_body(error))
        reply_id = dialect.new_id()
        dialect.remember(request, reply_id, reply)
        if not request.stream:
            return _json(200, dialect.reply_body(request, reply_id, reply))
        stream = dialect.stream(request, reply_id)
        return web.Response(body=stream.open() + stream.reply(reply), content_type="text/event-stream")

    async def _count(self, dialect: Dialect, http: web.Request) -> web.Response:
        try:
            request = dialect.parse_call(await http.read(), {**http.query, **http.match_info})
        except ApiError as error:
            return _json(*dialect.error_body(error))
        return _json(200, dialect.count_body(estimate_tokens(request.messages, request.tools)))

    async def _reply(self, request: Request) -> Reply:
        said = self._script(request)
        if inspect.isawaitable(said):
            said = await said
        if isinstance(said, Reply):
            return said
        usage = Usage(estimate_tokens(request.messages, request.tools), estimate_tokens([said]))
        return Reply(said, "tool_calls" if said.tool_calls else "stop", usage)


def _json(status: int, body: bytes) -> web.Response:
    return web.Response(status=status, body=body, content_type="application/json")
