"""Serves the page's files, and the JSON that it asks for. A label is all that it ever writes."""

import asyncio
import errno
import json
import math
import os
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import web

from rollout_farm.errors import ConfigError, FarmError, describe
from rollout_farm.store.reader import Run, open_run
from rollout_farm.store.run_names import distinct_names
from rollout_farm.view import guard
from rollout_farm.view.compare.page import compare_page
from rollout_farm.view.detail import artifact, detail, under_way
from rollout_farm.view.index import Index
from rollout_farm.view.labelling import store_label
from rollout_farm.view.listing import listing
from rollout_farm.view.overview import overview
from rollout_farm.view.query import Query, choice
from rollout_farm.view.search import Search
from rollout_farm.view.standing import standing
from rollout_farm.view.training import task_history, training

if TYPE_CHECKING:
    from rollout_farm.view.queue import Queue

_USUAL_PORT = 7878
_POLL_SECONDS = 1.0
_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}


@asynccontextmanager
async def viewing(runs: Sequence[Run], port: int | None = None) -> AsyncIterator[str]:
    """Yields the page's URL, which holds its token."""
    with _bound(port) as listener:
        api = _Api([Index(run) for run in runs])
        app = web.Application(middlewares=[guard.only_our_page])
        app.on_response_prepare.append(guard.add_headers)
        app[guard.PAGE] = page = guard.secret_path()
        app.add_routes(
            [
                web.get(page, _file),
                web.get(page + "static/{name}", _file),
                web.get(page + "api/{name}", api.get),
                web.post(page + "api/label", api.post),
            ]
        )
        await asyncio.gather(*(asyncio.to_thread(index.advance) for index in api.indexes))
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        followers = [
            asyncio.create_task(api.follow(id, poll)) for id in api.ids for poll in (api.advance, api.watch_driver)
        ]
        try:
            await web.SockSite(runner, listener).start()
            yield f"http://127.0.0.1:{listener.getsockname()[1]}{page}"
        finally:
            for follower in followers:
                follower.cancel()
            await runner.cleanup()


def _bound(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _bound(0)
        reason = os.strerror(error.errno or errno.EINVAL)
        raise ConfigError(f"cannot listen on port {port} ({reason}): give another --port") from None


async def _file(request: web.Request) -> web.Response:
    name = request.match_info.get("name", "index.html")
    path = next((path for path in _STATIC.iterdir() if path.name == name and path.suffix in _TYPES), None)
    if path is None:
        raise web.HTTPNotFound
    return web.Response(body=path.read_bytes(), content_type=_TYPES[path.suffix], charset="utf-8")


class _Api:
    def __init__(self, indexes: Sequence[Index]) -> None:
        self._sides = {_letters(at): (index, Search(index.run.folder)) for at, index in enumerate(indexes)}
        self._queues: dict[Index, Queue] = {}

    @property
    def ids(self) -> list[str]:
        return list(self._sides)

    @property
    def indexes(self) -> list[Index]:
        return [index for index, _ in self._sides.values()]

    async def follow(self, id: str, poll: Callable[[str], bool | None]) -> None:
        """`poll` says whether there is more at once."""
        try:
            while True:
                if not await asyncio.to_thread(poll, id):
                    await asyncio.sleep(_POLL_SECONDS)
        except Exception as error:  # Or the page would wait for ever.
            self._sides[id][0].fault = describe(error)

    def advance(self, id: str) -> bool:
        """If the folder has been deleted and filled again, nothing of the earlier run is kept."""
        with suppress(FarmError):  # It may be gone again. The index then says what is wrong.
            if (old := self._sides[id][0]).is_replaced():
                (new := Index(open_run(old.run.folder.uri))).advance()
                self._sides[id] = new, Search(new.run.folder)
                self._queues.pop(old, None)
        return self._sides[id][0].advance()

    def watch_driver(self, id: str) -> None:
        self._sides[id][0].driver.watch()

    async def get(self, request: web.Request) -> web.Response:
        return await _reply(lambda: self._answer(request.match_info["name"], request.query))

    async def post(self, request: web.Request) -> web.Response:
        body = await request.read()
        return await _reply(lambda: store_label(self._sides[choice(request.query, "run", self._sides)][0], body))

    def _answer(self, name: str, query: Query) -> object:
        index, search = self._sides[choice(query, "run", self._sides)]
        match name:
            case "runs":
                names = distinct_names([each.run.folder.uri for each in self.indexes])
                return [
                    {"id": id, "name": name} | _state(each)
                    for id, name, each in zip(self._sides, names, self.indexes, strict=True)
                ]
            case "overview":
                return overview(index)
            case "rollouts":
                return listing(index, search, query)
            case "running":
                from rollout_farm.view.running import running  # Its imports would delay the first page.

                return running(index, query)
            case "training":
                return training(index)
            case "task":
                return task_history(index, query)
            case "compare":
                return compare_page(dict(zip(self._sides, self.indexes, strict=True)), query)
            case "trace":
                return detail(index, query.get("id", ""))
            case "standing":
                return standing(index, query.get("id", ""), dict(zip(self._sides, self.indexes, strict=True)))
            case "under_way":
                return under_way(index, query)
            case "artifact":
                return artifact(index, query)
            case "tokens":
                from rollout_farm.view.tokens import tokens  # Its imports would delay the first page.

                return tokens(index, query)
            case "review":
                return self._queue(index).page(query)
            case "labelled":
                return self._queue(index).labelled(query)
            case "doubt":
                return self._queue(index).around(query)
        raise web.HTTPNotFound

    def _queue(self, index: Index) -> "Queue":
        from rollout_farm.view.queue import Queue  # It loads the judges, which no other page needs.

        return self._queues.setdefault(index, Queue(index))


def _letters(number: int) -> str:
    """A run's id in an address: a to z, and then aa."""
    return (_letters(number // 26 - 1) if number >= 26 else "") + chr(ord("a") + number % 26)


def _state(index: Index) -> dict[str, Any]:
    return {
        "uri": index.run.folder.uri,
        "command": index.manifest.get("command"),
        "model": (index.config.get("model") or {}).get("name"),
        "run_id": index.manifest.get("run_id"),
        **index.driver.shown,
        "steps": len(index.snapshot.steps),
        "traces": len(index.snapshot),
        "commits": index.commits,
        "labels": len(index.all_labels.files),
        "caught_up": index.caught_up,
        "fault": index.fault,
    }


async def _reply(answer: Callable[[], object]) -> web.Response:
    try:
        text = await asyncio.to_thread(lambda: json.dumps(_plain(answer()), separators=(",", ":")))
    except FarmError as error:
        return web.json_response({"error": str(error)}, status=400 if isinstance(error, ConfigError) else 500)
    return web.json_response(text=text)


def _plain(value: object) -> object:
    """JSON has no NaN, and JavaScript would round a 63-bit seed. msgspec's own encoder refuses lone surrogates."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int):
        return value if abs(value) < 2**53 else str(value)
    if isinstance(value, msgspec.Struct):
        tag = value.__struct_config__.tag
        return _plain(msgspec.structs.asdict(value) | ({"type": tag} if tag else {}))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
