"""A trace in Harbor's Agent Trajectory Interchange Format."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

from rollout_farm.documents import flaw_in
from rollout_farm.trace.calls import Call
from rollout_farm.trace.messages import Hosted, Image, Message, Part, Text
from rollout_farm.trace.outcome import Outcome
from rollout_farm.trace.trace import Node, Trace

Json = dict[str, Any]

_IMAGE_TYPE = re.compile(r"^data:image/(png|jpeg|gif|webp)\b|\.(png|jpe?g|gif|webp)(?:\?|$)", re.IGNORECASE)


def to_atif(trace: Trace, outcome: Outcome, model_name: str) -> Json:
    """The main agent's branches in the order in which they happened, with each subagent embedded.

    Side calls are left out. So are the prompts' token ids, which would make the size quadratic in turns.
    """
    main: set[int] = set()
    subagents: dict[int, set[int]] = {}
    for leaf in trace.leaves:
        path = trace.path(leaf)
        kinds = [trace.calls[call].kind for at in path if (call := trace.nodes[at].call) is not None]
        if kinds[-1:] == ["subagent"]:
            # Subagents may share a prompt, or start from the main agent's history. Each has a first reply of its own.
            replies = (
                at for at in path if (call := trace.nodes[at].call) is not None and trace.calls[call].kind == "subagent"
            )
            subagents.setdefault(next(replies), set()).update(path)
        else:
            while kinds[-1:] == ["side"]:
                kinds.pop()
                path = _up_to_previous_reply(trace, path)
            main.update(path)
    main.update(trace.path(trace.final_node))

    identity = outcome.identity
    root = _trajectory(trace, main, False, identity.trace_id, identity.harness, model_name)
    root["session_id"] = identity.rollout_id
    if subagents:
        root["subagent_trajectories"] = [
            _trajectory(trace, nodes, True, f"{identity.trace_id}-{number}", identity.harness, model_name)
            for number, nodes in enumerate(subagents.values(), 1)
        ]
    root["extra"] = {
        "task_id": identity.task_id,
        "taskset": identity.taskset,
        "status": outcome.status,
        "reward": outcome.reward,
        "rewards": outcome.rewards,
        "metrics": outcome.metrics,
        "stop": outcome.stop,
        "error": outcome.error,
        "side_calls": sum(call.kind == "side" for call in trace.calls),
    }
    return root


def _up_to_previous_reply(trace: Trace, path: list[int]) -> list[int]:
    replies = [position for position, at in enumerate(path) if trace.nodes[at].call is not None]
    return path[: replies[-2] + 1] if len(replies) > 1 else []


def _trajectory(trace: Trace, nodes: set[int], subagent: bool, id: str, harness: str, model: str) -> Json:
    steps: list[Json] = []
    callers: dict[str, Json] = {}
    calls: list[Call] = []
    tools: dict[str, Json] = {}
    unanswered = [] if subagent else trace.unanswered
    for node in (*(trace.nodes[at] for at in sorted(nodes)), *(Node(None, message) for message in unanswered)):
        message = trace.messages[node.message]
        for tool in trace.tool_lists[node.tools].items if node.tools is not None else ():
            function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            tools[tool.name] = {"type": "function", "function": function}
        if message.role == "tool" and (caller := callers.get(message.tool_call_id)):
            result = {"source_call_id": message.tool_call_id, "content": _content(message.content)}
            caller.setdefault("observation", {"results": []})["results"].append(result)
            continue
        step = _step(message, len(steps) + 1)
        if node.call is not None and (trace.calls[node.call].kind == "subagent") == subagent:
            calls.append(trace.calls[node.call])
            step |= _sampled(calls[-1], node, model)
        elif message.role == "assistant":
            step["is_copied_context"] = True
        if extra := {key: value for key in ("cause", "excluded") if (value := getattr(node, key))}:
            step["extra"] = step.get("extra", {}) | extra
        callers |= {call.id: step for call in message.tool_calls}
        steps.append(step)
    steps = steps or [{"step_id": 1, "source": "system", "message": "No model was called."}]
    return {
        "schema_version": "ATIF-v1.8",
        "trajectory_id": id,
        "agent": {"name": harness, "version": "unknown", "model_name": model, "tool_definitions": [*tools.values()]},
        "steps": steps,
        "final_metrics": {
            "total_prompt_tokens": sum(call.usage.input_tokens for call in calls),
            "total_completion_tokens": sum(call.usage.output_tokens for call in calls),
            "total_cached_tokens": sum(call.usage.cached_tokens for call in calls),
            "total_steps": len(steps),
        },
    }


def _step(message: Message, number: int) -> Json:
    source = {"assistant": "agent", "user": "user"}.get(message.role, "system")
    step: Json = {"step_id": number, "source": source, "message": _content(message.content)}
    if message.reasoning:
        step["reasoning_content"] = message.reasoning
    for call in message.tool_calls:
        try:
            arguments = msgspec.json.decode(call.arguments)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict) or flaw_in(arguments):
            step.setdefault("extra", {}).setdefault("raw_arguments", {})[call.id] = call.arguments
            arguments = {}
        entry = {"tool_call_id": call.id, "function_name": call.name, "arguments": arguments}
        step.setdefault("tool_calls", []).append(entry)
    return step


def _sampled(call: Call, node: Node, model: str) -> Json:
    usage = call.usage
    metrics: Json = {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "cached_tokens": usage.cached_tokens,
    }
    if (tokens := node.tokens) and tokens.logprobs and not tokens.forced:
        metrics["completion_token_ids"] = list(tokens.ids[tokens.body_start : tokens.body_end])
        metrics["logprobs"] = list(tokens.logprobs)
    return {"timestamp": datetime.fromtimestamp(call.started, UTC).isoformat(), "model_name": model, "metrics": metrics}


def _content(content: Iterable[Part]) -> str | list[Json]:
    parts = [_part(part) for part in content]
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _part(part: Part) -> Json:
    if isinstance(part, Image) and (found := _IMAGE_TYPE.search(part.url)):
        kind = (found[1] or found[2]).lower().replace("jpg", "jpeg")
        return {"type": "image", "source": {"media_type": f"image/{kind}", "path": part.url}}
    text = part.text if isinstance(part, Text) else part.json if isinstance(part, Hosted) else f"[{part.url:.200}]"
    return {"type": "text", "text": text}
