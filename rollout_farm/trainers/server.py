"""`Feed` over HTTP, for a trainer that has none of our code. It keeps no state, so it may restart at any time."""

import asyncio
import inspect
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
from aiohttp import web
from aiohttp.typedefs import Handler

from rollout_farm.errors import ConfigError, FarmError, StorageError
from rollout_farm.proxy.listening import listening
from rollout_farm.proxy.server import same_key
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import read_manifest
from rollout_farm.store.reader import Run
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.step import Step

KEY_VARIABLE = "ROLLOUT_FARM_FEED_KEY"
_METHODS = ("request", "publish", "release", "change", "pause", "resume", "drain", "roll_back")
"""Those of `Feed` that a POST calls, with its body as their arguments."""
_WAIT_SECONDS = 300
_MOST_CALLS = 1024
_MOST_BYTES = 256 * 2**20
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
T = TypeVar("T")


@asynccontextmanager
async def feeding(run: str, host: str, port: int) -> AsyncIterator[str]:
    """Yields the URL. The run need not exist yet."""
    if not (key := os.environ.get(KEY_VARIABLE, "").strip()):
        raise ConfigError(f"set {KEY_VARIABLE} to the key that the trainer must present")
    async with AsyncExitStack() as stack:
        api = _Api(RunFolder(run), key, stack.enter_context(ThreadPoolExecutor(_MOST_CALLS)))
        app = web.Application(middlewares=[api.guard], client_max_size=_MOST_BYTES)
        app.router.add_get("/run", api.state)
        app.router.add_get(r"/steps/{step:\d{1,18}}", api.samples)
        app.router.add_get(r"/steps/{step:\d{1,18}}/groups", api.groups)
        app.router.add_post(f"/{{method:{'|'.join(_METHODS)}}}", api.call)
        try:
            url = await stack.enter_async_context(listening(app, host, port))
        except OSError as error:
            raise ConfigError(f"cannot listen on port {port} of {host}: {error.strerror}") from None
        yield url


class _NotYet(Exception):
    """Its text says what is awaited."""


class _OneCall(Feed):
    """Its waits end at `deadline`. All calls share one reader, so that the journal is read once."""

    def __init__(self, api: "_Api", rank: int | None, wait: float) -> None:
        super().__init__(api.folder.uri, rank)
        self._api, self.deadline = api, time.monotonic() + wait

    @cached_property
    def run(self) -> Run:
        while self._api.run is None and not read_manifest(self._folder):
            self._check_deadline(f"a run to appear in {self._folder.uri}")
            time.sleep(self._poll)
        run = self._api.run = self._api.run or Run(self._folder)
        return run

    def _wait_for(self, what: str, ready: Callable[[], bool]) -> bool:
        return super()._wait_for(what, lambda: ready() or self._check_deadline(what))

    def _check_deadline(self, what: str) -> bool:
        if time.monotonic() >= self.deadline:
            raise _NotYet(what)
        return False


class _Api:
    def __init__(self, folder: RunFolder, key: str, threads: ThreadPoolExecutor) -> None:
        self.folder, self._key, self._threads = folder, key, threads
        self.run: Run | None = None

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not same_key(request.headers.get("Authorization", ""), f"Bearer {self._key}"):
            return _error(401, f"send the header `Authorization: Bearer KEY`, with the value of {KEY_VARIABLE}")
        try:
            return await handler(request)
        except _NotYet as awaited:
            return _error(408, f"still waiting for {awaited}; make the same call again")
        except web.HTTPClientError as error:
            return _error(error.status, error.text or error.reason)
        except FarmError as error:
            if isinstance(error, StorageError):
                self.run = None  # The folder may hold another run by now.
            return _error(400 if isinstance(error, ConfigError) else 503, str(error))

    async def state(self, request: web.Request) -> web.Response:
        def read(feed: Feed) -> dict[str, Any]:
            steps, state = feed.run.steps, (feed.run.summary or {}).get("state")
            return {"state": state, "version": feed.run.history.version, "ranks": feed.ranks, "steps": steps}

        return web.json_response(await self._with_feed(request, read))

    async def call(self, request: web.Request) -> web.Response:
        name = request.match_info["method"]
        try:
            arguments = msgspec.json.decode(await request.read() or b"{}", type=dict[str, Any])
            inspect.signature(getattr(Feed, name)).bind(None, **arguments)
        except (msgspec.DecodeError, TypeError, RecursionError) as error:
            raise ConfigError(f"the body should be a JSON object with the arguments of `{name}`: {error}") from None
        if "wait" in arguments:
            raise ConfigError("a call always waits for the farm's answer; `?wait=SECONDS` says how long")
        if (path := arguments.get("path")) is not None and not (isinstance(path, str) and path.startswith("/")):
            raise ConfigError(f"path should be absolute, and as the farm's nodes see it, not {path!r:.80}")
        return web.json_response(
            {"result": await self._with_feed(request, lambda feed: getattr(feed, name)(**arguments))}
        )

    async def groups(self, request: web.Request) -> web.Response:
        def read(feed: Feed) -> list[dict[str, Any]]:
            return [
                {name: getattr(group, name) for name in ("position", "taskset", "harness", "task_id", "group_id")}
                | {"rollouts": [[sample["sample_id"] for sample in each] for each in group.rollouts]}
                for group in _step(feed, request).requested()
            ]

        return web.json_response(await self._with_feed(request, read))

    async def samples(self, request: web.Request) -> web.StreamResponse:
        if (form := request.query.get("format", "json")) not in _FORMATS:
            raise ConfigError(f"format is 'json' or 'arrow', not {form!r:.80}")
        columns = request.query["columns"].split(",") if "columns" in request.query else None
        table = await self._with_feed(
            request, lambda feed: feed.run.samples(_step(feed, request).number, feed.rank, columns)
        )
        content_type, encode = _FORMATS[form]
        response, pieces = web.StreamResponse(headers={"Content-Type": content_type}), encode(table)
        await response.prepare(request)
        while piece := await asyncio.wrap_future(self._threads.submit(next, pieces, b"")):
            await response.write(piece)
        return response

    async def _with_feed(self, request: web.Request, work: Callable[[Feed], T]) -> T:
        if unknown := request.query.keys() - {"rank", "wait", "format", "columns"}:
            raise ConfigError(f"unknown parameter {min(unknown)!r:.80}; there are rank, wait, format and columns")
        wait = _number(request, "wait")
        feed = _OneCall(self, _number(request, "rank"), _WAIT_SECONDS if wait is None else min(wait, _WAIT_SECONDS))
        try:
            return await asyncio.wrap_future(self._threads.submit(work, feed))
        finally:
            feed.deadline = 0  # This ends its thread if the client has hung up.


def _step(feed: Feed, request: web.Request) -> Step:
    number = int(request.match_info["step"])
    if (step := next(feed.steps(number), None)) is None:
        raise web.HTTPGone(text=f"the run ends before step {number}")
    return step


def _number(request: web.Request, name: str) -> int | None:
    if (text := request.query.get(name)) is not None and not (text.isdecimal() and len(text) < 10):
        raise ConfigError(f"{name} is a whole number from 0, not {text!r:.80}")
    return None if text is None else int(text)


def _json_lines(table: pa.Table) -> Iterator[bytes]:
    """A line for each sample. Bytes become base64."""
    for batch in table.to_batches():
        for row in range(batch.num_rows):
            yield msgspec.json.encode(batch.slice(row, 1).to_pylist(maps_as_pydicts="strict")[0]) + b"\n"


def _arrow_stream(table: pa.Table) -> Iterator[bytes]:
    yield table.schema.serialize().to_pybytes()
    yield from (batch.serialize().to_pybytes() for batch in table.to_batches())
    yield _END_OF_STREAM


_FORMATS = {"json": ("application/jsonl", _json_lines), "arrow": ("application/vnd.apache.arrow.stream", _arrow_stream)}


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
