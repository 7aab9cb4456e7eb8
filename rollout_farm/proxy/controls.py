"""Finds out whose doing a refused call is, by a control: a request of the same shape with none of the agent's text.

| The control                                | Comes out as   | Which means                                   |
|--------------------------------------------|----------------|-----------------------------------------------|
| Is refused too                             | Failure        | The engine is at fault                        |
| Passes, while the call is refused thrice   | Provoked       | The agent's text is at fault                  |
| Passes, but the call asks for more than it | other ApiError | A limit, which matters if the agent ends here |

A call is also *suspect* if the agent could have written it so as to make the engine fail: a call that its commands
made by hand, or a judge's call, which quotes it. Then a failure of the engine is checked by a control too.
"""

from collections.abc import Awaitable
from dataclasses import replace
from itertools import takewhile

import msgspec

from rollout_farm.dialects.base import Request
from rollout_farm.dialects.refusals import Forbidden, Provoked
from rollout_farm.engines.retrying import Unavailable
from rollout_farm.engines.routing import Route
from rollout_farm.engines.wire import RequestEncoder
from rollout_farm.errors import ApiError, Failure
from rollout_farm.proxy.turns import Answerer, Question, Turn
from rollout_farm.trace.calls import Call, SamplingParams
from rollout_farm.trace.graph import Position
from rollout_farm.trace.messages import Image, Message, Text, ToolCall, Tools
from rollout_farm.trace.trace import Trace

_REFUSALS = 3
"""This many refusals in a row, with a control passing after each, are unlikely to be an engine's random faults."""
_REPLY_TOKENS = 1024
_MOST_IMAGES = 1000
_FEATURES = ("tools", "tool_choice", "response_format", "stop", "prefill")
"""A refusal that names one of these explains itself."""
_RUNS_SETTINGS = ("model", "temperature", "top_p", "top_k", "max_tokens", "max_completion_tokens", "max_output_tokens")
_HARMLESS = "Reply with the one word OK."
_GREY_SQUARE = Image(
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAAAAACPAi4CAAAAKUlEQVR42u3MQREAAAwCIKMb3RD77SAA6VEEAoFAIBAIBAKBQCAQ"
    "fA8G320AeXC6efoAAAAASUVORK5CYII="
)


def is_agents(refusal: ApiError) -> bool:
    return refusal.kind == "overflow" or isinstance(refusal, Provoked)


async def answer_with_controls(answerer: Answerer, question: Question, *, shares_key: bool, consults: bool) -> Turn:
    """Sends controls only after an error. `consults` says that a judge or the like calls, and not the agent."""
    refusals, began = 0, False

    def send(events: bytes) -> Awaitable[None] | None:
        nonlocal began
        began = True
        assert question.send
        return question.send(events)

    while True:
        try:
            return await answerer.answer(replace(question, send=send) if question.send else question)
        except Failure as failure:
            by_hand = (
                shares_key
                and question.trace.num_turns
                and (not failure.retry or _is_outside_main_conversation(question))
            )
            if not (by_hand or (consults and not isinstance(failure, Unavailable))):
                raise
            await _require_passes(answerer, _control(question, consults), failure)
            if began or (refusals := refusals + 1) >= 2:
                raise ApiError("invalid", f"the engine failed on this request alone: {failure.message}") from None
        except ApiError as refusal:
            if is_agents(refusal) or refusal.param in _FEATURES:
                raise
            await _require_passes(answerer, _control(question, consults), refusal)
            if began or _asks_for_more(question, refusal) or await _images_are_refused(answerer, question, consults):
                raise
            if (refusals := refusals + 1) >= _REFUSALS:
                raise Provoked(refusal.kind, refusal.message, refusal.param) from None


async def refusal_of_images(answerer: Answerer) -> ApiError | None:
    """The error that the model gives for a request with an image, if it answers the same request without one."""
    plain, sampling = Message.of("user", _HARMLESS), SamplingParams(max_tokens=16)
    refusal = await _error_for(answerer, _question([_images(1)], Tools(), sampling))
    if isinstance(refusal, ApiError) and not await _error_for(answerer, _question([plain], Tools(), sampling)):
        return refusal
    return None


async def _require_passes(answerer: Answerer, control: Question, original: ApiError | Failure) -> None:
    """Raises Failure unless the control passes."""
    if (error := await _error_for(answerer, control)) is None:
        return
    if isinstance(error, Failure):
        raise error
    if isinstance(error, Forbidden):
        raise Failure("account", f"{answerer.name} is forbidden to this key: {error}", retry=False)
    problem = f"{answerer.name} refused a call, and a harmless one too: {original.message}"
    raise Failure("engine", problem, retry=error.param not in _RUNS_SETTINGS)


async def _error_for(answerer: Answerer, control: Question) -> ApiError | Failure | None:
    try:
        await answerer.answer(control)
    except ApiError as refusal:
        return None if refusal.kind == "overflow" else refusal
    except Failure as failure:
        return failure
    return None


def _asks_for_more(question: Question, refusal: ApiError) -> bool:
    """Whether something other than its text sets the call apart from the control."""
    request = question.request
    options = request.stop or request.hosted_tools or request.response_format is not None
    names_an_option = refusal.param is not None and not refusal.param.startswith(("messages", "input", "prompt"))
    return bool(options) or request.tool_choice == "required" or names_an_option or refusal.kind == "too_large"


async def _images_are_refused(answerer: Answerer, question: Question, consults: bool) -> bool:
    """Whether as many harmless images are refused too. If so, the cause is a limit, and not a broken image."""
    control = _control(question, consults)
    messages = control.position.new
    count = _count_images([*question.position.history, *question.position.new]) - _count_images(messages)
    if count <= 0:
        return False
    pictured = _question([*messages, _images(count)], control.position.tools, control.sampling, question.route)
    return await _error_for(answerer, pictured) is not None


def _is_outside_main_conversation(question: Question) -> bool:
    """Whether the call is outside the conversation that the harness began, as a subagent's or a command's call is."""
    first, path = _first_call(question.trace), question.position.path
    return not (first and path and path[0] == question.trace.path(first.node)[0])


def _first_call(trace: Trace) -> Call | None:
    return next((call for call in trace.calls if call.node is not None and call.kind != "side"), None)


def _control(question: Question, consults: bool) -> Question:
    """The first prompt that was answered, from before the model could act, and a harmless turn for each later one.

    A judge's first prompt already quotes the agent, so its control is a harmless line alone.
    """
    trace, position = question.trace, question.position
    first = None if consults else _first_call(trace)
    sampling = first.sampling if first else question.sampling
    # A hosted model may refuse a limit that leaves it no room to think.
    sampling = msgspec.structs.replace(sampling, max_tokens=min(sampling.max_tokens or _REPLY_TOKENS, _REPLY_TOKENS))
    if first is None:
        return _question([Message.of("user", _HARMLESS)], Tools(), sampling, question.route)

    nodes = [trace.nodes[index] for index in trace.path(first.node)]
    messages = [trace.messages[node.message] for node in takewhile(lambda node: node.call is None, nodes)]
    tools = trace.tool_lists[nodes[0].tools or 0]
    replies = [message for message in (*position.history, *position.new) if message.role == "assistant"]
    given = sum(message.role == "assistant" for message in messages)
    for number, reply in enumerate(replies[given:][: trace.num_turns]):
        if reply.tool_calls and tools:
            call = ToolCall(f"call{number:05}", tools.items[0].name, "{}")
            # Some APIs refuse a call that comes without its reasoning.
            asking = Message("assistant", reasoning="OK" if reply.reasoning else "", tool_calls=(call,))
            messages += [asking, Message.of("tool", _HARMLESS, tool_call_id=call.id)]
        else:
            messages += [Message.of("assistant", "OK"), Message.of("user", _HARMLESS)]
    return _question(messages, tools, sampling, question.route)


def _question(messages: list[Message], tools: Tools, sampling: SamplingParams, route: Route | None = None) -> Question:
    request = Request(dialect="", body=b"", model="", messages=messages, tools=tools)
    position = Position(tools, [], [], messages)
    return Question(request, {}, Trace(id=""), position, sampling, route or Route(""), RequestEncoder())


def _images(count: int) -> Message:
    return Message("user", (Text(_HARMLESS), *[_GREY_SQUARE] * min(count, _MOST_IMAGES)))


def _count_images(messages: list[Message]) -> int:
    return sum(len(message.images) for message in messages)
