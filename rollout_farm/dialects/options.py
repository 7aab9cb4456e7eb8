"""Request options that more than one dialect spells alike."""

from typing import Any, Literal

from rollout_farm.dialects.reading import Json, shallow, take
from rollout_farm.errors import ApiError
from rollout_farm.trace.messages import Role, Tools

ToolChoice = tuple[Literal["auto", "none", "required"], str | None]

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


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
