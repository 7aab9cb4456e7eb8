"""Request options that more than one dialect spells alike."""

import json
import re
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any, Literal

import msgspec

from rollout_farm.dialects.history import Abridged
from rollout_farm.dialects.reading import Json, decode, shallow, take
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import Thinking
from rollout_farm.trace.messages import Message, Role, Text, Tools

ToolChoice = tuple[Literal["auto", "none", "required"], str | None]

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_BOOKKEEPING = frozenset(
    {"user", "metadata", "client_metadata", "labels", "safety_identifier", "service_tier", "store", "stream_options"}
    | {"cache_control", "prompt_cache_key", "prompt_cache_retention"}
)
"""Fields that have no bearing on the reply."""
_NEUTRAL: Json = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p"), 0),
    "repetition_penalty": 1,
    "parallel_tool_calls": True,
    "disable_parallel_tool_use": False,
    "add_generation_prompt": True,
    "truncation": "disabled",
    "include": ["reasoning.encrypted_content"],
}
"""Values that ask for what happens anyway."""
_MOST_OPTIONS, _LONGEST_OPTION, _LONGEST_TEMPLATE_ARGS = 32, 200, 1 << 16
_STRICT = re.compile(rb'"strict"\s*:\s*true')


def role(name: str) -> Role:
    if name not in _ROLES:
        raise ApiError("invalid", f"the role {name!r:.60} is not supported")
    return _ROLES[name]


def tool_choice(mode: str, forced: str | None, tools: Tools, hosted: tuple[str, ...]) -> ToolChoice:
    if mode == "auto":
        return "auto", None
    if mode == "none":
        return "none", None
    if mode != "required":
        raise ApiError("invalid", f"{mode!r:.60} is not supported")
    # Claude Code forces its hosted web search by name.
    if not hosted and not any(forced in (None, tool.name) for tool in tools.items):
        raise ApiError("invalid", f"`tools` has no tool {forced!r:.60}" if forced else "there are no `tools` to call")
    return "required", forced


def response_format(spec: Any, holder: Any) -> Json | None:
    """`holder` is the object in which this dialect keeps the schema."""
    match "text" if spec is None else take(spec, "type", str):
        case "text":
            return None
        case "json_object":
            return {}
        case "json_schema":
            return shallow(take(holder, "schema", dict, {}))
        case kind:
            raise ApiError("invalid", f"the format {kind!r:.60} is not supported")


def top_k(value: int | None) -> int | None:
    """vLLM's clients write "no limit" as 0 or -1."""
    return value if value and value > 0 else None


def thinking(
    enabled: Any = None, effort: Any = None, budget: Any = None, template_args: Json | None = None
) -> Thinking:
    """Clients differ in how they write "no budget": as 0, as -1, or not at all."""
    given = {"enabled": enabled, "effort": effort, "budget": budget}
    written = json.dumps(shallow(template_args)) if template_args else ""
    if len(written) > _LONGEST_TEMPLATE_ARGS or len(template_args or ()) > _MOST_OPTIONS:
        raise ApiError("invalid", f"give at most {_MOST_OPTIONS} template variables, of 64 kB in all")
    return Thinking(
        None if enabled is None else take(given, "enabled", bool),
        take(given, "effort", str, "")[:_LONGEST_OPTION].lower() or None,
        max(take(given, "budget", int, 0), 0) or None,
        written,
    )


def is_switched_on(thinking: Json | None) -> bool | None:
    """Anthropic's `thinking`, which DeepSeek, Moonshot and Z.ai take in Chat too."""
    kind = take(thinking or {}, "type", str, "")
    return kind != "disabled" if kind else None


def can_be_continued(message: Message) -> bool:
    return message.role == "assistant" and not message.tool_calls and all(type(p) is Text for p in message.content)


def unread(fields: Mapping[str, Any] | None, read: Collection[str], prefix: str = "") -> dict[str, str]:
    """For `Request.other_options`: those of `fields` that are not `read`, and that may bear on the reply."""
    found = {}
    names = (name for name in fields or () if name not in read and name not in _BOOKKEEPING)
    for name in islice(names, _MOST_OPTIONS):
        text = msgspec.json.encode((fields or {})[name])
        value = decode(text, object) if len(text) <= _LONGEST_OPTION else text
        if value not in (None, [], {}, _NEUTRAL.get(name)):
            found[prefix + name[:_LONGEST_OPTION]] = text[:_LONGEST_OPTION].decode(errors="replace")
    return found


def unread_in_body(raw: bytes, abridged: Abridged | None, body: msgspec.Struct) -> dict[str, str]:
    """The top-level fields that `body` has no place for, and `strict` on a tool: no grammar holds arguments."""
    fields = decode(abridged.text if abridged else raw, dict[str, msgspec.Raw])
    strict = {"tools.strict": "true"} if _STRICT.search(fields.get("tools", b"")) else {}
    return unread(fields, body.__struct_fields__) | strict
