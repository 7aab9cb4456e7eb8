"""Every kind of Responses tool that the harness runs itself, as a plain function, and its calls in both directions."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from rollout_farm.dialects import arguments, reading
from rollout_farm.dialects.reading import Json, take
from rollout_farm.errors import ApiError
from rollout_farm.trace.messages import Tool, ToolCall, Tools

_SEARCH = "tool_search"
_INPUT_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's input, as plain text."}},
    "required": ["input"],
}


class Origin(msgspec.Struct, frozen=True):
    """How the harness declared a tool."""

    kind: Literal["function_call", "custom_tool_call", "tool_search_call"]
    name: str
    namespace: str = ""


class Toolset(msgspec.Struct, frozen=True):
    tools: Tools = Tools()
    origins: dict[str, Origin] = {}
    """By the name that the model sees."""
    hosted: tuple[str, ...] = ()


def flat_name(namespace: str, name: str) -> str:
    """Providers allow no dot in a function's name. "functions" is the namespace of tools that have none."""
    return name if namespace in ("", "functions") else f"{namespace.rstrip('_')}__{name}"


def read_tools(declared: Any) -> Toolset:
    return join(one for spec in take({"tools": declared}, "tools", list, []) for one in _declared(spec))


def join(toolsets: Iterable[Toolset]) -> Toolset:
    """A tool that is declared again keeps its place, and takes the later definition."""
    tools: dict[str, Tool] = {}
    origins: dict[str, Origin] = {}
    hosted: list[str] = []
    for toolset in toolsets:
        hosted += toolset.hosted
        for tool in toolset.tools.items:
            origin = toolset.origins[tool.name]
            if origins.setdefault(tool.name, origin) != origin:
                raise ApiError("invalid", f"two tools would both be called {tool.name!r:.80}; rename one", "tools")
            tools[tool.name] = tool
    return Toolset(Tools(tuple(tools.values())), origins, tuple(dict.fromkeys(hosted)))


def read_call(item: Json) -> ToolCall:
    call_id = take(item, "call_id", str)
    if item["type"] == "tool_search_call":
        return ToolCall(call_id, _SEARCH, arguments.from_object(take(item, "arguments", dict, {})))
    name = flat_name(take(item, "namespace", str, ""), take(item, "name", str))
    if item["type"] == "function_call":
        return ToolCall(call_id, name, take(item, "arguments", str, ""))
    text = take(item, "input", str, "")
    if (wrapper := arguments.parsed(text)) and arguments.is_wrapper(wrapper):
        return ToolCall(call_id, name, arguments.from_object(wrapper))
    return ToolCall(call_id, name, arguments.from_object({"input": text}))


def write_call(call: ToolCall, origins: Mapping[str, Origin]) -> Json:
    """A call to an unknown tool goes out as a function call, for the harness to answer with an error."""
    origin = origins.get(call.name) or Origin("function_call", call.name)
    item: Json = {"type": origin.kind, "call_id": call.id}
    if origin.kind == "tool_search_call":
        return {**item, "execution": "client", "arguments": arguments.to_object(call.arguments)}
    item |= {"name": origin.name, "namespace": origin.namespace} if origin.namespace else {"name": origin.name}
    if origin.kind == "function_call":
        return {**item, "arguments": call.arguments}
    text = arguments.to_object(call.arguments).get("input")
    if not isinstance(text, str) or arguments.is_wrapper(arguments.parsed(text)):
        text = json.dumps({arguments.MALFORMED: call.arguments}, ensure_ascii=False)
    return {**item, "input": text}


def _declared(spec: Any) -> Iterator[Toolset]:
    if take(spec, "type", str) != "namespace":
        yield _one(spec, "", "")
        return
    for member in take(spec, "tools", list):
        yield _one(member, take(spec, "name", str), take(spec, "description", str, ""))


def _one(spec: Any, namespace: str, preface: str) -> Toolset:
    match kind := take(spec, "type", str):
        case "function":
            tool = reading.function(spec)
            origin = Origin("function_call", tool.name, namespace)
        case "custom":
            tool = reading.function(spec)
            tool = Tool(tool.name, _paragraphs(tool.description, _grammar(spec)), _INPUT_SCHEMA)
            origin = Origin("custom_tool_call", tool.name, namespace)
        case "tool_search" if spec.get("execution") == "client":
            tool = reading.function({**spec, "name": _SEARCH})
            origin = Origin("tool_search_call", _SEARCH)
        case _:
            return Toolset(hosted=(kind,))
    name = flat_name(origin.namespace, origin.name)
    tool = replace(tool, name=name, description=_paragraphs(preface, tool.description))
    return Toolset(Tools((tool,)), {name: origin})


def _grammar(spec: Json) -> str:
    form = take(spec, "format", dict, {})
    definition = take(form, "definition", str, "")
    return definition and f"`input` must follow this {take(form, 'syntax', str, 'lark')} grammar:\n{definition}"


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
