"""How our own loops call the model: over HTTP to the proxy, like any other agent."""

from collections.abc import Sequence

import aiohttp

from rollout_farm.dialects.base import Reply, Request
from rollout_farm.dialects.chat import Chat
from rollout_farm.errors import Failure, describe
from rollout_farm.harnesses.base import Assignment
from rollout_farm.trace.calls import CallKind, SamplingParams
from rollout_farm.trace.messages import Message, Tools


async def ask(assignment: Assignment, messages: Sequence[Message], tools: Tools, kind: CallKind = "main") -> Reply:
    """Raises ApiError if the proxy refuses the call, as it does at a limit or with a full context."""
    model, wire = assignment.model, Chat.upstream()
    request = Request(dialect="", body=b"", model=model.name, messages=[], tools=tools)
    try:
        async with assignment.http.post(
            model.url + Chat.route,
            data=wire.translate(request, messages, model.name, SamplingParams()),
            headers={"authorization": f"Bearer {model.key}", "x-rollout-farm-call": kind},
        ) as response:
            body = await response.read()
    except aiohttp.ClientError as error:
        raise Failure("proxy", f"a model call got no answer: {describe(error)}") from error
    if response.status != 200:
        raise wire.parse_error(response.status, body)
    return wire.parse_reply(request, body)[1]
