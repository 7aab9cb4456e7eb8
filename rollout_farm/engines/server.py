"""vLLM's routes, in front of an engine of ours: `local`, or the scripted one."""

import asyncio
import hmac
import logging
import signal
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from rollout_farm.engines import wire
from rollout_farm.errors import ApiError, describe

MAX_REQUEST_BYTES = 256 << 20
_STATUS = {"unauthorized": 401, "not_found": 404, "too_large": 413, "rate_limited": 429, "unavailable": 503}

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Completion:
    """One request's result, filled in as it is sampled."""

    prompt: list[int]
    """The prompt's ids, with images expanded."""
    image_spans: list[wire.Placeholder] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    versions: list[wire.LabelSpan] = field(default_factory=list)
    finish: str | None = None
    cached_tokens: int = 0
    prompt_logprobs: list[float] | None = None
    """The logprobs of the prompt, from its second token on."""
    experts: Any = None
    """An array of shape (tokens, layers, top_k)."""
    kept_ids: list[list[int]] = field(default_factory=list)

    def append(self, token: int, logprob: float | None, label: str, kept: list[int] | None = None) -> None:
        """`kept` are the ids that it was drawn among, under top_p or top_k."""
        if kept:
            self.kept_ids.append(kept)
        if not self.versions or self.versions[-1].version != label:
            self.versions.append(wire.LabelSpan(label, len(self.ids), len(self.ids)))
        self.versions[-1].end += 1
        self.ids.append(token)
        self.logprobs.append(logprob)

    def response(self, request: wire.Request) -> wire.Response:
        logprobs = wire.Logprobs([wire.Logprob(*pair) for pair in zip(self.logprobs, self.ids, strict=True)])
        experts = None if self.experts is None else wire.encode_experts(self.experts)
        response = wire.Response(
            [wire.Choice(self.ids, logprobs, self.finish, self.versions, experts, self.kept_ids or None)],
            wire.Usage(len(self.prompt), len(self.ids), wire.PromptDetails(self.cached_tokens)),
        )
        if self.prompt_logprobs is not None:
            pairs = zip(self.prompt[1:], self.prompt_logprobs, strict=False)
            response.prompt_logprobs = [None, *({str(token): wire.Logprob(value)} for token, value in pairs)]
        if request.return_token_ids:
            response.prompt_token_ids = self.prompt
            response.mm_placeholders = {"image": self.image_spans} if self.image_spans else None
        return response


class Backend(ABC):
    """What differs between our engines. A method refuses bad input with ApiError."""

    def __init__(self, name: str, context_window: int) -> None:
        self.name = name
        self.context_window = context_window
        self.label = "default"
        self.adapters: dict[str, str] = {}
        """The folder of each adapter, by name."""
        self.resumed = asyncio.Event()
        self.resumed.set()
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.steps = 0
        self.waiting = 0
        """How many of the open requests are not being worked on yet."""
        self.cache_tokens: int | None = None
        self.used_tokens = 0
        """The size of its KV cache, if it has one, and how much of that the running requests hold."""

    @abstractmethod
    async def generate(self, request: wire.Request) -> wire.Response:
        """Cancelled when the client hangs up."""

    @abstractmethod
    async def pause(self, abort: bool) -> None:
        """Called with `resumed` clear. Return once nothing is being computed, having ended all requests if `abort`."""

    @abstractmethod
    async def reload(self, path: str) -> None: ...

    @abstractmethod
    async def load_adapter(self, name: str, path: str) -> None: ...

    def check_fits(self, prompt: list[int]) -> None:
        if len(prompt) >= self.context_window:
            raise ApiError(
                "overflow",
                f"The prompt of {len(prompt)} tokens leaves no room for a reply "
                f"within the maximum model length of {self.context_window}.",
            )


class _Adapter(msgspec.Struct):
    lora_name: str
    lora_path: str = ""


class _Rpc(msgspec.Struct):
    method: str
    kwargs: dict[str, str] = {}


class _Label(msgspec.Struct):
    new_version: str


class _Routes:
    def __init__(self, backend: Backend, api_key: str | None) -> None:
        self.backend = backend
        self.authorization = wire.authorization(api_key).get("Authorization")
        self.refusing = False
        self.open_requests = 0

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if self.authorization and request.path not in ("/health", "/metrics"):
                given = request.headers.get("Authorization", "").encode(errors="replace")
                if not hmac.compare_digest(given, self.authorization.encode()):
                    raise ApiError("unauthorized", "wrong or missing API key")
            return await handler(request)
        except ApiError as error:
            return _error(_STATUS.get(error.kind, 400), error.message)
        except msgspec.DecodeError as error:
            return _error(400, str(error))
        except web.HTTPException as error:
            return _error(error.status, error.text or error.reason)
        except Exception as error:
            log.exception("%s failed", request.path)
            return _error(500, describe(error))

    async def generate(self, request: web.Request) -> web.Response:
        asked = msgspec.json.decode(await request.read(), type=wire.Request)
        if asked.model not in (None, self.backend.name, *self.backend.adapters):
            raise ApiError("not_found", f"The model {asked.model!r} does not exist.")
        if self.refusing:
            raise ApiError("unavailable", "Generation is paused.")
        self.open_requests += 1
        try:
            return _json(await self.backend.generate(asked))
        finally:
            self.open_requests -= 1

    async def health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def models(self, request: web.Request) -> web.Response:
        backend = self.backend
        cards: list[dict[str, Any]] = [{"id": backend.name, "max_model_len": backend.context_window}]
        cards += [{"id": name, "root": path, "parent": backend.name} for name, path in backend.adapters.items()]
        return _json({"object": "list", "data": [{"object": "model", **card} for card in cards]})

    async def metrics(self, request: web.Request) -> web.Response:
        from prometheus_client import CollectorRegistry, Gauge, generate_latest

        waiting = min(self.backend.waiting, self.open_requests)
        values: dict[str, float] = {
            "num_requests_running": self.open_requests - waiting,
            "num_requests_waiting": waiting,
            "prompt_tokens_total": self.backend.prompt_tokens,
            "generation_tokens_total": self.backend.generation_tokens,
            "iteration_tokens_total_count": self.backend.steps,
        }
        registry = CollectorRegistry()
        if size := self.backend.cache_tokens:
            values["kv_cache_usage_perc"] = min(self.backend.used_tokens / size, 1)
            Gauge("vllm:cache_config_info", "", ["kv_cache_size_tokens"], registry=registry).labels(size).set(1)
        for name, value in values.items():
            Gauge(f"vllm:{name}", "", registry=registry).set(value)
        return web.Response(body=generate_latest(registry), content_type="text/plain")

    async def pause(self, request: web.Request) -> web.Response:
        if (mode := request.query.get("mode", "abort")) not in ("abort", "keep"):
            raise ApiError("invalid", f"mode {mode!r} is not 'abort' or 'keep'")
        self.refusing = mode == "abort"
        self.backend.resumed.clear()
        await self.backend.pause(abort=mode == "abort")
        return _json({"status": "paused"})

    async def resume(self, request: web.Request) -> web.Response:
        self.refusing = False
        self.backend.resumed.set()
        return _json({"status": "resumed"})

    async def is_paused(self, request: web.Request) -> web.Response:
        return _json({"is_paused": not self.backend.resumed.is_set()})

    async def collective_rpc(self, request: web.Request) -> web.Response:
        call = msgspec.json.decode(await request.read(), type=_Rpc)
        if call.method != "reload_weights" or "weights_path" not in call.kwargs:
            raise ApiError("invalid", "the only method is reload_weights, with weights_path in its kwargs")
        await self.backend.reload(call.kwargs["weights_path"])
        return _json({"results": [None]})

    async def update_weight_version(self, request: web.Request) -> web.Response:
        self.backend.label = msgspec.json.decode(await request.read(), type=_Label).new_version
        return _json({"success": True, "new_version": self.backend.label})

    async def weight_info(self, request: web.Request) -> web.Response:
        return _json({"weight_version": self.backend.label})

    async def load_adapter(self, request: web.Request) -> web.Response:
        adapter = msgspec.json.decode(await request.read(), type=_Adapter)
        await self.backend.load_adapter(adapter.lora_name, adapter.lora_path)
        self.backend.adapters[adapter.lora_name] = adapter.lora_path
        return web.Response(text="Success")

    async def unload_adapter(self, request: web.Request) -> web.Response:
        name = msgspec.json.decode(await request.read(), type=_Adapter).lora_name
        if self.backend.adapters.pop(name, None) is None:
            raise ApiError("not_found", f"The adapter {name!r} does not exist.")
        return web.Response(text="Success")


def _json(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def _error(status: int, message: str) -> web.Response:
    return _json({"error": {"message": message, "code": status}}, status)


@asynccontextmanager
async def serving(backend: Backend, host: str, port: int, api_key: str | None) -> AsyncIterator[int]:
    """Yields the port, which the system chooses if `port` is 0."""
    routes = _Routes(backend, api_key)
    app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[routes.guard])
    app.add_routes(
        [
            web.post(wire.GENERATE, routes.generate),
            web.get("/health", routes.health),
            web.get("/metrics", routes.metrics),
            web.get("/v1/models", routes.models),
            web.post("/pause", routes.pause),
            web.post("/resume", routes.resume),
            web.get("/is_paused", routes.is_paused),
            web.post("/collective_rpc", routes.collective_rpc),
            web.post("/update_weight_version", routes.update_weight_version),
            web.get("/weight_info", routes.weight_info),
            web.post("/v1/load_lora_adapter", routes.load_adapter),
            web.post("/v1/unload_lora_adapter", routes.unload_adapter),
        ]
    )
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


async def terminated() -> None:
    """Returns at SIGTERM or SIGINT."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await stop.wait()
