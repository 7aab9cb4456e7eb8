"""Traces as chat conversations, in the shape that Hugging Face chat templates take."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec

from rollout_farm.trace.messages import Hosted, Image, Message, Part, Text
from rollout_farm.trace.trace import Trace

Json = dict[str, Any]


def conversations(trace: Trace, final_only: bool) -> Iterator[Json]:
    """One for each branch that has a reply of its own. Each of the model's replies has weight 1 exactly once."""
    left = set(_replies(trace))
    # The final branch goes first, so that the main conversation has the weight of the turns that it shares.
    ends = [trace.final_node, *([] if final_only else trace.leaves)]
    number = 0
    for path in map(trace.path, ends):
        if own := left.intersection(path):
            left -= own
            path = path[: path.index(max(own)) + 1]
            yield {
                "messages": _messages(trace, path, own),
                "tools": _tools(trace, path),
                "branch": number,
                "truncated": _truncated(trace, own),
            }
            number += 1


def pair(chosen: Trace, rejected: Trace) -> Json | None:
    """Of their final branches. None unless both answer the same prompt, with the same tools, and differently."""
    sides = []
    for trace in (chosen, rejected):
        path = trace.path(trace.final_node)
        if not (own := set(_replies(trace)).intersection(path)):
            return None
        prompt, rest = path[: path.index(min(own))], path[path.index(min(own)) : path.index(max(own)) + 1]
        sides.append((_messages(trace, prompt, ()), _tools(trace, path), _messages(trace, rest, own)))
    (asked, tools, better), (*other, worse) = sides
    if [asked, tools] != other or _without_ids(better) == _without_ids(worse):
        return None
    return {"prompt": asked, "chosen": better, "rejected": worse, "tools": tools}


def _replies(trace: Trace) -> Iterator[int]:
    return (
        call.node
        for call in trace.calls
        if call.node is not None and call.kind != "side" and not trace.nodes[call.node].excluded
    )


def _truncated(trace: Trace, replies: Collection[int]) -> bool:
    return any(call.finish == "length" for call in trace.calls if call.node in replies)


def _tools(trace: Trace, path: Sequence[int]) -> list[Json]:
    index = trace.nodes[path[0]].tools
    tools = () if index is None else trace.tool_lists[index].items
    return [{"type": "function", "function": msgspec.structs.asdict(tool)} for tool in tools]


def _messages(trace: Trace, path: Sequence[int], weighted: Collection[int]) -> list[Json]:
    return [_message(trace.messages[trace.nodes[index].message], index in weighted) for index in path]


def _message(message: Message, weighted: bool) -> Json:
    parts = [_part(part) for part in message.content if not isinstance(part, Hosted)]
    written: Json = {"role": message.role, "content": parts if message.images else message.text}
    if message.reasoning:
        written["reasoning_content"] = message.reasoning
    if message.tool_calls:
        written["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _object(call.arguments)}}
            for call in message.tool_calls
        ]
    if message.tool_call_id:
        written["tool_call_id"] = message.tool_call_id
    if message.role == "assistant":
        written["weight"] = int(weighted)
    return written


def _part(part: Part) -> Json:
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    assert isinstance(part, Text)
    return {"type": "text", "text": part.text}


def _object(arguments: str) -> Json | str:
    """Templates print an object. Arguments that are not one stay as the model wrote them."""
    try:
        return msgspec.json.decode(arguments, type=Json)
    except (ValueError, RecursionError):
        return arguments


def _without_ids(messages: list[Json]) -> list[Any]:
    """Every rollout has call ids of its own."""
    return [
        (each["content"], each.get("reasoning_content"), [call["function"] for call in each.get("tool_calls", ())])
        for each in messages
    ]
