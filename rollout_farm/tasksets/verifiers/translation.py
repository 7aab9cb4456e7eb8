"""Tasks and messages from verifiers' shapes, and traces to them."""

from itertools import takewhile
from math import ceil

import msgspec

from rollout_farm.dialects.chat.request import read_message
from rollout_farm.errors import ApiError, ConfigError
from rollout_farm.runtimes.spec import Network, SandboxSpec
from rollout_farm.tasksets.task import Task
from rollout_farm.tasksets.verifiers.bridge.messages import Json
from rollout_farm.trace.messages import Image, Message, Text
from rollout_farm.trace.trace import Trace


class Row(Task):
    row: str
    """All of the task, as the bridge wrote it and will read it."""


def task_from(listed: Json) -> Row:
    try:
        if "refused" in listed:
            raise ValueError(listed["refused"])
        if listed.get("skills"):
            raise ValueError("it has `skills`, which are not supported")
        messages = [message_from(message) for message in listed["prompt"]]
        system = list(takewhile(lambda message: message.role == "system", messages))
        texts = [listed.get("system_prompt"), *(message.text for message in system)]
        return Row(
            id=listed["id"],
            prompt=tuple(messages[len(system) :]),
            system_prompt="\n\n".join(filter(None, texts)) or None,
            answer=listed["answer"],
            sandbox=sandbox_from(listed["sandbox"]) if "sandbox" in listed else None,
            row=listed["row"],
        )
    except (ValueError, ApiError) as error:
        raise ConfigError(f"task {listed['id']!r}: {error}") from None


def message_from(message: Json) -> Message:
    """verifiers' messages are Chat's, but a tool call may be flat, and a dataset fills absent fields with nulls."""
    calls = [call if call.get("function") else {**call, "function": call} for call in message.get("tool_calls") or ()]
    return read_message({key: value for key, value in message.items() if value is not None} | {"tool_calls": calls})


def sandbox_from(asked: Json) -> SandboxSpec | None:
    allowed, blocked, resources = asked["network_allow"], asked["network_block"], asked["resources"]
    if resources["gpu"]:
        raise ValueError("it asks for a GPU, and sandboxes have none")
    if blocked and "*" not in blocked:
        raise ValueError("it has a `network_block` list, and a sandbox takes only a list of what is allowed")
    if blocked or not allowed:
        network = Network(mode="none")
    else:
        network = Network(mode="open") if "*" in allowed else Network(mode="allowlist", hosts=tuple(allowed))
    isolated = asked["container"] or asked["image"] or network.mode != "open"
    if not (isolated or asked["needed"]):
        return None
    return SandboxSpec(
        image=asked["image"],
        workdir=asked["workdir"] if isolated else None,
        cpus=resources["cpu"],
        memory_mb=ceil(resources["memory"] * 1024) if resources["memory"] else None,
        network={"agent": network, "grading": network} if isolated else {},
    )


def trace_for_verifiers(trace: Trace) -> Json:
    """Without side calls, and without replies that the agent never got."""
    replies = {
        call.node + (trace.nodes[call.node].excluded == "rewritten"): call
        for call in trace.calls
        if call.node is not None and call.kind != "side" and trace.nodes[call.node].excluded != "undelivered"
    }
    ends = {*replies} | ({trace.final_node} if trace.final_node is not None else set())
    places: dict[int | None, int] = {node: at for at, node in enumerate(_ancestry(trace, ends))}
    nodes = [
        {
            "parent": places.get(trace.nodes[node].parent),
            "message": _message(message := trace.messages[trace.nodes[node].message]),
            "sampled": node in ends and message.role == "assistant",
        }
        for node in places
        if node is not None
    ]
    parent = places.get(trace.final_node)
    for index in trace.unanswered:
        nodes.append({"parent": parent, "message": _message(trace.messages[index])})
        parent = len(nodes) - 1
    calls = [
        {
            "node": places[node],
            "finish_reason": "stop" if call.finish == "refusal" else call.finish,
            "usage": {"prompt_tokens": call.usage.input_tokens, "completion_tokens": call.usage.output_tokens},
            "time": {"start": call.started, "end": call.started + call.seconds},
        }
        for node, call in replies.items()
    ]
    tools = {tool.name: msgspec.structs.asdict(tool) for tools in trace.tool_lists for tool in tools.items}
    return {"nodes": nodes, "calls": calls, "tools": list(tools.values()), "last_reply": trace.last_reply}


def _ancestry(trace: Trace, ends: set[int]) -> list[int]:
    kept = set(ends)
    for node in reversed(range(len(trace.nodes))):
        if node in kept and (parent := trace.nodes[node].parent) is not None:
            kept.add(parent)
    return sorted(kept)


def _message(message: Message) -> Json:
    if message.role == "assistant":
        return {
            "role": "assistant",
            "content": message.text or None,
            "reasoning_content": message.reasoning or None,
            "tool_calls": [msgspec.structs.asdict(call) for call in message.tool_calls] or None,
        }
    parts = [
        {"type": "text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "image_url", "image_url": {"url": part.url}}
        for part in message.content
        if isinstance(part, Text | Image)
    ]
    answers = {"tool_call_id": message.tool_call_id} if message.role == "tool" else {}
    return {"role": message.role, "content": parts if message.images else message.text, **answers}
