"""Traces of the calls that an environment made with clients of its own, as for a judge."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rollout_farm.dialects.base import Dialect, Reply, Request
from rollout_farm.dialects.sse import EventSplitter
from rollout_farm.errors import ApiError
from rollout_farm.plugins import load_plugin
from rollout_farm.tasksets.verifiers.bridge.messages import Json
from rollout_farm.trace.calls import Call, SamplingParams
from rollout_farm.trace.graph import Graph
from rollout_farm.trace.trace import Trace

_SAID = ("model", "messages", "input", "instructions", "system", "max_tokens", "stream")


def traces_of(calls: Sequence[Json]) -> dict[str, Trace]:
    """By model."""
    graphs: dict[str, Graph] = {}
    for made in calls:
        graph = graphs.setdefault(
            made["model"].replace("#", " "), Graph(Trace(id="", stop="done", model=made["model"]))
        )
        call = Call(made["dialect"], "main", SamplingParams(), made["started"], made["seconds"])
        try:
            request, reply = _read(made)
        except ApiError as error:
            call.error = str(error)
        else:
            position = graph.locate(request.messages, request.tools)
            parent = graph.add_prompt(position, None, None)
            call.node = graph.add_reply(position, parent, len(graph.trace.calls), reply.message, None, None)
            call.sampling, call.finish, call.usage = request.sampling, reply.finish, reply.usage
        graph.trace.calls.append(call)
    return {model: graph.trace for model, graph in graphs.items()}


def _read(made: Json) -> tuple[Request, Reply]:
    if made["status"] != 200:  # The body is left out, as a refusal may quote the key.
        raise ApiError("unavailable", f"status {made['status']}")
    dialect: Dialect = load_plugin("dialects", made["dialect"], Path())()
    request = None
    with suppress(ApiError):  # It may have options that our proxy would refuse.
        request = dialect.parse(json.dumps(made["request"]).encode())
    request = request or dialect.parse(json.dumps({k: v for k, v in made["request"].items() if k in _SAID}).encode())
    upstream, body = dialect.upstream(), made["reply"].encode()
    if not made["request"].get("stream"):
        return request, upstream.parse_reply(request, body)[1]
    reader = upstream.read_stream(request)
    for event in EventSplitter().feed(body + b"\n\n"):
        if event.data:
            reader.feed(event.name, event.data)
    return request, reader.result()[1]
